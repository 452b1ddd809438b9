"""Text, images and tables, from files to files, against a plain loop over single rows."""

import numpy as np
import pytest
import tokenizers

from tests.support import data, reference
from tests.support.jobs import EMBED, FEATURES, assert_close

placements = pytest.mark.parametrize("replicas", [1, 2], ids=["in-process", "two Ray replicas"])


@pytest.fixture(scope="module")
def minilm_case(minilm_folder, request):
    texts = data.texts(10_000 if request.config.getoption("--full") else 500)
    texts[:4] = ["", "Ünïcödé, 中文 and an emoji 🙂", "word " * 700, "x"]
    tokenizer = tokenizers.Tokenizer.from_file(minilm_folder / "tokenizer.json").compile()
    encodings = (tokenizer.encode(text, padding=None, truncation=tokenizers.Truncation(512)) for text in texts)
    rows = (
        {
            "input_ids": np.array([e.ids]),
            "attention_mask": np.array([e.attention_mask]),
            "token_type_ids": np.array([e.type_ids]),
        }
        for e in encodings
    )
    return texts, reference.embeddings(minilm_folder / "onnx/model.onnx", rows)


@placements
def test_minilm_embeddings(work, minilm_case, replicas):
    texts, expected = minilm_case
    table = {"id": range(len(texts)), "text": texts}
    options = {"keep": ["id"], "parallel": {"replicas": replicas}, "shard": {"rows": len(texts) // 5}}
    result = work.score("hf://Xenova/all-MiniLM-L6-v2", table, files=3, **EMBED, **options)
    assert result.column_names == ["id", "embedding", "_error"]
    assert result["id"].to_pylist() == list(range(len(texts)))
    assert_close(result["embedding"], expected)
    assert (work.summary.ranks, work.summary.truncated_rows, work.summary.failed_rows) == (replicas, 1, 0)
    assert work.summary.check.batching == "padded batches"


@placements
def test_image_classes(work, resnet, replicas):
    images = data.jpegs(200)
    fetch = {"logits": "logits", "label": {"apply": ["label"]}}
    options = {"keep": [], "parallel": {"replicas": replicas}, "shard": {"rows": 40}}
    result = work.score(resnet, {"image": images}, feed=[{"image": "image"}], fetch=fetch, **options)
    expected = reference.one_at_a_time(resnet, (reference.imagenet_inputs(image, 32) for image in images))
    assert_close(result["logits"], expected)
    assert result["label"].to_pylist() == [f"class {np.argmax(logits)}" for logits in expected]


@placements
def test_tabular_scores(work, mlp, replicas):
    table = data.features(10_000)
    result = work.score(mlp, table, files=4, feed=FEATURES, parallel={"replicas": replicas}, shard={"rows": 1500})
    assert result.select(table.column_names).equals(table)
    assert_close(result["score"], reference.tabular(mlp, table))
    assert (work.output / "_SUCCESS").exists()
