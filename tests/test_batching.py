import numpy as np
import pytest

from distinfer.fleet.worker import Worker
from distinfer.runtime.batching import BatchRules, Mode, cut_batches
from distinfer.runtime.predictor import Predictor
from distinfer.runtime.rows import Padding, RowSet
from tests.support import data, models, reference
from tests.support.jobs import EMBED, FEATURES, assert_close


@pytest.fixture
def batches(monkeypatch):
    """The inputs of each batch that scores the job's rows, as opposed to its sample."""
    seen, run, start = [], Predictor.run, Worker.start

    def spy(self, inputs, outputs=None, plain=False, **options):
        seen.append(inputs)
        return run(self, inputs, outputs)

    monkeypatch.setattr(Predictor, "run", spy)
    monkeypatch.setattr(Worker, "start", lambda *given: seen.clear() or start(*given))
    return seen


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("mode", Mode)
def test_every_good_row_is_in_one_batch_within_the_limits(seed, mode):
    random = np.random.default_rng(seed)
    shapes = zip(random.integers(0, 50, 200), random.integers(1, 3, 200), strict=True)
    originals = [{"x": random.integers(1, 9, shape)} for shape in shapes]
    rows = RowSet.of(originals, {"x": Padding(0)})
    rows.fail(random.choice(200, 10), "bad")
    rules = BatchRules(mode, int(random.integers(1, 40)), tokens=int(random.integers(50, 400)), sequences=("x",))
    cut = list(cut_batches(rows, rules))
    assert sorted(np.concatenate(cut)) == sorted(set(range(200)) - rows.errors.keys())
    for index in cut:
        batch = rows.batch(index)["x"]
        assert len(batch) <= (1 if mode is Mode.SINGLE else rules.most_rows)
        assert batch.shape[0] * batch.shape[1] <= rules.tokens
        assert np.count_nonzero(batch == 0) <= (0.1 * batch.size if mode is Mode.PADDED else 0)
        for row, padded in zip(index, batch, strict=True):
            np.testing.assert_array_equal(padded[: len(originals[row]["x"])], originals[row]["x"])


def test_alternating_short_and_long_texts_need_little_padding(work, batches):
    model = models.encoder(work / "model", positions=512, layers=1)
    random = np.random.default_rng(0)
    texts = [" ".join(random.choice(data.WORDS, 510 if number % 2 else 2)) for number in range(101)]
    result = work.score(model, {"text": texts}, batch={"tokens": 4096}, **EMBED)
    masks = [batch["attention_mask"] for batch in batches]
    assert sum(mask.sum() for mask in masks) / sum(mask.size for mask in masks) > 0.9
    assert max(mask.size for mask in masks) == 4096
    assert_close(result["embedding"], reference.embeddings(model, map(models.token_inputs, texts)))


def test_batches_fill_across_small_files(work, mlp, batches):
    table = data.features(300)
    assert work.score(mlp, table, files=100, feed=FEATURES, batch={"rows": 64})["id"].equals(table["id"])
    assert sorted(len(batch["x"]) for batch in batches) == [44, 64, 64, 64, 64]


def test_batches_fill_across_row_groups(work, mlp, batches):
    data.write(work.input, data.features(300), row_group_size=7)
    work.score(mlp, feed=FEATURES, batch={"rows": 100})
    assert [len(batch["x"]) for batch in batches] == [100, 100, 100]


@pytest.mark.parametrize("rows", [1, 4])
def test_model_with_a_fixed_batch(work, mlp, rows):
    table = data.features(5)
    result = work.score(models.mlp(work / "fixed.onnx", rows=rows), table, feed=FEATURES)
    assert_close(result["score"], reference.tabular(mlp, table))


def test_text_model_with_a_fixed_batch_and_length(work, encoder):
    texts = data.texts(11, 8, 30)
    fetch = {**EMBED["fetch"], "tokens": "last_hidden_state"}
    result = work.score(
        models.encoder(work / "fixed", rows=4, tokens=16), {"text": texts}, feed=EMBED["feed"], fetch=fetch
    )
    rows = [models.token_inputs(text, max_length=16) for text in texts]
    assert_close(result["embedding"], reference.embeddings(encoder, rows))
    assert [len(row) for row in result["tokens"].to_pylist()] == [row["input_ids"].size for row in rows]
