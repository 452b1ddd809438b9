import json
import shutil

import numpy as np
import pyarrow as pa
import pytest

import distinfer
from tests.support import data, models, reference
from tests.support.jobs import EMBED, assert_close


def embed(work, model, table, **feed):
    return work.score(model, table, feed=[{"text": "text", **feed}], fetch=EMBED["fetch"], max_failed=0.5, keep=[])


def test_pairs_get_token_types(work, encoder):
    first, second = data.texts(20, 5, 20), data.texts(20, 5, 20, seed=1)
    result = embed(work, encoder, {"a": first, "b": second}, text=["a", "b"])
    assert_close(result["embedding"], reference.embeddings(encoder, map(models.token_inputs, first, second)))


def test_prefix_and_truncation(work, encoder):
    texts = ["river", "the old river is never quiet", " ".join(data.WORDS * 3)]
    result = embed(work, encoder, {"text": texts}, prefix="letter ", max_length=6)
    rows = [models.token_inputs(f"letter {text}", max_length=6) for text in texts]
    assert_close(result["embedding"], reference.embeddings(encoder, rows))
    assert work.summary.truncated_rows == 2


def test_length_defaults_to_the_models(work, encoder):
    long = " ".join(data.WORDS * 3)
    assert_close(
        embed(work, encoder, {"text": [long]})["embedding"],
        reference.embeddings(encoder, [models.token_inputs(long, max_length=64)]),
    )


def test_overflow_may_fail_the_row(work, encoder):
    result = embed(
        work, encoder, {"text": ["the river", "the old river is never quiet"]}, max_length=4, overflow="fail"
    )
    assert result["_error"].to_pylist() == [None, "the text has 8 tokens, and max_length is 4"]


def test_null_and_broken_text_fail_alone(work, encoder):
    column = pa.array([b"the river", None, b"\xff\xfe", b""], pa.binary())
    result = embed(work, encoder, {"text": column})
    assert result["_error"].to_pylist() == [
        None,
        "the column 'text' is null",
        "the column 'text' is not valid UTF-8",
        None,
    ]
    assert_close(
        result["embedding"].drop_null(), reference.embeddings(encoder, map(models.token_inputs, ["the river", ""]))
    )


def test_tokenizer_from_elsewhere(work, encoder):
    shutil.copy(f"{encoder}/model.onnx", work / "alone.onnx")
    with pytest.raises(distinfer.Refused, match=r"has no tokenizer\.json; name one with 'tokenizer'"):
        embed(work, "alone.onnx", {"text": ["the river"]})
    for tokenizer in (encoder, f"{encoder}/tokenizer.json"):
        result = embed(work, "alone.onnx", None, tokenizer=tokenizer)
        assert_close(result["embedding"], reference.embeddings(encoder, [models.token_inputs("the river")]))


def test_inputs_with_unusual_names_and_types(work):
    graph = "(int32[N, L] words, float[N, L] where) => (float[N, L] y) { a = Cast<to = 1>(words)  y = Add(a, where) }"
    model = models.from_text(work / "m.onnx", graph)
    models.write_tokenizer(work.folder, 64)
    result = work.score(model, {"text": ["a of", "the"]}, feed=[{"text": "text", "to": {"positions": "where"}}])
    assert result["y"].to_pylist() == [[2, 6, 8, 6], [2, 5, 5]]


def test_mean_pool_ignores_padding_in_a_model_without_a_mask(work):
    table = np.random.default_rng(0).standard_normal((100, 3), np.float32)
    model = models.from_text(
        work / "m.onnx", "(int64[N, L] ids) => (float[N, L, 3] y) { y = Gather(table, ids) }", table=table
    )
    models.write_tokenizer(work.folder, 64)
    texts = data.texts(60, 30, 60)
    result = work.score(model, {"text": texts}, feed=[{"text": "text"}], fetch={"mean": {"apply": "mean_pool"}})
    assert work.summary.check.batching == "padded batches"
    assert_close(result["mean"], [table[models.token_inputs(text)["input_ids"][0]].mean(axis=0) for text in texts])


def test_max_length_beyond_the_models_positions_is_refused(work):
    model = models.encoder(work / "model")
    (work / "model/config.json").write_text(json.dumps({"max_position_embeddings": 64}))
    with pytest.raises(distinfer.Refused, match="the model takes at most 64 tokens"):
        embed(work, model, {"text": ["river"]}, max_length=65)


def test_columns_that_are_tokenised_already(work, encoder):
    rows = [models.token_inputs(text) for text in data.texts(30, 5, 20)]
    table = {name: [row[name][0] for row in rows] for name in rows[0]}
    assert_close(work.score(encoder, table, fetch=EMBED["fetch"])["embedding"], reference.embeddings(encoder, rows))
