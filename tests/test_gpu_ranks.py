"""Split models through NCCL, with all ranks sharing one GPU. The stand-in runs them as threads."""

import signal
import weakref

import numpy as np
import pytest

from distinfer.backends import devices
from tests.support import data, models, rank_programs, reference
from tests.support.jobs import EMBED, assert_close
from tests.support.random_graphs import random_inputs


@pytest.fixture
def ranks(gpu, request, monkeypatch):
    if gpu == "stand-in":
        request.getfixturevalue("threads")
        for name in ("NCCL_HOSTID", "NCCL_SOCKET_IFNAME"):
            monkeypatch.setenv(name, "")  # so that what the ranks set is undone


@pytest.mark.parametrize(("pipeline", "tensor", "precision"), [(2, 1, "fp32"), (1, 2, "fp32"), (2, 2, "fp16")])
def test_split_text_job(ranks, work, encoder, record_property, pipeline, tensor, precision):
    texts = data.texts(300, mean_words=12, most_words=28)
    parallel = {"pipeline": pipeline, "tensor": tensor, "share_gpu": True}
    options = {"feed": [{"text": "text", "max_length": 32}], "fetch": EMBED["fetch"], "batch": {"tokens": 512}}
    result = work.score(encoder, {"text": texts}, device="gpu", precision=precision, parallel=parallel, **options)
    expected = reference.embeddings(encoder, map(models.token_inputs, texts))
    record_property("error", f"{np.linalg.norm(result['embedding'].to_pylist() - expected, axis=1).max():.1e}")
    assert (work.summary.backends, work.summary.ranks, work.summary.notes) == (["tensorrt"], pipeline * tensor, [])
    assert_close(result["embedding"], expected, 1e-3 if precision == "fp32" else 1e-2)


def test_every_collective(ranks, work):
    x, model = random_inputs(30)["x"], rank_programs.every_collective(work / "model")
    result = work.score(model, {"x": x.tolist()}, device="gpu", parallel={"share_gpu": True}, batch={"rows": 7})
    assert_close(result["y"], rank_programs.every_collective_in_numpy(x), 1e-3)
    assert work.summary.backends == ["tensorrt"]


def test_row_that_fails_before_a_collective_fails_alone(ranks, work):
    graph = """(float[N, 4] x, int64[N, 4] i) => (float[N, 4] y) {
        found = GatherElements<axis = 1>(x, i)  a = MatMul(found, w1)  b = Relu(a)  c = MatMul(b, w2)  y = Neg(c)
    }"""
    model = models.from_text(work / "m.onnx", graph, w1=rank_programs.W1, w2=rank_programs.W2)
    x, partition = random_inputs(40)["x"], {"exclude_ops": ["GatherElements"], "min_nodes": 1}
    table = {"x": x.tolist(), "i": [[0, 1, 2, 9 if row == 7 else 3] for row in range(40)]}
    parallel = {"cuts": ["c"], "tensor": 2, "share_gpu": True}
    result = work.score(model, table, device="gpu", parallel=parallel, partition=partition, max_failed=0.1)
    assert_close(
        result["y"].drop_null(), np.delete(-np.maximum(x @ rank_programs.W1, 0) @ rank_programs.W2, 7, 0), 1e-3
    )
    assert work.summary.restarts == 0


@pytest.mark.gpu
@pytest.mark.skipif(not devices.count_gpus(), reason="needs an NVIDIA GPU")
@pytest.mark.parametrize("split", ["pipeline", "tensor"])
def test_killed_rank(work, mlp, split):
    from tests.test_ranks_on_ray import survives

    survives(work, mlp, signal.SIGKILL, {split: 2, "share_gpu": True}, device="gpu")


def test_waiting_in_mid_batch_keeps_received_buffers(stand_in):
    from distinfer.backends.cuda import Stream

    stream = Stream()
    stream.keep([buffer := stream.empty([4], np.float32)])
    alive = weakref.ref(buffer)
    del buffer
    stream.download([stream.empty([1], np.float32)])
    assert alive() is not None
    stream.mark()()
    assert alive() is None


def test_row_that_only_one_rank_rejects_before_a_reduction(ranks, work):
    inputs = "(float[N, 4] x, int64[N, 4] i) => (float[N, 4] y)"
    first = f"{inputs} {{ a = Neg(x)  y = distinfer.AllReduce(a) }}"
    second = f"{inputs} {{ a = GatherElements<axis = 1>(x, i)  b = Add(a, a)  y = distinfer.AllReduce(b) }}"
    x, options = random_inputs(9)["x"], {"partition": {"exclude_ops": ["GatherElements"]}, "max_failed": 0.2}
    table = {"x": x.tolist(), "i": [[0, 1, 2, 9 if row == 7 else 3] for row in range(9)]}
    model = rank_programs.write(work / "model", {0: (0, 1)}, first, second)
    result = work.score(model, table, device="gpu", parallel={"share_gpu": True}, **options)
    assert_close(result["y"].drop_null(), np.delete(x, 7, 0))


def test_reduce_scatter_of_rows_that_do_not_divide(ranks, work):
    x, model = random_inputs(9)["x"], rank_programs.scattering_rows(work / "model")
    result = work.score(model, {"x": x.tolist()}, device="gpu", parallel={"share_gpu": True}, batch={"rows": 4})
    assert_close(result["y"], -2 * x)
