"""Whole jobs through TensorRT, against the CPU."""

import numpy as np
import pytest

import distinfer
from distinfer.backends import devices
from tests.support import data, models, reference
from tests.support.errors import worst_row
from tests.support.jobs import EMBED, FEATURES, assert_close
from tests.support.stand_in import tensorrt as stand_in_tensorrt

precisions = pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-3), ("fp16", 2e-2)])
DET_IN_THE_MIDDLE = """(float[N, H, 4] x) => (float[N, H] y) {
    a = MatMul(x, w)  b = Tanh(a)  square = Constant<value_ints = [0, 0, 2, 2]>()  c = Reshape(b, square)
    d = Det(c)
    e = Mul(d, d)  f = Sigmoid(e)  y = Add(f, d)
}"""


@pytest.fixture
def relative_error(record_property):
    """Which also goes in the table that scripts/gpu-check prints."""

    def measure(actual, expected):
        record_property("error", f"{(error := worst_row(actual, expected)):.1e}")
        return error

    return measure


def lists_of(lengths, width):
    random = np.random.default_rng(0)
    return [random.standard_normal((length, width), np.float32) for length in lengths]


@precisions
def test_text_job(gpu, work, encoder, relative_error, precision, tolerance):
    texts = data.texts(3000, mean_words=12, most_words=60)
    result = work.score(encoder, {"text": texts}, device="gpu", precision=precision, batch={"tokens": 2048}, **EMBED)
    assert work.summary.backends == ["tensorrt"]
    assert (
        relative_error(result["embedding"], reference.embeddings(encoder, map(models.token_inputs, texts))) < tolerance
    )


@precisions
def test_image_job(gpu, work, resnet, relative_error, precision, tolerance):
    images = data.jpegs(150)
    fetch = {"logits": "logits", "best": {"apply": ["softmax", {"top_k": 3}]}}
    options = {"device": "gpu", "precision": precision, "batch": {"rows": 32}}
    result = work.score(resnet, {"image": images}, feed=[{"image": "image"}], fetch=fetch, **options)
    expected = np.array(reference.one_at_a_time(resnet, (reference.imagenet_inputs(image, 32) for image in images)))
    assert work.summary.backends == ["tensorrt"]
    assert relative_error(result["logits"], expected) < tolerance
    best = [row["values"] for row in result["best"].to_pylist()]
    assert_close(best, -np.sort(-reference.softmax(expected))[:, :3], tolerance)


def test_fixed_batch(gpu, work):
    model, table = models.mlp(work / "mlp.onnx", rows=4), data.features(5)
    result = work.score(model, table, feed=FEATURES, device="gpu")
    assert work.summary.backends == ["tensorrt"]
    assert_close(result["score"], reference.tabular(models.mlp(work / "free.onnx"), table), 1e-3)


def test_refused_operator_runs_between_two_engines(gpu, work):
    model = models.from_text(work / "m.onnx", DET_IN_THE_MIDDLE, w=np.eye(4, dtype=np.float32)[::-1].copy())
    rows = lists_of([3, 9, 1, 9, 5, 3], 4)
    result = work.score(model, {"x": [row.tolist() for row in rows]}, device="gpu")
    assert work.summary.backends == ["tensorrt", "onnxruntime"]
    for actual, expected in zip(
        result["y"].to_pylist(), reference.one_at_a_time(model, ({"x": r[None]} for r in rows)), strict=True
    ):
        assert_close(actual, expected, 1e-3)


def test_shape_that_crosses_partitions(gpu, work, encoder, relative_error):
    texts = data.texts(60, mean_words=12, most_words=60)
    result = work.score(encoder, {"text": texts}, device="gpu", partition={"exclude_tensors": ["hidden0"]}, **EMBED)
    assert work.summary.backends == ["tensorrt", "onnxruntime"]
    assert not work.summary.notes
    assert relative_error(result["embedding"], reference.embeddings(encoder, map(models.token_inputs, texts))) < 1e-3


def test_outputs_whose_size_is_told_only_while_running(stand_in, work, mlp, monkeypatch):
    monkeypatch.setattr(stand_in_tensorrt._Engine, "is_data_dependent", True)
    table = data.features(50)
    assert_close(work.score(mlp, table, feed=FEATURES, device="gpu")["score"], reference.tabular(mlp, table))


def test_size_that_depends_on_the_values(gpu, work):
    """TensorRT-RTX parses NonZero and then cannot build it."""
    graph = """(float[N, 6] x) => (float[N, 6] y) {
        a = Relu(x)  t = Tanh(a)  b = Ceil(t)  found = NonZero(b)  places = Transpose(found)
        picked = GatherND(x, places)  doubled = Add(picked, picked)  y = ScatterND(x, places, doubled)
    }"""
    rows = lists_of([40], 6)[0]
    options = {"device": "gpu", "partition": {"exclude_ops": ["GatherND", "ScatterND", "Add"]}}
    result = work.score(models.from_text(work / "m.onnx", graph), {"x": rows.tolist()}, **options)
    assert work.summary.backends == ["tensorrt", "onnxruntime"]
    assert_close(result["y"], np.where(rows > 0, 2 * rows, rows), 1e-6)


@pytest.mark.parametrize("build_seconds", [1e9, 0.0], ids=["on the CPU", "on a wider engine"])
def test_shapes_outside_the_profile_are_scored(gpu, work, monkeypatch, build_seconds):
    from distinfer.backends.tensorrt.backend import _Partition
    from distinfer.backends.tensorrt.builder import EngineBuilder

    monkeypatch.setattr(EngineBuilder, "build_seconds", lambda *_: build_seconds)
    on_cpu, run = [], _Partition._run_outside
    monkeypatch.setattr(_Partition, "_run_outside", lambda *given: on_cpu.append(given[2]["x"][1]) or run(*given))
    graph = """(float[N, L] x) => (float[N, 1] y) {
        a = Mul(x, x)  b = Tanh(a)  axes = Constant<value_ints = [1]>()  y = ReduceSum(b, axes)
    }"""
    # The sample sees the first rows only, which puts the profile's end at 32.
    lengths = [3, 5] * 600 + [0, 32, 33] + [500] * 12
    rows = [row.ravel() for row in lists_of(lengths, 1)]
    feed = [{"column": "x", "pad": 0}]
    result = work.score(
        models.from_text(work / "m.onnx", graph), {"x": rows}, feed=feed, device="gpu", batch={"tokens": 512}
    )
    assert work.summary.backends == ["tensorrt"]
    assert_close(result["y"], [np.tanh(row**2).sum() for row in rows], 2e-2)
    assert set(on_cpu) <= {0, 33, 500}
    assert on_cpu.count(500) == 12 if build_seconds else 1 <= on_cpu.count(500) <= 2


def test_id_beyond_the_table_fails_its_row(gpu, work):
    graph = "(int64[N] id) => (float[N, 2] y) { a = Gather(table, id)  b = Relu(a)  y = Add(a, b) }"
    model = models.from_text(work / "m.onnx", graph, table=np.arange(8, dtype=np.float32).reshape(4, 2))
    result = work.score(model, {"id": [1, 4, 3]}, device="gpu", max_failed=0.5)
    assert result["y"].to_pylist() == [[4, 6], None, [12, 14]]
    assert "outside the model's table of 4" in result["_error"][1].as_py()


def test_tf32_is_kept_only_if_it_passes(gpu, work, mlp):
    table = data.features(2000)
    result = work.score(mlp, table, feed=FEATURES, device="gpu", tensorrt={"tf32": True}, tolerance=2e-5)
    assert_close(result["score"], reference.tabular(mlp, table), 1e-4)


def test_engine_that_does_not_load_leads_to_the_next_backend(stand_in, work, mlp):
    stand_in.deserialize_cuda_engine = lambda serialized: None
    table = data.features(50)
    result = work.score(mlp, table, feed=FEATURES, device="auto")
    assert (work.summary.device, work.summary.backends) == ("gpu", ["native"])
    assert any("does not load" in note for note in work.summary.notes)
    assert_close(result["score"], reference.tabular(mlp, table))
    with pytest.raises(distinfer.Refused, match="no part of the model runs on the GPU"):
        work.submit("device=gpu", "backend=tensorrt", overwrite=True)


def test_engine_with_wrong_values_never_writes_a_row(stand_in, work, mlp, monkeypatch):
    run = stand_in_tensorrt._Context._run
    monkeypatch.setattr(
        stand_in_tensorrt._Context, "_run", lambda self: {name: 1.01 * value for name, value in run(self).items()}
    )
    table = data.features(50)
    with pytest.raises(distinfer.Refused, match="fp32 on TensorRT failed the check"):
        work.score(mlp, table, feed=FEATURES, device="gpu", backend="tensorrt")
    assert not work.output.exists()
    monkeypatch.setattr(devices, "installed_backends", lambda on_gpu: ("tensorrt",) if on_gpu else ("onnxruntime",))
    assert_close(work.score(mlp, feed=FEATURES, device="auto")["score"], reference.tabular(mlp, table))
    assert work.summary.backends == ["onnxruntime"]


def test_model_that_takes_no_short_rows(gpu, work):
    graph = """(float[N, L] x, float[N, L] mask) => (float[N, 1] y) {
        real = Mul(x, mask)  wide = Unsqueeze(real, one)  a = Conv(wide, kernel)  b = Sin(a)
        c = Mul(b, zero)  d = ReduceSum<keepdims = 0>(c, two)  total = ReduceSum(real, one)  y = Add(d, total)
    }"""
    weights = {"one": [1], "two": [2], "kernel": np.ones((1, 1, 3), np.float32), "zero": np.float32(0)}
    rows = [row.ravel() for row in lists_of([5, 9, 6], 1)]
    options = {"feed": [{"column": "x", "pad": 0, "mask": "mask"}], "partition": {"exclude_ops": ["Sin"]}}
    result = work.score(models.from_text(work / "m.onnx", graph, **weights), {"x": rows}, device="gpu", **options)
    assert_close(result["y"], [row.sum() for row in rows], 1e-3)
