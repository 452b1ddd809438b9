"""LoD, from and to list columns."""

import numpy as np
import pytest

import distinfer
from distinfer.models.loading import load_program
from tests.paddle.recorded import recorded
from tests.paddle.running import assert_matches, run
from tests.support import models

TAGS, SUMMARY = "save_infer_model/scale_0.tmp_0", "save_infer_model/scale_1.tmp_0"


def rows_of(arrays, name):
    return [part.tolist() for part in np.split(arrays[name].ravel(), arrays[f"{name}.lod"][1:-1])]


@pytest.fixture
def tagger(work):
    case = recorded(2)["tagger"]
    return case.write(work / "model"), rows_of(case.arrays("in"), "x0"), case.arrays("out")


def test_lists_in_and_out_share_batches(work, tagger):
    model, sentences, expected = tagger
    fetch = {"tags": TAGS, "summary": SUMMARY}
    result = work.score(model, {"x0": [*sentences, [], None, [20]]}, fetch=fetch, max_failed=1.0)
    assert result["tags"].to_pylist() == [*rows_of(expected, TAGS), [], None, None]
    assert_matches(result["summary"].to_pylist()[:4], expected[SUMMARY])
    assert distinfer.plan(work.file).batching.mode == "padded batches"


def test_inner_tensor_with_lod_is_a_list_too(work, tagger):
    model, sentences, expected = tagger
    fetch = {"states": "gru_0.tmp_0", "mean": {"tensor": "gru_0.tmp_0", "apply": "mean_pool"}}
    result = work.score(model, {"words": sentences}, feed=[{"column": "words"}], fetch=fetch)
    states = [np.array(row) for row in result["states"].to_pylist()]
    assert [len(row) for row in states] == list(map(len, sentences))
    assert_matches([row.max(axis=0) for row in states], expected[SUMMARY])
    assert_matches(result["mean"].to_pylist(), np.array([row.mean(axis=0) for row in states]))


def test_python_step_feeds_sequences(work, tagger):
    model, sentences, expected = tagger
    step = "def ids(batch): return {'x0': [[int(word) for word in text.split()] for text in batch[0].to_pylist()]}"
    (work / "steps.py").write_text(step)
    table = {"text": [" ".join(map(str, words)) for words in sentences]}
    result = work.score(model, table, feed=[{"python": "steps:ids"}], fetch={"tags": TAGS})
    assert result["tags"].to_pylist() == rows_of(expected, TAGS)


def test_feed_that_gives_no_sequences_is_refused(work, tagger):
    with pytest.raises(distinfer.Refused, match="'x0' takes sequences"):
        work.score(tagger[0], {"a": [1]}, feed=[{"columns": ["a"]}])


@pytest.mark.parametrize(
    "name", ["oldmulticlass_nms,background_label=0", "nms3,top=(50,5),normalized=True,background_label=1"]
)
def test_sequences_whose_length_the_model_decides(work, name):
    """In a long run of images that all reach the limit of boxes, one has fewer."""
    case = recorded(2)[name]
    inputs, program = case.arrays("in"), load_program(case.program, case.params)
    inputs["x1"][1] *= 0.21
    images = [0] * 333 + [1] + [0] * 666
    table = {name: array[images].tolist() for name, array in inputs.items()}
    boxes = work.score(case.write(work / "model"), table, fetch={"boxes": TAGS})["boxes"].to_pylist()
    alone = [run(program, {name: array[[n]] for name, array in inputs.items()})[TAGS].tolist() for n in (0, 1)]
    assert len(alone[0]) > len(alone[1])
    assert boxes == [alone[image] for image in images]


def test_loop_that_is_as_long_as_the_batch_needs_is_run_row_by_row(work):
    """All sampled rows take one step, and the blank one that is tried beside them takes none."""
    graph = """(float[N] x) => (float[N, M] y) {
        most = ReduceMax<keepdims = 0>(x)  steps = Range(zero, most, one)  column = Unsqueeze(x, last)
        y = Add(column, steps)
    }"""
    constants = {"zero": np.float32(0), "one": np.float32(1), "last": np.array([1])}
    values = [1.0] * 333 + [3.0] + [1.0] * 666
    result = work.score(models.from_text(work / "m.onnx", graph, **constants), {"x": values})
    assert result["y"].to_pylist() == [[3, 4, 5] if value > 1 else [1] for value in values]
