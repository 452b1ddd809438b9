"""Split models on CPU ranks that are real Ray actors, against one rank."""

import json
import signal

import psutil
import pytest
import ray

import distinfer
from distinfer.fleet.ray_session import joined_ray
from tests.support import data, models, rank_programs, reference
from tests.support.jobs import EMBED, FEATURES, Workspace, assert_close, wait_until
from tests.support.random_graphs import random_inputs

TEXTS = {"text": data.texts(64, 16, 100)}
# A step runs on the leader, so it can tell the test which process that is.
TELLS = """
import os, pathlib, time

def tell(tensors, batch):
    pathlib.Path(__file__).with_name(f"leader-{os.getpid()}").touch()
    time.sleep(0.05)
    return tensors["score"][:, 0]
"""


@pytest.fixture(scope="module")
def minilm_on_one_rank(minilm_folder, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DISTINFER_CACHE", str(tmp_path_factory.mktemp("cache")))
        return Workspace(tmp_path_factory.mktemp("one_rank")).score(str(minilm_folder), TEXTS, **EMBED)


@pytest.mark.parametrize(("pipeline", "tensor"), [(2, 1), (3, 1), (1, 2), (2, 2)])
def test_minilm(work, address, minilm_folder, minilm_on_one_rank, pipeline, tensor):
    options = {"parallel": {"pipeline": pipeline, "tensor": tensor}, "cluster": address, "shard": {"rows": 20}}
    result = work.score(str(minilm_folder), TEXTS, **EMBED, **options)
    assert_close(result["embedding"], minilm_on_one_rank["embedding"].to_pylist())
    assert (work.summary.ranks, work.summary.restarts, work.summary.notes) == (pipeline * tensor, 0, [])


@pytest.mark.parametrize("pipeline", [2, 3])
def test_resnet(work, address, pipeline):
    model, options = models.resnet(work / "model", 64, (16, 32, 64, 128), blocks=2), {"feed": [{"image": "image"}]}
    alone = work.score(model, {"image": data.jpegs(60)}, **options)
    result = work.score(model, parallel={"pipeline": pipeline}, cluster=address, **options)
    assert_close(result["logits"], alone["logits"].to_pylist())
    assert work.summary.ranks == pipeline


def test_ready_made_ranks(work, address):
    x = random_inputs(30)["x"]
    result = work.score(rank_programs.every_collective(work / "model"), {"x": x.tolist()}, cluster=address)
    assert_close(result["y"], rank_programs.every_collective_in_numpy(x))


def test_model_too_large_for_this_process_moves_to_a_local_ray(work):
    model, table = models.mlp(work / "m.onnx", (32, 500, 500, 500, 1)), data.features(40)
    result = work.score(model, table, feed=FEATURES, batch={"rows": 8}, parallel={"memory": "1.5MB"})
    assert_close(result["score"], reference.tabular(model, table))
    assert work.summary.ranks == 2


def leader_and_peer(work, driver):
    """The two ranks of a job on a private Ray, which are all the descendants of its driver."""
    wait_until(lambda: len(work.parts()) > 1 or driver.poll() is not None)
    leader = psutil.Process(int(next(work.folder.glob("leader-*")).name.partition("-")[2]))
    ranks = [
        member
        for member in psutil.Process(driver.pid).children(recursive=True)
        if "_Rank" in " ".join(member.cmdline())
    ]
    (peer,) = [rank for rank in ranks if rank != leader]
    return leader, peer


def survives(work, mlp, harm, parallel, **keys):
    (work / "steps.py").write_text(TELLS)
    table, fetch = data.features(1000), {"score": {"python": "steps:tell"}}
    driver = work.define(mlp, table, feed=FEATURES, fetch=fetch, shard={"rows": 25}, parallel=parallel, **keys).start(
        "--json"
    )
    ranks = leader_and_peer(work, driver)
    ranks[1].send_signal(harm)
    wait_until(lambda: not any(rank.is_running() and rank.status() != "zombie" for rank in ranks))
    out, err = driver.communicate()
    assert (driver.returncode, json.loads(out or "{}").get("restarts")) == (0, 1), err
    assert work.read()["id"].equals(table["id"])
    assert_close(work.read()["score"], reference.tabular(mlp, table), 1e-3)


@pytest.mark.parametrize("harm", [signal.SIGKILL, signal.SIGSTOP], ids=["dies", "hangs"])
def test_rank_that_is_lost_inside_a_collective(work, mlp, harm):
    survives(work, mlp, harm, {"tensor": 2, "deadline": 3})


def test_cluster_whose_cores_others_hold(work, address, mlp):
    with joined_ray(address):
        ray.get(ray.util.placement_group([{"CPU": 1}]).ready())
        assert len(work.score(mlp, data.features(1), feed=FEATURES, parallel={"replicas": 1})) == 1
        ray.get(ray.util.placement_group([{"CPU": 1}]).ready())
        with pytest.raises(distinfer.TryLater, match="no room for a replica in 1 s"):
            work.score(mlp, feed=FEATURES, parallel={"wait": 1})
