import numpy as np
import onnx
import pyarrow as pa
import pytest

import distinfer
from tests.support import data, models, reference
from tests.support.jobs import assert_close, matrix

SCORES = np.random.default_rng(0).standard_normal((7, 3, 5)).astype(np.float32)
MEAN = SCORES.mean(axis=1)


def fetched(work, opset=18, **entry):
    model = models.from_text(work / "m.onnx", "(float[N, 3, 5] x) => (float[N, 3, 5] y) { y = Identity(x) }", opset)
    return work.score(model, {"x": SCORES.tolist()}, fetch={"out": entry})["out"]


@pytest.mark.parametrize("opset", [9, 11, 13, 21])
@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        (["cls_pool"], SCORES[:, 0]),
        (["mean_pool", "normalize"], MEAN / np.linalg.norm(MEAN, axis=1, keepdims=True)),
        (["softmax"], reference.softmax(SCORES)),
        (["sigmoid"], 1 / (1 + np.exp(-SCORES))),
        (["argmax"], SCORES.argmax(axis=-1)),
        (["mean_pool", "softmax", "argmax"], MEAN.argmax(axis=-1)),
    ],
)
def test_steps(work, opset, steps, expected):
    assert_close(fetched(work, opset, apply=steps), expected, 1e-6)


@pytest.mark.parametrize("opset", [9, 18])
def test_top_k_with_labels(work, opset):
    rows = fetched(work, opset, apply=["mean_pool", {"top_k": 2}, "label"], labels=list("abcde")).to_pylist()
    best = np.argsort(-MEAN)[:, :2]
    assert [row["indices"] for row in rows] == best.tolist()
    assert [row["labels"] for row in rows] == np.array(list("abcde"))[best].tolist()
    assert_close([row["values"] for row in rows], np.take_along_axis(MEAN, best, 1), 1e-6)


def test_label_for_each_token(work):
    assert (
        fetched(work, apply="label", labels=list("abcde")).to_pylist()
        == np.array(list("abcde"))[SCORES.argmax(-1)].tolist()
    )
    with pytest.raises(distinfer.Refused, match="there are 2 labels for 5 scores"):
        fetched(work, apply="label", labels=["a", "b"])


def test_cast(work):
    column = fetched(work, apply=["mean_pool", {"cast": "float16"}])
    assert column.type.value_type == pa.float16()
    assert_close(column, MEAN, 1e-3)


def test_steps_are_part_of_the_graph(work):
    fetched(work, apply=["mean_pool", "softmax", {"top_k": 2}])
    (partition,) = distinfer.plan(work.file).plan.partitions
    assert {"ReduceMean", "Softmax", "TopK"} <= partition.operators.keys()


def test_inner_tensor_and_outputs_without_padding(work, encoder):
    texts = data.texts(30, 20, 60)
    fetch = {"inner": {"tensor": "hidden0", "apply": "cls_pool"}, "tokens": "last_hidden_state"}
    result = work.score(encoder, {"text": texts}, feed=[{"text": "text"}], fetch=fetch)
    for actual, expected in zip(
        result["tokens"].to_pylist(), reference.one_at_a_time(encoder, map(models.token_inputs, texts)), strict=True
    ):
        assert_close(actual, expected)
    shallow = models.encoder(work / "shallow", layers=1)
    assert_close(result["inner"], [row[0] for row in reference.one_at_a_time(shallow, map(models.token_inputs, texts))])


def test_every_output_by_default_and_one_value_as_a_scalar(work):
    graph = (
        "(float[N, 2] x) => (float[N, 1] total, bool[N, 2] big) { total = ReduceSum(x, axes)  big = Greater(x, one) }"
    )
    result = work.score(models.from_text(work / "m.onnx", graph, axes=[1], one=np.float32(1)), {"x": [[1, 2]]})
    assert result.to_pylist() == [{"x": [1, 2], "total": 3.0, "big": [False, True], "_error": None}]


def test_huge_outputs_are_not_fetched_unasked(work):
    model = models.from_text(work / "m.onnx", "(float[N, 1] x) => (y) { y = Expand(x, wide) }", wide=[1, 300_000])
    with pytest.raises(distinfer.Refused, match=r"1\.2 MB a row; say what to fetch"):
        work.score(model, {"x": [1.0]})
    assert matrix(work.score(model, fetch={"y": "y"})["y"]).shape == (1, 300_000)


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ([{"cast": "int8"}], [[1, 2], None, None, None, None]),
        ([{"cast": "float16"}], [[1, 2], [-300, 0], None, [-np.inf, 0], [np.nan, 0]]),
        (["argmax"], [1, 1, 0, 1, None]),
    ],
)
def test_value_that_a_step_would_turn_into_nonsense_fails_its_row(work, steps, expected):
    model = models.from_text(work / "m.onnx", "(float[N, 2] x) => (float[N, 2] y) { y = Identity(x) }")
    table = {"x": [[1, 2], [-300, 0], [1e6, 0], [-np.inf, 0], [np.nan, 0]]}
    np.testing.assert_equal(
        work.score(model, table, fetch={"y": {"apply": steps}}, max_failed=1)["y"].to_pylist(), expected
    )


def test_steps_and_labels_that_mean_nothing_are_refused(work, mlp):
    with pytest.raises(distinfer.Refused, match=r"'softmax' of the single score .* try 'sigmoid'"):
        work.score(mlp, {"x": np.eye(32).tolist()}, fetch={"p": {"apply": "softmax"}})
    (work / "config.json").write_text('{"id2label": {"1": "a", "2": "b"}}')
    with pytest.raises(distinfer.Refused, match="does not count from 0"):
        fetched(work, apply="label")


def test_types_that_arrow_lacks_come_as_floats(work):
    model = models.from_text(work / "m.onnx", "(float[N] x) => (bfloat16[N] y) { y = Cast<to = 16>(x) }")
    assert work.score(model, {"x": [1.5, 2.0]})["y"].to_pylist() == [1.5, 2.0]


def test_zipmap_is_a_struct_keyed_by_class(work):
    graph = """<ir_version: 9, opset_import: ["": 18, "ai.onnx.ml": 1]>
    g (float[N, 2] x) => (int64[N] label, seq(map(int64, float)) probabilities) {
        label, scores = ai.onnx.ml.LinearClassifier<classlabels_ints = [7, 8], coefficients = [1.0, 0.0, 0.0, 1.0],
            intercepts = [0.0, 0.0]>(x)
        probabilities = ai.onnx.ml.ZipMap<classlabels_int64s = [7, 8]>(scores)
    }"""
    onnx.save(onnx.parser.parse_model(graph), work / "m.onnx")
    result = work.score("m.onnx", {"x": [[2, 1], None, [1, 3]]}, max_failed=1)
    assert result["probabilities"].to_pylist() == [{"7": 2, "8": 1}, None, {"7": 1, "8": 3}]
    fetch = {"label": "label", "scores": "scores", "name": {"tensor": "probabilities", "apply": "label"}}
    result = work.score("m.onnx", {"x": [[2, 1], [1, 2]]}, fetch=fetch)
    assert result["name"].to_pylist() == ["7", "8"]
    assert (result["label"].to_pylist(), result["scores"].to_pylist()) == ([7, 8], [[2, 1], [1, 2]])
