"""Replicas on Ray: a private one, and a cluster that is already running."""

import ipaddress
import json
import signal
import socket

import psutil
import pytest

import distinfer
from tests.support import data
from tests.support.jobs import FEATURES, is_alive, wait_until
from tests.test_deadly_rows import assert_only_these_failed
from tests.test_resume import double, results, slow_job

DIES = """
import os, pathlib

def once(batch):
    marker = pathlib.Path(__file__).with_name("died")
    if 700 in batch["x"].to_pylist() and not marker.exists():
        marker.touch()
        os._exit(1)
    return {"x": batch["x"].to_numpy()}

def always(batch):
    if 700 in batch["x"].to_pylist():
        os._exit(1)
    return {"x": batch["x"].to_numpy()}
"""
TELLS = """
import os, pathlib, time

def tell(batch):
    pathlib.Path(__file__).with_name(f"pid-{os.getpid()}").touch()
    time.sleep(0.02)
    return {"x": batch["x"].to_numpy()}
"""


def test_existing_cluster_by_address_or_environment(work, address, monkeypatch):
    work.define(double(work), {"x": range(500)}, shard={"rows": 50}, device="auto")
    assert json.loads(work.run("--json", f"cluster={address}", "parallel.replicas=2").stdout)["ranks"] == 2
    assert results(work) == list(range(500))
    monkeypatch.setenv("RAY_ADDRESS", address)
    assert f"1 of 1 rank, on the Ray cluster at {address}" in work.run("--overwrite", command="plan").stdout


def test_two_replicas_and_one_row(work, address):
    assert work.score(double(work), {"x": [21]}, cluster=address, parallel={"replicas": 2})["y"].to_pylist() == [42]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("parallel.replicas=12", "12 replicas of 1 rank need 3 CPUs, .* and there are 2"),
        ("device=gpu", "the cluster has no GPU"),
    ],
)
def test_job_that_can_never_fit_is_refused(work, address, override, message):
    with pytest.raises(distinfer.Refused, match=message):
        work.define(double(work), {"x": [1]}, cluster=address).submit(override)


def test_worker_that_dies_is_replaced(work, address):
    (work / "steps.py").write_text(DIES)
    work.score(double(work), {"x": range(1000)}, feed=[{"python": "steps:once"}], shard={"rows": 100}, cluster=address)
    assert (work.summary.restarts, results(work)) == (1, list(range(1000)))


def test_row_that_always_kills_its_worker_fails_alone(work, address):
    (work / "steps.py").write_text(DIES)
    work.score(
        double(work), {"x": range(1000)}, feed=[{"python": "steps:always"}], shard={"rows": 100}, cluster=address
    )
    assert_only_these_failed(work, [700], "this row takes down its worker: its process died", 1000)


def test_wrong_token(work, address, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", "wrong")
    result = work.define(double(work), {"x": [1]}, cluster=address).run()
    assert (result.returncode, "cannot join the Ray cluster" in result.stderr, "Traceback" in result.stderr) == (
        2,
        True,
        False,
    )


def test_cluster_that_does_not_answer(work, mlp):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(distinfer.TryLater, match="no Ray cluster answers"):
            work.score(mlp, data.features(1), feed=FEATURES, cluster=f"127.0.0.1:{unused.getsockname()[1]}")


def test_private_ray_stays_on_loopback_and_ends_with_a_killed_driver(work):
    process = slow_job(work, 8000).start("cluster=local", "parallel.replicas=2")
    wait_until(lambda: len(work.parts()) > 3)
    family = psutil.Process(process.pid).children(recursive=True)
    connections = [found for member in (*family, psutil.Process(process.pid)) for found in member.net_connections()]
    hosts = {end.ip.removeprefix("::ffff:") for found in connections for end in (found.laddr, found.raddr) if end}
    commands = [" ".join(member.cmdline()) for member in family]
    process.kill()
    process.wait()
    assert hosts
    assert all(ipaddress.ip_address(host).is_loopback for host in hosts)
    assert any("gcs_server" in command for command in commands)
    assert not any("dashboard/dashboard.py" in command for command in commands)
    assert any("agent.py" in command or "Agent" in command for command in commands)
    wait_until(lambda: not any(map(is_alive, family)), 20)  # left to themselves, Ray's agents stay for a minute
    process.communicate()
    assert work.submit().scored_rows < 8000
    assert results(work) == list(range(8000))


def test_sigterm_on_a_cluster_ends_the_workers_and_is_no_crash(work, address, request):
    if not request.config.getoption("--full"):
        pytest.skip("needs --full")
    (work / "steps.py").write_text(TELLS)
    work.define(double(work), {"x": range(8000)}, feed=[{"python": "steps:tell"}], shard={"rows": 50}, cluster=address)
    process = work.start()
    wait_until(work.parts)
    worker = psutil.Process(int(next(work.folder.glob("pid-*")).name.removeprefix("pid-")))
    process.send_signal(signal.SIGTERM)
    assert (process.communicate()[1], process.returncode) == ("distinfer: interrupted; submit again to resume\n", 130)
    wait_until(lambda: not is_alive(worker), 20)
    assert not list(work.output.glob("_distinfer/staging/*"))
