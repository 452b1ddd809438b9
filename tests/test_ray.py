"""Replicas on Ray: a private one, and a cluster that is already running."""

import contextlib
import ipaddress
import json
import socket

import psutil
import pytest

import distinfer
from tests.support import data
from tests.support.jobs import FEATURES, wait_until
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


def test_worker_that_always_dies_fails_the_job_and_names_the_rows(work, address):
    (work / "steps.py").write_text(DIES)
    with pytest.raises(distinfer.JobFailed, match=r"lost \d times on the 100 rows from row 700 of .*00000\.parquet"):
        work.score(
            double(work), {"x": range(1000)}, feed=[{"python": "steps:always"}], shard={"rows": 100}, cluster=address
        )
    assert results(work) == list(range(700))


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
    # Ray's two agents take a minute to notice.
    working = [member for member, command in zip(family, commands, strict=True) if "agent" not in command.lower()[:200]]
    wait_until(lambda: not any(member.is_running() and member.status() != "zombie" for member in working), 30)
    for member in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            member.kill()
    process.communicate()
    assert work.submit().scored_rows < 8000
    assert results(work) == list(range(8000))
