"""A real Ray cluster of three hosts. The tests share it, and run in this order, since the last ones wreck it."""

import json
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import yaml

import distinfer
from distinfer.job.source import JobSource
from tests.support import data, hosts, models, reference
from tests.support.jobs import EMBED, Workspace, assert_close, wait_until

needs_hosts = pytest.mark.skipif(not hosts.available(), reason="needs root and iproute2, to make network namespaces")
TEXTS = data.texts(3000, 6, 30)
# Notes who scores, and holds the job back until the test has done its damage.
STEP = """
import pathlib, socket, time

def note_host(tensors, batch, folder):
    pathlib.Path(folder, socket.gethostname()).touch()
    time.sleep(0 if pathlib.Path(folder, "hurry").exists() else 0.5)
    return [socket.gethostname()] * len(batch)
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    made = hosts.Hosts(tmp_path_factory.mktemp("hosts"), 3)
    try:
        made.start(0, 1)
        yield made
    finally:
        made.close()


@pytest.fixture
def job(cluster, work, request):
    """Its model, tokenizer and step are on the head's private disk; input and output are shared."""
    private = Workspace(cluster.private / request.node.name)
    private.input, private.output = work.input, work.output
    models.encoder(private / "model")
    (private / "steps.py").write_text(STEP)
    step = {"python": "steps:note_host", "columns": ["id"], "args": {"folder": str(work.folder)}}
    return private.define(
        "model",
        {"id": range(len(TEXTS)), "text": TEXTS},
        input=str(work.input),
        output=str(work.output),
        feed=EMBED["feed"],
        fetch={**EMBED["fetch"], "host": step},
        shard={"rows": 10},
        cluster=f"{hosts.HEAD}:6379",
        parallel={"deadline": 8},
    )


def submit(cluster, job, *arguments):
    command = [sys.executable, "-m", "distinfer", "submit", job.file, "--json", *arguments]
    return cluster.popen(0, "timeout", "150", *command, stdout=subprocess.PIPE, stderr=subprocess.PIPE)


def finished(process):
    out, err = process.communicate()
    assert process.returncode == 0, err
    return json.loads(out)


def assert_every_row_once(job):
    result = job.read()
    assert result["id"].to_pylist() == list(range(len(TEXTS)))
    assert_close(result["embedding"], reference.embeddings(job / "model", map(models.token_inputs, TEXTS)))
    assert (job.output / "_SUCCESS").exists()


@needs_hosts
def test_head_has_what_keeps_ray_from_probing_for_a_cloud(cluster):
    family = psutil.Process(cluster.nodes[0].pid).children()
    (server,) = [member for member in family if "dashboard/dashboard.py" in " ".join(member.cmdline()[:2])]
    assert Path(server.environ()["HOME"], "ray_bootstrap_config.yaml").exists()


@needs_hosts
@pytest.mark.parametrize("key", ["input", "output"])
def test_storage_that_a_node_cannot_reach_is_refused_before_work(cluster, job, work, key):
    data.write(job / "own_input", {"id": [0], "text": ["river"]})
    process = submit(cluster, job, f"{key}=own_{key}")
    message = process.communicate()[1]
    assert (process.returncode, f"{key}: the node host1 cannot" in message) == (2, True), message
    assert not any(path.exists() for path in (job.output, job / "own_output", work / "host0"))


@needs_hosts
def test_detached_job_outlives_its_submitter_and_its_files(cluster, job, work):
    (work / "hurry").touch()
    started = finished(submit(cluster, job, "--detach", "shard.rows=1000"))
    assert (started["address"], (job.output / "_SUCCESS").exists()) == (f"http://{hosts.HEAD}:8265", False)
    job.folder.rename(job.folder.with_name("away"))
    wait_until((job.output / "_SUCCESS").exists)
    job.folder.with_name("away").rename(job.folder)
    assert_every_row_once(job)
    wait_until(lambda: not list(job.output.glob("_distinfer/staging/*")))
    assert finished(submit(cluster, job))["scored_rows"] == 0


@needs_hosts
def test_pipeline_across_nodes_survives_a_killed_node(cluster, job, work):
    process = submit(cluster, job, "parallel.pipeline=2")
    wait_until(lambda: len(job.parts()) > 2 or process.poll() is not None)
    # Each node was sent its own stage, though only one of them got the whole model.
    assert all(list(cluster.cache(number).glob("*/weights")) for number in (0, 1))
    cluster.kill(1)
    (work / "hurry").touch()
    summary = finished(process)
    assert (summary["ranks"], summary["restarts"] > 0) == (2, True)
    assert_every_row_once(job)


@needs_hosts
def test_node_that_joins_without_the_storage_is_left_out(cluster, job, work):
    cluster.kill(1)
    process = submit(cluster, job)
    wait_until(lambda: job.parts() or process.poll() is not None)
    cluster.also_hidden = [work.input]
    cluster.start(1)
    cluster.also_hidden = []
    assert any("a replica is left out: the node host1 cannot read" in line for line in process.stderr)
    (work / "hurry").touch()
    assert finished(process)["restarts"] == 0
    assert_every_row_once(job)


@needs_hosts
def test_nodes_join_and_the_job_survives_a_killed_node_and_a_cut_link(cluster, job, work):
    cluster.kill(1)
    process = submit(cluster, job)
    wait_until(lambda: job.parts() or process.poll() is not None)
    cluster.start(1, 2)
    wait_until(lambda: {"host1", "host2"} <= set(job.read()["host"].to_pylist()) or process.poll() is not None)
    cluster.kill(1)
    cluster.link(2, "down")
    (work / "hurry").touch()
    summary = finished(process)
    assert (summary["scored_rows"], summary["restarts"] >= 2) == (len(TEXTS), True)
    assert_every_row_once(job)


def test_detach_needs_a_cluster(work, mlp):
    with pytest.raises(distinfer.Refused, match="--detach needs a cluster's address"):
        distinfer.detach(work.define(mlp, data.features(1)).file)


def test_job_in_the_kubernetes_example_is_valid():
    config, ray_job = yaml.safe_load_all((Path(__file__).parents[1] / "cluster/rayjob.yaml").read_text())
    assert JobSource(yaml.safe_load(config["data"]["job.yaml"])).job.device == "gpu"
    assert ray_job["kind"] == "RayJob"
