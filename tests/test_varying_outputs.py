import numpy as np
import pytest

import distinfer
from tests.support import models

# The entries above zero, back to back as a detector gives its boxes, and also sorted to the front of each row.
POSITIVE = """(float[N, 4] x) => (float[K, 2] packed, int32[N] counts, float[N, 4] padded, int64[N, 1] lengths) {
    above = Greater(x, zero)  flags = Cast<to = 7>(above)  lengths = ReduceSum(flags, one)
    flat_lengths = Reshape(lengths, flat)  counts = Cast<to = 6>(flat_lengths)
    values = Reshape(x, flat)  wanted = Reshape(above, flat)  kept = Compress(values, wanted)
    column = Unsqueeze(kept, one)  negated = Neg(column)  packed = Concat<axis = 1>(column, negated)
    padded, order = TopK(x, four)  wrong = Add(lengths, four)
}"""
ROWS = [[-1, -2, -3, -4], *np.random.default_rng(0).integers(-3, 4, (200, 4)).tolist()]


@pytest.fixture
def model(work):
    return models.from_text(work / "m.onnx", POSITIVE, zero=np.float32(0), one=[1], flat=[-1], four=[4])


@pytest.mark.parametrize("backend", ["onnxruntime", "native"])
def test_rows_get_their_own_entries_from_a_shared_batch(work, model, backend):
    fetch = {
        "split": {"tensor": "packed", "split_by": "counts"},
        "larger": {"tensor": "packed", "split_by": "counts", "apply": "label", "labels": ["first", "second"]},
        "cut": {"tensor": "padded", "length": "lengths"},
    }
    result = work.score(model, {"x": ROWS}, fetch=fetch, backend=backend)
    positive = [[value for value in row if value > 0] for row in ROWS]
    assert result["split"].to_pylist() == [[[value, -value] for value in row] for row in positive]
    assert result["larger"].to_pylist() == [["first"] * len(row) for row in positive]
    assert result["cut"].to_pylist() == [sorted(row, reverse=True) for row in positive]
    assert work.summary.check.batching == "padded batches"


def test_entries_are_split_on_a_gpu(work, model, gpu):
    result = work.score(model, {"x": ROWS}, fetch={"y": {"tensor": "packed", "split_by": "counts"}}, device="gpu")
    assert result["y"].to_pylist() == [[[value, -value] for value in row if value > 0] for row in ROWS]


def test_no_row_has_an_entry(work, model):
    result = work.score(model, {"x": [ROWS[0], [0] * 4]}, fetch={"y": {"tensor": "packed", "split_by": "counts"}})
    assert result["y"].to_pylist() == [[], []]


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"tensor": "packed", "split_by": "wrong"}, "the counts for 'y' do not match its entries"),
        ({"tensor": "padded", "length": "wrong"}, "the counts for 'y' do not match its entries"),
        ({"tensor": "packed", "split_by": "count"}, "did you mean 'counts'"),
        ({"tensor": "packed", "split_by": "padded"}, "not one whole number for each row"),
        ({"tensor": "padded", "length": "lengths", "apply": "softmax"}, "would take in the padding"),
    ],
)
def test_refusals(work, model, entry, message):
    with pytest.raises(distinfer.Refused, match=message):
        work.score(model, {"x": [[1, 2, 0, 0], [3, 0, 0, 0]]}, fetch={"y": entry})


def test_length_that_did_not_vary_in_the_sample(work):
    graph = """(int32[N, 3] x) => (int32[N, K] y) {
        most = ReduceMax<keepdims = 0>(x, rows)  wanted = Greater(most, zero)  y = Compress<axis = 1>(x, wanted) }"""
    model = models.from_text(work / "m.onnx", graph, zero=np.int32(0), rows=[0])
    rows = [*([number, 1, 0] for number in range(1, 1500)), [1, 2, 3], [0, 0, 0]]
    with pytest.raises(distinfer.JobFailed, match=r"set batch\.rows=1"):
        work.score(model, {"x": rows})
    work.submit("batch.rows=1")
    assert work.read()["y"].to_pylist()[-3:] == [[1499, 1], [1, 2, 3], []]
