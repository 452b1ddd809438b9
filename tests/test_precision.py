"""Low precision on the CPU: choosing it, calibrating it, and what stands between it and a wrong row."""

import json
from dataclasses import replace

import ml_dtypes
import numpy as np
import onnx
import pytest

import distinfer
from distinfer.backends import devices
from distinfer.fleet import examiner, study
from distinfer.runtime import batch_scorer, tuning
from distinfer.runtime.batching import BatchRules, Mode, cut_batches
from distinfer.runtime.predictor import Predictor
from distinfer.runtime.rows import Padding, Ragged, RowSet
from distinfer.runtime.scoring import run_batch
from tests.support import data, models, reference
from tests.support.errors import worst_row
from tests.support.jobs import EMBED, FEATURES

RANDOM = np.random.default_rng(0)
ROWS = RANDOM.standard_normal((1500, 16), np.float32)  # the sample sees the first 1,024
WEIGHT = RANDOM.standard_normal((16, 16), np.float32) / 4
HALF = {"backend": "native", "precision": "fp16"}  # which, unlike ONNX Runtime, really computes in halves


def model_of(work, body, **weights):
    graph = f"(float[N, 16] x) => (float[N, 16] y) {{ {body} }}"
    return models.from_text(work / "m.onnx", graph, w=WEIGHT, ones=np.ones(16, np.float32), **weights)


def error_of(work, model, rows, **keys):
    result = work.score(model, {"x": list(rows)}, **keys)
    return worst_row(result["y"], reference.session(model).run(None, {"x": rows})[0])


def with_row(row):
    rows = ROWS.copy()
    rows[1400] = row
    return rows


def low_operators(work, cache_folder):
    (partition,) = distinfer.plan(work.file, overwrite=True).plan.partitions
    graph = onnx.load(cache_folder / partition.form / "model.onnx").graph
    halves = {value.name for value in graph.value_info if value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT16}
    return {node.op_type for node in graph.node if node.output[0] in halves} - {"Cast"}


@pytest.mark.parametrize(
    ("body", "offset"),
    [
        ("h = MatMul(x, w)  far = Add(h, large)  y = LayerNormalization(far, ones)", 0),
        ("h = LayerNormalization(x, ones)  y = MatMul(h, w)", 300),
        ("h = MatMul(x, eye)  n = LayerNormalization(h, ones)  y = MatMul(n, w)", 300),
        ("h = MatMul(x, w)  r = Relu(h)  masked = Add(r, mask)  y = Softmax(masked)", 0),
    ],
    ids=["offset in the model", "inputs near 300", "product near 300", "mask of -1e12"],
)
def test_fp16_is_right_far_from_zero(work, body, offset):
    weights = {"large": np.full(16, 300, np.float32), "eye": np.eye(16, dtype=np.float32)}
    model = model_of(work, body, mask=np.float32([0, -1e12] * 8), **weights)
    assert 1e-5 < error_of(work, model, ROWS[:200] + offset, **HALF) < 5e-3
    assert work.summary.rescored_rows == 0


def test_failed_check_is_tried_again_with_sensitive_tensors_in_fp32(work):
    graph = """(int64[N] id) => (float[N, 16] y) {
        x = Gather(table, id)  h = MatMul(x, eye)  n = LayerNormalization(h, ones)  y = MatMul(n, w)
    }"""
    weights = {
        "table": ROWS[:20] + 300,
        "eye": np.eye(16, dtype=np.float32),
        "ones": np.ones(16, np.float32),
        "w": WEIGHT,
    }
    work.score(models.from_text(work / "m.onnx", graph, **weights), {"id": range(20)}, **HALF)
    assert [candidate.outcome for candidate in work.summary.candidates] == ["failed the check", "chosen"]
    assert 1e-5 < work.summary.check.fetches[0].error < 5e-3


def test_row_without_a_real_token(work):
    model, rows = models.encoder(work / "m", tokens=16), [[2, 5, 3], [], [2, 6, 7, 3]]
    feed = [{"column": "input_ids", "pad": 0, "mask": "attention_mask"}, {"column": "token_type_ids", "pad": 0}]
    table = {"input_ids": rows, "token_type_ids": [[0] * len(row) for row in rows]}
    keys = {"feed": feed, "fetch": {"y": {"apply": ["cls_pool"]}}}
    expected = work.score(model, table, **keys)["y"].to_pylist()
    assert worst_row(work.score(model, backend="native", **keys)["y"], expected) < 1e-5


@pytest.mark.parametrize(
    "row", [ROWS[0] * 1e6, ROWS[0] + 3000, ROWS[0] * 1e-8], ids=["overflows", "far from zero", "underflows"]
)
def test_outlier_is_scored_in_fp32(work, row):
    body = "h = MatMul(x, eye)  n = LayerNormalization<epsilon = 1e-30>(h, ones)  y = Tanh(n)"
    assert error_of(work, model_of(work, body, eye=np.eye(16, dtype=np.float32)), with_row(row), **HALF) < 5e-3
    assert (work.summary.rescored_rows, work.summary.failed_rows) == (1, 0)


@pytest.mark.parametrize("parallel", [{}, {"pipeline": 2}], ids=["one rank", "two stages"])
def test_row_that_overflows_inside_is_scored_again(work, threads, parallel):
    graph = """(int64[N] id) => (float[N, 16] y) {
        x = Gather(table, id)  h = MatMul(x, steep)  g = MatMul(h, w)  y = Mul(g, small)
    }"""
    weights = {"table": with_row(5000), "steep": 20 * WEIGHT, "w": WEIGHT, "small": np.float32(0.01)}
    model = models.from_text(work / "m.onnx", graph, **weights)
    result = work.score(model, {"id": range(len(ROWS))}, parallel=parallel, **HALF)
    assert worst_row(result["y"][1400:1401], reference.one_at_a_time(model, [{"id": np.array([1400])}])) < 1e-5
    assert (work.summary.rescored_rows, work.summary.failed_rows) == (1, 0)


def test_allow_and_deny(work, cache_folder):
    model = model_of(work, "h = MatMul(x, w)  r = Relu(h)  y = Softmax(r)")
    for lists, expected in [
        ({}, {"MatMul", "Relu"}),
        ({"deny": ["Relu"]}, {"MatMul"}),
        ({"allow": ["Softmax"]}, {"MatMul", "Relu", "Softmax"}),
    ]:
        work.define(model, {"x": list(ROWS[:9])}, precision="fp16", low_precision=lists)
        assert low_operators(work, cache_folder) == expected
    with pytest.raises(distinfer.Refused, match=r"low_precision\.deny: no operator 'Rellu'; did you mean 'Relu'"):
        work.submit("low_precision.deny=[Rellu]")


def test_inputs_and_outputs_in_halves(work):
    options = {"low_precision": {"io": True}, "max_failed": {"rows": 1}, **HALF}
    result = work.score(model_of(work, "y = MatMul(x, w)"), {"x": list(with_row(1e6))}, **options)
    assert str(result["y"].type.value_type) == "halffloat"
    assert "float16 cannot hold" in result["_error"][1400].as_py()
    assert worst_row(result["y"][:50], ROWS[:50] @ WEIGHT) < 3e-3


def test_model_in_bfloat16(work):
    graph = "(bfloat16[N, 16] x) => (bfloat16[N, 16] y) { h = MatMul(x, w)  y = Relu(h) }"
    weight, rows = WEIGHT.astype(ml_dtypes.bfloat16), ROWS[:30]
    result = work.score(models.from_text(work / "m.onnx", graph, w=weight), {"x": list(rows)})
    expected = np.maximum(rows.astype(ml_dtypes.bfloat16).astype(np.float32) @ weight.astype(np.float32), 0)
    assert worst_row(result["y"], expected) < 1e-5


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino", "native"])
def test_int8_never_clips_a_row(work, backend):
    """The odd row is within the inputs' range, and far beyond that of the second product."""
    model = model_of(work, "h = MatMul(x, summing)  y = MatMul(h, w)", summing=WEIGHT + 0.3)
    assert (
        2e-3
        < error_of(work, model, with_row(3), precision="int8", backend=backend, tolerance=0.1, batch={"rows": 8})
        < 0.2
    )
    assert (
        worst_row(work.read()["y"][1400:1401], reference.one_at_a_time(model, [{"x": with_row(3)[1400:1401]}])) < 1e-5
    )
    assert 1 <= work.summary.rescored_rows < 100


def test_int8_of_an_old_opset_and_of_convolutions(work, resnet):
    graph = "(float[N, 16] x) => (float[N, 1, 16] y) { h = MatMul(x, w)  y = Unsqueeze<axes = [1]>(h) }"
    old = models.from_text(work / "m.onnx", graph, opset=11, w=WEIGHT)
    assert 1e-3 < error_of(work, old, ROWS[:50], precision="int8", tolerance=0.05) < 0.05
    work.score(resnet, {"image": data.jpegs(9)}, feed=[{"image": "image"}], precision="int8", tolerance=0.1)
    assert work.summary.check.fetches[0].error > 1e-4


def test_calibration_is_cached_and_kept_on_resume(work, monkeypatch, cache_folder):
    calls, calibrate = [], study.calibrate
    monkeypatch.setattr(study, "calibrate", lambda *given: calls.append(1) or calibrate(*given))
    options = {"precision": "int8", "tolerance": 0.1, "backend": "onnxruntime"}
    first = work.score(model_of(work, "y = MatMul(x, w)"), {"x": list(ROWS[:50])}, **options)
    work.submit("backend=native", overwrite=True)
    work.submit(overwrite=True)
    data.write(work.input / "z", {"x": [*ROWS[:50], *ROWS[50:99] / 2]})
    work.submit()
    assert (len(calls), work.summary.scored_rows) == (1, 99)
    assert work.read()["y"][50:100] == first["y"]


@pytest.mark.parametrize("backend", ["onnxruntime", "native"])
def test_model_that_is_quantised_already(work, backend):
    body = "q = QuantizeLinear(x, step, zero)  a = DequantizeLinear(q, step, zero)  b = DequantizeLinear(narrow, step)"
    weights = {"step": np.float32(0.03), "zero": np.int8(0), "narrow": np.rint(WEIGHT / 0.03).astype(np.int8)}
    model = model_of(work, f"{body}  y = MatMul(a, b)", **weights)
    result = work.score(model, {"x": list(ROWS[:40])}, backend=backend)
    expected = np.clip(np.rint(ROWS[:40] / np.float32(0.03)), -128, 127) @ weights["narrow"] * 0.03**2
    assert (worst_row(result["y"], expected) < 1e-5, work.summary.check.fetches[0].tolerance) == (True, 0.02)
    assert backend != "native" or "QuantisedLinear" in distinfer.plan(work.file).plan.partitions[0].operators


def test_openvino(work, encoder):
    texts = data.texts(40, 8, 30)
    result = work.score(encoder, {"text": texts}, backend="openvino", **EMBED)
    assert work.summary.backends == ["openvino"]
    assert worst_row(result["embedding"], reference.embeddings(encoder, map(models.token_inputs, texts))) < 1e-5


def test_openvino_keeps_large_integers(work):
    model = models.from_text(
        work / "m.onnx", "(int64[N] x) => (int64[N] y) { a = Mul(x, x)  b = Add(a, x)  y = Max(b, x) }"
    )
    for odd in (70_000, 2**31 + 5):
        assert work.score(model, {"x": [*range(1400), odd]}, backend="openvino")["y"][-1].as_py() == odd * odd + odd


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"precision": "fp8"}, "fp8 needs a GPU"),
        ({"precision": "bf16"}, "the processor of .* has no bf16"),
        ({"precision": "fp16", "backend": "openvino"}, "'openvino' has no fp16"),
        ({"precision": "int8", "tolerance": 1e-4}, r"int8 on \w+.* failed the check: score: error 0\.0"),
    ],
)
def test_named_precision_is_refused_with_its_cause(work, mlp, monkeypatch, keys, message):
    monkeypatch.setattr(devices, "cpu_has_bf16", lambda: False)
    with pytest.raises(distinfer.Refused, match=message):
        work.score(mlp, data.features(30), feed=FEATURES, **keys)


@pytest.fixture
def timed(monkeypatch):
    """Real builds and checks, with set speeds: rows a second by variant, where fp32 on ONNX Runtime takes an hour."""
    speeds, seen = {}, []

    def time(self, draft, model):
        seen.append(str(draft.variant))
        return tuning.Timing(draft.rules, speeds.get(seen[-1], 1) * self._rows / 3600)

    monkeypatch.setattr(examiner.Examiner, "_time", time)
    monkeypatch.setattr(devices, "cpu_has_bf16", lambda: True)
    return speeds, seen


def test_auto_takes_the_fastest_that_passes_and_keeps_it(work, timed, monkeypatch):
    speeds, seen = timed
    speeds |= {"bf16 on OpenVINO": 2, "int8 on OpenVINO": 5, "int8 on ONNX Runtime": 5, "fp32 on OpenVINO": 1.02}
    uneven = ROWS[:60] * np.float32([100, *[1] * 15])  # one scale for all cannot hold the small features
    model = model_of(work, "y = MatMul(x, damped)", damped=WEIGHT / np.float32([[100], *[[1]] * 15]))
    assert error_of(work, model, uneven, precision="auto") < 0.02
    outcomes = {candidate.variant: candidate.outcome for candidate in work.summary.candidates}
    assert outcomes == {
        "fp32 on ONNX Runtime": "slower",
        "bf16 on OpenVINO": "chosen",
        "fp32 on OpenVINO": "slower",
        "int8 on OpenVINO": "failed the check",
        "int8 on ONNX Runtime": "failed the check",
    }
    assert json.loads((work.output / "_distinfer/job.json").read_text())["chosen"]["precision"] == "bf16"

    loads, load = [], Predictor._load
    monkeypatch.setattr(Predictor, "_load", lambda *given: loads.append(given[1].backend) or load(*given))
    assert (work.submit(overwrite=True).precision, len(seen), loads.count("openvino")) == ("bf16", 3, 1)

    speeds["fp32 on ONNX Runtime"] = 100
    data.write(work.input / "y", {"x": list(uneven / 2)})
    assert (work.submit().precision, work.submit().precision) == ("bf16", "bf16")
    monkeypatch.setattr(devices, "cpu_has_bf16", lambda: False)
    data.write(work.input / "z", {"x": list(uneven / 3)})
    assert (work.submit().precision, "began in bf16" in work.summary.notes[0]) == ("fp32", True)


def test_short_job_tries_no_rival(work, mlp):
    work.score(mlp, data.features(50), feed=FEATURES, precision="auto")
    first, *others = work.summary.candidates
    assert (work.summary.precision, first.outcome) == ("fp32", "chosen")
    assert {candidate.outcome for candidate in others} == {"not tried, since the job is too short to gain"}


@pytest.fixture
def drifting(monkeypatch):
    """The fast model turns wrong once the job has begun, and every batch is spot-checked."""
    run = Predictor.run

    def drift(self, inputs, outputs=None, plain=False, **options):
        found = run(self, inputs, outputs, plain, **options)
        is_late = not plain and self.plan != self.plan.plain() and (inputs["x"] == ROWS[1400]).all(axis=1).any()
        return {name: array * 1.2 if is_late else array for name, array in found.items()}

    monkeypatch.setattr(Predictor, "run", drift)
    monkeypatch.setattr(batch_scorer, "_SPOT_SHARE", 1e9)
    monkeypatch.setattr(devices, "count_cores", lambda: 1)


def test_spot_check_stops_a_named_precision(work, drifting):
    with pytest.raises(distinfer.JobFailed, match=r"a spot check of fp16 found y: error 0\.\d+ \(tolerance 0\.02\)"):
        work.score(model_of(work, "y = MatMul(x, w)"), {"x": list(ROWS)}, batch={"rows": 100}, **HALF)
    assert not (work.output / "_SUCCESS").exists()


def test_spot_check_takes_auto_back_to_fp32(work, drifting):
    options = {"batch": {"rows": 50}, "precision": "auto", "backend": "native"}
    assert error_of(work, model_of(work, "y = MatMul(x, w)"), ROWS, **options) < 1e-5
    assert (work.summary.rescored_rows, work.summary.check.spot_checks) == (100, 29)
    assert "the rest is scored in fp32" in work.summary.notes[0]


@pytest.mark.parametrize("parallel", [{}, {"pipeline": 2}], ids=["one rank", "two stages"])
def test_batch_halves_when_memory_runs_out(work, mlp, threads, monkeypatch, parallel):
    from distinfer.backends.onnxruntime import Session

    sizes, run, most = [], Session.run, 100

    def limited(self, inputs):
        sizes.append(len(inputs[0]))
        if sizes[-1] > most and inputs[0].shape[1] == (64 if parallel else 32):
            raise MemoryError("no room")
        return run(self, inputs)

    monkeypatch.setattr(Session, "run", limited)
    table = data.features(8000)
    result = work.score(mlp, table, feed=FEATURES, batch={"rows": 512}, parallel=parallel)
    np.testing.assert_allclose(result["score"], reference.tabular(mlp, table), atol=1e-4)
    assert (work.summary.failed_rows, work.summary.restarts) == (0, 0)
    assert 0 < sum(size > most for size in sizes) < 70  # each of the 16 batches alone would fail 7 times
    assert "did not fit in memory" in work.summary.notes[0]


def test_row_that_fits_in_no_batch_is_not_blamed():
    class Full:
        def run(self, *_, **__):
            raise MemoryError("no room")

    score = batch_scorer.BatchScorer(Full(), BatchRules(Mode.PADDED, 4), distinfer.program.edits.Edits(()), {}, None)
    with pytest.raises(distinfer.JobFailed, match="out of memory even for the smallest batch: no room"):
        score(RowSet(4, {"x": ROWS[:4]}), np.arange(4))


@pytest.mark.parametrize(("best", "may_grow", "expected"), [(256, True, 256), (16, True, 16), (256, False, 64)])
def test_tuner_climbs_to_the_best_size(monkeypatch, best, may_grow, expected):
    """On a clock that only the batches move."""
    clock = [0.0]

    def score(rows, index):
        clock[0] += len(index) * 1e-4 * (1 + abs(np.log2(len(index) / best)))

    monkeypatch.setattr(tuning.time, "perf_counter", lambda: clock[0])
    tuner = tuning.Tuner(RowSet(100, {"x": ROWS[:100]}), 10**6, 1, lambda rules: score)
    timing = tuner(BatchRules(Mode.PADDED, 64), 4096, may_grow)
    assert timing.rules.most_rows == expected
    assert timing.rows_per_second == pytest.approx(1e4 if may_grow else 1e4 / 3)
    assert replace(tuner, job_rows=1000)(timing.rules, 4096, True) is None or expected == 16


def test_buckets_give_few_shapes_and_little_padding():
    lengths = np.clip(RANDOM.lognormal(np.log(59) - 0.32, 0.8, 32768), 3, 256).astype(np.int64)
    rows = RowSet(len(lengths), {"x": Ragged(np.ones(lengths.sum(), np.int8), lengths[:, None])}, {"x": Padding(0)})
    buckets = (16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256)
    rules, shapes = BatchRules(Mode.PADDED, 16384, 1, 16384, ("x",), buckets), []
    for index in cut_batches(rows, rules):
        outputs = run_batch(lambda inputs: shapes.append(inputs["x"].shape) or inputs, rows, index, rules)
        assert (outputs["x"].sum(axis=1) == lengths[index]).all()
    assert len(set(shapes)) <= len(buckets) + 1
    assert max(rows * length for rows, length in shapes) <= 16384
    padding = 1 - lengths.sum() / sum(rows * length for rows, length in shapes)
    assert padding < 0.11
