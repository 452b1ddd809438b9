import numpy as np
import pytest

import distinfer
from tests.support import data, models, reference
from tests.support.jobs import assert_close

ECHO = """(int64[N, L] input_ids, int64[N, L] token_type_ids, int64[N, L] position_ids)
    => (int64[N, L] ids, int64[N, L] types, int64[N, L] places) {
    ids = Identity(input_ids)  types = Identity(token_type_ids)  places = Identity(position_ids) }"""


def runs(text, room, overlap):
    words, found = text.split(), []
    while not found or len(words) > overlap:
        found.append(" ".join(words[:room]))
        words = words[room - overlap :]
    return found


def chunked(column="text", overlap=2, max_length=8, **keys):
    return {"text": column, "max_length": max_length, "overflow": {"chunk": {"overlap": overlap}}, **keys}


@pytest.fixture
def echo(work):
    models.write_tokenizer(work.folder, 64)
    return models.from_text(work / "m.onnx", ECHO)


@pytest.mark.parametrize(("overlap", "prefix"), [(0, ""), (2, ""), (4, "letter ")])
def test_each_chunk_has_the_special_tokens_and_the_prefix(work, echo, overlap, prefix):
    texts = [" ".join(data.WORDS[:count]) for count in (23, 0, 6, 7, 10, 11, 5, 12)]
    result = work.score(echo, {"text": texts}, feed=[chunked(overlap=overlap, prefix=prefix)])
    room = 6 - len(prefix.split())
    wanted = [
        [models.token_inputs(prefix + run)["input_ids"][0].tolist() for run in runs(t, room, overlap)] for t in texts
    ]
    assert result["ids"].to_pylist() == wanted
    assert result["places"].to_pylist() == [[list(range(len(chunk))) for chunk in row] for row in wanted]
    assert work.summary.truncated_rows == 0


def test_a_pair_repeats_its_first_text(work, echo):
    long = " ".join(data.WORDS[:9])
    table = {"a": ["river", long, "the old river", None], "b": [long, "river", "music", long]}
    result = work.score(echo, table, feed=[chunked(["a", "b"], overlap=1)], max_failed=1)
    rows = [models.token_inputs("river", run) for run in runs(long, 4, 1)]
    assert result["ids"][0].as_py() == [row["input_ids"][0].tolist() for row in rows]
    assert result["types"][0].as_py() == [row["token_type_ids"][0].tolist() for row in rows]
    assert result["ids"][2].as_py() == models.token_inputs("the old river", "music")["input_ids"].tolist()
    crowded = "the first text leaves no room in a chunk for the second"
    assert result["_error"].to_pylist() == [None, crowded, None, "the column 'a' is null"]


def test_steps_before_and_after_the_mean_of_chunks(work, encoder):
    texts = data.texts(40, 25, 100)
    fetch = {
        "each": {"apply": "mean_pool"},
        "whole": {"apply": ["mean_pool", "mean_chunks", "normalize"]},
        "best": {"apply": ["mean_pool", "mean_chunks", "argmax"]},
    }
    result = work.score(encoder, {"text": texts}, feed=[chunked(max_length=16)], fetch=fetch, shard={"rows": 15})
    for row, text in zip(result.to_pylist(), texts, strict=True):
        hidden = reference.one_at_a_time(encoder, map(models.token_inputs, runs(text, 14, 2)))
        mean = (pooled := np.array([tokens.mean(axis=0) for tokens in hidden])).mean(axis=0)
        assert_close(row["each"], pooled)
        assert_close(row["whole"], mean / np.linalg.norm(mean))
        assert row["best"] == mean.argmax()


def test_other_feeds_and_steps_see_each_chunk_and_a_bad_chunk_fails_its_row_once(work):
    graph = """(int64[N] factor, int64[N, L] input_ids) => (int64[N] y) {
        known = Gather(table, input_ids)  most = ReduceMax<keepdims = 0>(known, axes)  y = Mul(most, factor) }"""
    model = models.from_text(work / "m.onnx", graph, table=np.arange(10), axes=[1])
    models.write_tokenizer(work.folder, 64)
    (work / "steps.py").write_text("def add(tensors, batch): return tensors['y'] + batch['factor'].to_numpy()")
    table = {"text": ["the a of", "the the river river river", "to the the the"], "factor": [1, 10, 100]}
    fetch = {"y": "y", "z": {"python": "steps:add", "columns": ["factor"]}}
    result = work.score(model, table, feed=[chunked(overlap=0, max_length=4)], fetch=fetch, max_failed={"rows": 1})
    assert result["y"].to_pylist() == [[5, 6], None, [800, 400]]
    assert result["z"].to_pylist() == [[6, 7], None, [900, 500]]
    assert work.summary.failed_rows == 1


@pytest.mark.parametrize(
    ("feed", "steps", "message"),
    [
        (chunked(overlap=6), [], "room for 6 tokens of text; 'overlap' must be less"),
        ({"text": "text"}, ["mean_pool", "mean_chunks"], "needs a text feed with 'overflow"),
        (chunked(), ["mean_chunks", "mean_pool"], "'mean_pool' must come before 'mean_chunks'"),
        (chunked(), ["mean_chunks"], "pool the tokens first"),
        ({"text": "text", "overflow": "chunks"}, [], "did you mean 'chunk'"),
    ],
)
def test_refusals(work, encoder, feed, steps, message):
    with pytest.raises(distinfer.Refused, match=message):
        work.score(encoder, {"text": data.texts(5)}, feed=[feed], fetch={"y": {"apply": steps}})


def test_step_that_fails_on_every_chunk_is_refused_with_its_reason(work, echo):
    (work / "steps.py").write_text("def broken(tensors, batch): raise ValueError('oops')")
    with pytest.raises(distinfer.Refused, match=r"none of the sampled rows can be scored: .*oops"):
        work.score(echo, {"text": data.texts(3, 300, 400)}, feed=[chunked()], fetch={"y": {"python": "steps:broken"}})
