import numpy as np
import pytest

import distinfer
from tests.support import data, models, reference
from tests.support.jobs import assert_close

BIGRAMS = np.random.default_rng(0).standard_normal((100, 100), np.float32)
FETCH = {"sum": {"apply": "log_likelihood"}, "perplexity": {"apply": "perplexity"}}


def bigram_model(work, tokens="L", opset=18):
    models.write_tokenizer(work.folder, 64)
    graph = f"(int64[N, {tokens}] input_ids) => (float[N, {tokens}, 100] logits) {{ logits = Gather(t, input_ids) }}"
    return models.from_text(work / "m.onnx", graph, opset, t=BIGRAMS)


@pytest.mark.parametrize(("tokens", "opset"), [("L", 11), ("L", 18), (40, 18)])
def test_likelihood_of_the_fed_text_leaves_padding_out(work, tokens, opset):
    texts = data.texts(40, 15, 30)
    result = work.score(bigram_model(work, tokens, opset), {"text": texts}, feed=[{"text": "text"}], fetch=FETCH)
    rows = [models.token_inputs(text)["input_ids"][0] for text in texts]
    terms = [np.log(reference.softmax(BIGRAMS))[ids[:-1], ids[1:]] for ids in rows]
    assert_close(result["sum"], [own.sum() for own in terms], 1e-3)
    assert_close(result["perplexity"], [np.exp(-own.mean()) for own in terms], 1e-2)
    assert work.summary.check.batching == "padded batches"


def test_columns_of_ids_and_a_text_of_one_token(work):
    result = work.score(bigram_model(work), {"input_ids": [[3, 4], [5]]}, fetch=FETCH)
    assert_close(result["sum"], [np.log(reference.softmax(BIGRAMS))[3, 4], 0])
    assert np.isnan(result["perplexity"][1].as_py())


def test_refusals(work, mlp):
    with pytest.raises(distinfer.Refused, match="opset 11 or later"):
        work.score(bigram_model(work, opset=9), {"input_ids": [[3, 4], [5]]}, fetch=FETCH)
    with pytest.raises(distinfer.Refused, match=r"needs \[rows, tokens, features\]"):
        work.score(mlp, {"x": np.eye(32).tolist()}, fetch=FETCH)
