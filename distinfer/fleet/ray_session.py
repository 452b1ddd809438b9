"""Starts a private Ray on this machine, or joins a cluster, and leaves the process as it found it."""

import logging
import os
import secrets
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import ray
from ray._private import node, ray_constants, services, utils

from distinfer.backends.devices import count_cores
from distinfer.errors import Refused, TryLater, one_line

_AT = ("cluster",)
_CONNECT_SECONDS = 10
_QUIET: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
# At most batches in flight and pieces of files pass through it, so Ray's third of all memory is not needed.
_OBJECT_STORE_BYTES = 512 << 20
# Nobody reads its metrics, and it would start a worker for every core where a replica takes many.
_LEAN = dict.fromkeys(("enable_metrics_collection", "enable_worker_prestart", "prestart_worker_first_driver"), False)


@contextmanager
def _without_helpers() -> Iterator[None]:
    """The dashboard's process probes cloud metadata addresses, even with the dashboard and usage statistics off.

    The autoscaler's and the one that forwards logs would have nothing to do, and each takes as long as Ray to import.
    """
    helpers: dict[str, Any] = dict.fromkeys(("start_api_server", "start_monitor", "start_log_monitor"), mock.DEFAULT)
    with mock.patch.multiple(node.Node, **helpers):
        yield


@contextmanager
def _without_dozing() -> Iterator[None]:
    """Ray looks for its new node once a second, and that takes a third of one to start."""
    get_node: Any = services.get_node

    def once_it_is_there(address: str, node_id: str) -> Any:
        client, given_up = ray._raylet.GcsClient(address), time.monotonic() + _CONNECT_SECONDS  # type: ignore[attr-defined]
        while not client.get_all_node_info() and time.monotonic() < given_up:
            time.sleep(0.01)
        return get_node(address, node_id)

    with mock.patch.object(services, "get_node", once_it_is_there):
        yield


@contextmanager
def local_ray(**resources: Any) -> Iterator[str]:
    """Gives its address. It listens on loopback only, and takes a token that only its own processes know."""
    if ray.is_initialized():
        raise Refused("this process is connected to Ray already; set cluster to 'auto' to use that", _AT)
    token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    with mock.patch.dict(os.environ, token), _loopback_only(), fresh_token():
        options = {"num_cpus": count_cores(), "object_store_memory": _OBJECT_STORE_BYTES, **_QUIET, **resources}
        with ExitStack() as stack:
            stack.enter_context(_ending_with_us())
            stack.callback(ray.shutdown)
            with _without_helpers(), _without_dozing(), _own_signal_handlers():
                ray.init("local", include_dashboard=False, _system_config=dict(_LEAN), **options)
            yield ray.get_runtime_context().gcs_address


@contextmanager
def _own_signal_handlers() -> Iterator[None]:
    """Ray would take SIGTERM over for good, and answer it with a stack trace."""
    with (
        mock.patch.object(utils, "set_sigterm_handler"),
        mock.patch.object(ray_constants, "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True),
    ):
        yield


@contextmanager
def _ending_with_us() -> Iterator[None]:
    """Ray's own processes die with this one, but its agents would go on for a minute, trying to report that.

    So all join the group of a shell, which kills its group when our end of a pipe closes, however this process ends.
    """
    shell = subprocess.Popen(["/bin/sh", "-c", "read _; kill -s KILL 0"], stdin=subprocess.PIPE, process_group=0)
    set_kill_on_parent_death: Any = utils.set_kill_on_parent_death_linux

    def in_each_child() -> None:
        set_kill_on_parent_death()
        os.setpgid(0, shell.pid)

    try:
        with mock.patch.object(utils, "set_kill_on_parent_death_linux", in_each_child):
            yield
    finally:
        shell.communicate(b"\n")  # a fork of this process would keep the pipe open


@contextmanager
def _loopback_only() -> Iterator[None]:
    with (
        mock.patch.dict(os.environ, {ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0"}),
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
    ):
        yield


@contextmanager
def fresh_token() -> Iterator[None]:
    """Ray reads its token once in a process, which may go on to use another cluster."""
    loader = ray._raylet.AuthenticationTokenLoader.instance()  # type: ignore[attr-defined]
    loader.reset_cache()
    try:
        yield
    finally:
        loader.reset_cache()


@contextmanager
def joined_ray(address: str | None) -> Iterator[None]:
    """Without an address, uses the connection that the calling program has made."""
    if ray.is_initialized():
        yield
        return
    assert address is not None
    if address.startswith(("http://", "https://", "ray://")):
        raise Refused(f"give the head's own address, such as 'head:6379', not '{address}', or use --detach", _AT)
    with ExitStack() as stack:
        if ":" in address:
            require_listening(address)
            if _on_loopback_only(address):
                stack.enter_context(_loopback_only())
        stack.enter_context(fresh_token())
        stack.callback(ray.shutdown)
        try:
            with mock.patch.object(ray_constants, "NUM_REDIS_GET_RETRIES", 2), _own_signal_handlers():  # 5 s each
                ray.init(address, **_QUIET)
        except (ConnectionError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
            raise Refused(f"cannot join the Ray cluster at {address}: {one_line(error)}", _AT) from None
        yield


def _on_loopback_only(address: str) -> bool:
    """Ray turns a loopback address into this machine's outer one, where such a head does not listen."""
    host, _, port = address.rpartition(":")
    if host not in ("127.0.0.1", "localhost"):
        return False
    try:
        socket.create_server((ray.util.get_node_ip_address(), int(port))).close()  # type: ignore[no-untyped-call]
    except OSError:
        return False
    return True


def require_listening(address: str) -> None:
    """Ray itself would retry for minutes."""
    host, _, port = address.rpartition(":")
    if not port.isdecimal() or int(port) > 65535:
        raise Refused(f"'{address}' is not of the form host:port", _AT)
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
    except OSError as error:
        advice = "check the address and that its head is running, or set cluster=local to use this machine"
        raise TryLater(f"no Ray cluster answers at {address}: {error.strerror or error}; {advice}", _AT) from None


def is_connected() -> bool:
    return bool(ray.is_initialized())
