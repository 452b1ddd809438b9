"""The check against the plain model, and fp16."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import distinfer
from distinfer.analysis import passes
from distinfer.data import sampling
from distinfer.runtime.check import worst_error
from distinfer.runtime.reference import Reference
from tests.support import data, models, reference
from tests.support.jobs import EMBED, FEATURES, assert_close, matrix

ROWS = np.random.default_rng(0).standard_normal((40, 4)).astype(np.float32)
AXIS = {"zero": np.array([0]), "one": np.array([1])}


def test_error_is_relative_to_the_larger_of_row_and_sample():
    expected = [np.array([3.0, 4.0]), np.array([0.0, 0.0])]
    assert worst_error([np.array([3.0, 4.5]), expected[1]], expected) == pytest.approx(0.1)
    assert worst_error([expected[0], np.array([0.0, 1.0])], expected) == pytest.approx(1 / np.sqrt(12.5))
    assert worst_error([np.array([3.0, np.nan]), expected[1]], expected) == np.inf
    assert worst_error([np.array([np.nan, 1.0])], [np.array([np.nan, 1.0])]) == 0


def test_padding_that_changes_values_gives_batches_of_equal_length(work):
    model, texts = models.encoder(work / "model", masked=False), data.texts(120, 6, 40)
    result = work.score(model, {"text": texts}, **EMBED)
    assert work.summary.check.batching == "batches of equal length"
    assert_close(result["embedding"], reference.embeddings(model, map(models.token_inputs, texts)))


def test_padding_is_tried_even_where_the_sample_has_one_length(work):
    model = models.encoder(work / "model", masked=False)
    texts = [f"{first} {second} river" for first in data.WORDS for second in data.WORDS[:20]]
    texts += [" ".join(data.WORDS[:length]) for length in range(20, 40)]
    result = work.score(model, {"text": texts}, **EMBED)
    assert_close(result["embedding"][-20:], reference.embeddings(model, map(models.token_inputs, texts[-20:])))


@pytest.mark.parametrize(
    "body",
    [
        "mean = ReduceMean(x, zero)  y = Sub(x, mean)",
        "axis = Squeeze(zero)  y = CumSum(x, axis)",
        "y = ReduceMax(x, zero)",
        "q, scale, point = DynamicQuantizeLinear(x)  y = DequantizeLinear(q, scale, point)",
    ],
)
def test_rows_that_affect_each_other_are_scored_one_by_one(work, body):
    model = models.from_text(work / "m.onnx", f"(float[N, 4] x) => (float[?, 4] y) {{ {body} }}", **AXIS)
    result = work.score(model, {"x": ROWS.tolist()})
    assert work.summary.check.batching == "row by row"
    assert_close(result["y"], reference.one_at_a_time(model, ({"x": row[None]} for row in ROWS)), 1e-6)


def test_mixing_is_found_behind_a_long_run_of_equal_rows(work):
    graph = "(float[N, 4] x) => (float[N, 4] y) { most = ReduceMax(x, zero)  y = Sub(x, most) }"
    rows = np.concatenate([np.ones((3000, 4), np.float32), ROWS])
    result = work.score(models.from_text(work / "m.onnx", graph, **AXIS), {"x": rows.tolist()})
    assert not matrix(result["y"]).any()


def test_fixed_batch_whose_rows_affect_each_other(work):
    graph = "(float[4, 4] x) => (float[4, 4] y) { mean = ReduceMean(x, zero)  y = Add(x, mean) }"
    assert_close(work.score(models.from_text(work / "m.onnx", graph, **AXIS), {"x": ROWS.tolist()})["y"], 2 * ROWS)


@pytest.mark.parametrize(
    "body", ["y = ReduceSum<keepdims = 0>(x, zero)", "y = ReduceSum<keepdims = 0>(x)", "y = Transpose(x)"]
)
def test_outputs_that_belong_to_no_row_are_refused(work, body):
    model = models.from_text(work / "m.onnx", f"(float[N, 4] x) => (y) {{ {body} }}", **AXIS)
    with pytest.raises(distinfer.Refused, match="not one entry for each"):
        work.score(model, {"x": ROWS.tolist()})
    assert not work.output.exists()


def test_model_that_squeezes_a_single_row(work):
    graph = "(float[N, 4] x) => (y) { total = ReduceSum(x, one)  y = Squeeze(total) }"
    result = work.score(models.from_text(work / "m.onnx", graph, **AXIS), {"x": ROWS[:5].tolist()}, batch={"rows": 4})
    assert_close(result["y"], ROWS[:5].sum(axis=1))


def test_argmax_over_tokens_never_picks_padding(work):
    graph = "(float[N, L] x) => (float[N, L] y) { y = Identity(x) }"
    rows = [[-1.0 - place for place in range(length)] for length in range(30, 40)]
    options = {"feed": [{"column": "x", "pad": 0}], "fetch": {"best": {"apply": ["argmax"]}}}
    assert work.score(models.from_text(work / "m.onnx", graph), {"x": rows}, **options)["best"].to_pylist() == [0] * 10


def test_pass_that_changes_values_is_caught_before_any_row_is_written(work, mlp, monkeypatch):
    def faulty(program):
        next(node for node in program.graph if node.op_type == "Relu").op_type = "Abs"
        return 1

    monkeypatch.setattr(passes, "simplify", faulty)
    with pytest.raises(distinfer.Refused, match=r"failed the check: score: error \d"):
        work.score(mlp, data.features(50), feed=FEATURES)
    assert not work.output.exists()


def test_verdict_is_cached(work, mlp, monkeypatch):
    first = work.score(mlp, data.features(50), feed=FEATURES)
    monkeypatch.setattr(Reference, "__init__", None)
    assert work.score(mlp, feed=FEATURES).equals(first)
    assert work.summary.check.rows == 24


def test_fp16_is_close_and_keeps_fragile_operators_in_fp32(work, encoder, cache_folder):
    texts = data.texts(80, 10, 60)
    result = work.score(encoder, {"text": texts}, precision="fp16", **EMBED)
    expected = reference.embeddings(encoder, map(models.token_inputs, texts))
    assert 1e-5 < np.abs(matrix(result["embedding"]) - expected).max() < 5e-3

    (partition,) = distinfer.plan(work.file, overwrite=True).plan.partitions
    graph = onnx.load(cache_folder / partition.form / "model.onnx").graph
    types = {value.name: value.type.tensor_type.elem_type for value in graph.value_info}
    own = [node for node in graph.node if node.name.startswith("node_")]
    assert {types[node.output[0]] for node in own if node.op_type in ("MatMul", "Erf")} == {onnx.TensorProto.FLOAT16}
    fragile = ("Softmax", "ReduceMean", "Pow", "Sqrt")
    assert {types[node.output[0]] for node in own if node.op_type in fragile} == {onnx.TensorProto.FLOAT}


def test_fp16_that_misses_the_tolerance_is_refused_with_its_error(work, mlp):
    options = {"feed": FEATURES, "precision": "fp16", "fetch": {"loose": "score", "strict": {"tolerance": 1e-6}}}
    with pytest.raises(
        distinfer.Refused, match=r"fp16 .* failed the check: strict: error 0\.00\d+ \(tolerance 1e-06\);"
    ):
        work.score(mlp, data.features(50), **options)


@pytest.mark.parametrize(
    "body",
    [
        "h = MatMul(x, eye)  far = Add(h, large)  y = LayerNormalization(far, ones)",
        "h = MatMul(x, eye)  far = Add(h, large)  square = Mul(far, far)  y = Sqrt(square)",
        "h = MatMul(x, eye)  masked = Add(h, mask)  y = Softmax(masked)",
        "h = MatMul(x, eye)  nothing = Sub(h, h)  guard = Add(nothing, epsilon)  y = Div(guard, guard)",
    ],
    ids=["LayerNorm near 300", "square", "mask of -1e12", "epsilon"],
)
def test_fp16_graph_is_right_in_true_half_arithmetic(work, cache_folder, body):
    """ONNX Runtime computes fp16 in fp32 on a CPU, so ONNX's own NumPy evaluator runs the graph here."""
    weights = {"eye": 20 * np.eye(4), "large": 300, "ones": np.ones(4), "mask": [-1e12] * 3 + [0], "epsilon": 1e-12}
    graph = f"(float[N, 4] x) => (float[N, 4] y) {{ {body} }}"
    model = models.from_text(work / "m.onnx", graph, **{name: np.float32(value) for name, value in weights.items()})
    (partition,) = distinfer.plan(work.define(model, {"x": ROWS.tolist()}, precision="fp16").file).plan.partitions
    assert partition.operators["Cast"] >= 2
    (actual,) = ReferenceEvaluator(onnx.load(cache_folder / partition.form / "model.onnx")).run(None, {"x": ROWS})
    np.testing.assert_allclose(actual, reference.session(model).run(None, {"x": ROWS})[0], rtol=1e-2, atol=5e-2)


def test_padding_that_only_later_values_would_show(work):
    model = models.from_text(work / "m.onnx", "(float[N, L] x) => (float[N, 1] y) { y = ReduceMax(x, one) }", **AXIS)
    rows = [[1.0 + row % 7] * (19 + row % 2) for row in range(2000)] + [[-3.0] * 19, [-3.0] * 20]
    assert work.score(model, {"x": rows}, feed=[{"column": "x", "pad": 0}])["y"].to_pylist() == [row[0] for row in rows]


def test_mixing_is_found_where_the_sample_is_one_value(work, monkeypatch):
    monkeypatch.setattr(sampling, "_PATIENCE_ROWS", 0)
    model = models.from_text(work / "m.onnx", "(float[N] x) => (float[N] y) { m = ReduceMean(x)  y = Sub(x, m) }")
    assert not matrix(work.score(model, {"x": [1.0] * 3000 + [5.0]})["y"]).any()


def test_each_output_keeps_the_length_of_its_own_input(work):
    graph = "(float[N, A] a, float[N, B] b) => (float[N, A] ya, float[N, B] yb) { ya = Neg(a)  yb = Neg(b) }"
    table = {"a": [[1.0, row] for row in range(2000)] + [[1.0]], "b": [[2.0, row] for row in range(2000)] + [[1, 2, 3]]}
    feed = [{"column": name, "pad": 0} for name in "ab"]
    last = work.score(models.from_text(work / "m.onnx", graph), table, feed=feed).to_pylist()[-1]
    assert (last["ya"], last["yb"]) == ([-1], [-1, -2, -3])


def test_output_that_follows_a_later_axis(work):
    graph = "(float[N, 2, W] x) => (float[N, W] y) { y = ReduceSum<keepdims = 0>(x, one) }"
    rows = [[[1.0, 1.0, row], [0, 0, 0]] for row in range(2000)] + [[[1] * 5, [2] * 5]]
    assert work.score(models.from_text(work / "m.onnx", graph, **AXIS), {"x": rows})["y"][-1].as_py() == [3] * 5


def test_fixed_length_tells_tokens_from_features_of_the_same_size(work):
    graph = "(float[N, 4] x) => (float[N, 4] tokens, float[N, 4] features) { tokens = Neg(x)  features = MatMul(x, w) }"
    model = models.from_text(work / "m.onnx", graph, w=np.ones((4, 4), np.float32))
    options = {"feed": [{"column": "x", "pad": 0}], "keep": []}
    (row,) = work.score(model, {"x": [[1, 2, 3]]}, **options).to_pylist()
    assert (row["tokens"], row["features"]) == ([-1, -2, -3], [6] * 4)
    with pytest.raises(distinfer.Refused, match="'argmax' would take in the padding"):
        work.score(model, fetch={"best": {"tensor": "tokens", "apply": "argmax"}}, **options)
