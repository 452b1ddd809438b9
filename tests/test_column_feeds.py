"""Numbers, strings, lists, tensors and constants, through models that hand their input back."""

from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

import distinfer
from tests.support import data, models


def echo(work, kind, column, **feed):
    """Returns each row's value, or its error."""
    model = models.from_text(work / "m.onnx", f"({kind} x) => ({kind} y) {{ y = Identity(x) }}")
    result = work.score(model, {"c": column}, feed=[{"column": "c", **feed}], max_failed=1, keep=[])
    assert all((row["y"] is None) != (row["_error"] is None) for row in result.to_pylist())
    return [row["_error"] or row["y"] for row in result.to_pylist()]


@pytest.mark.parametrize(
    ("kind", "column", "expected"),
    [
        (
            "float[N]",
            [0.1, 1e39, float("inf")],
            [float(np.float32(0.1)), "the column 'c' has a value that float32 cannot hold", float("inf")],
        ),
        ("float[N, 1]", [1, None], [1.0, "the column 'c' is null"]),
        ("int32[N]", [7, 2**31, -(2**31)], [7, "the column 'c' has a value that int32 cannot hold", -(2**31)]),
        ("uint8[N]", pa.array([7, -1], pa.int8()), [7, "the column 'c' has a value that uint8 cannot hold"]),
        ("int64[N]", [2.0, 2.5], [2, "the column 'c' has a value that int64 cannot hold"]),
        ("int64[N]", [2**62 + 1, None], [2**62 + 1, "the column 'c' is null"]),
        ("float[N]", [True, False], [1.0, 0.0]),
        ("bool[N]", [True, False, None], [True, False, "the column 'c' is null"]),
        ("double[N]", [Decimal("1.25")], [1.25]),
        (
            "int64[N]",
            [Decimal(2**60 + 1), Decimal("0.5")],
            [2**60 + 1, "the column 'c' has a value that int64 cannot hold"],
        ),
        ("string[N]", pa.array([b"a", b"\xff"]).view(pa.string()), ["a", "the column 'c' is not valid UTF-8"]),
        ("float[N]", pa.array([3, 4, 3]).dictionary_encode(), [3.0, 4.0, 3.0]),
        ("string[N, 1]", ["007", "größe", None], ["007", "größe", "the column 'c' is null"]),
        ("string[N, L]", [["a", "b"], ["c"], ["d", "e"]], [["a", "b"], ["c"], ["d", "e"]]),
        (
            "float[N, 2]",
            [[1, 2], [3], None, [4, None]],
            [
                [1, 2],
                "the column 'c' has the shape [1], but 'x' is float32[?, 2], rows first",
                "the column 'c' is null",
                "the column 'c' holds a null",
            ],
        ),
        (
            "float[N, 2]",
            pa.array([[1, 2], None, [3, 4]], pa.list_(pa.int8(), 2)),
            [[1, 2], "the column 'c' is null", [3, 4]],
        ),
        ("float[N, 2, 2]", [[1, 2, 3, 4]], [[[1, 2], [3, 4]]]),
        ("float[N, 1, 2, 2]", [[[1, 2], [3, 4]]], [[[[1, 2], [3, 4]]]]),
        (
            "float[N, H, W]",
            [[[1], [2, 3]], [[1, 2, 3]], [[4], [5]], [[6], None]],
            [
                "the column 'c' holds lists of unequal length",
                [[1, 2, 3]],
                [[4], [5]],
                "the column 'c' holds a null list",
            ],
        ),
        ("float[N, L]", pa.array([[1], [], [2, 3]], pa.large_list(pa.float64())), [[1], [], [2, 3]]),
        ("float[N, L]", [[1], [2]], [[1], [2]]),
        (
            "float[N, L, 2]",
            [[[1, 2]], [], [[3]]],
            [[[1, 2]], [], "the column 'c' has the shape [1, 1], but 'x' is float32[?, ?, 2], rows first"],
        ),
    ],
)
def test_values_arrive_unchanged_or_fail_alone(work, kind, column, expected):
    assert echo(work, kind, column) == expected


def test_fill(work):
    assert echo(work, "float[N]", [1, None], fill=0.5) == [1, 0.5]
    assert echo(work, "float[N, 2]", [[1, None], None], fill=-1) == [[1, -1], [-1, -1]]
    assert echo(work, "int64[N]", pa.array([2**53 + 1, None], pa.uint64()), fill=-1) == [2**53 + 1, -1]
    assert echo(work, "string[N]", [None, "a"], fill="none") == ["none", "a"]
    with pytest.raises(distinfer.Refused, match=r"0\.5 does not fit 'x', which is int64"):
        echo(work, "int64[N]", [1], fill=0.5)


@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1)])
def test_arrow_tensors(work, order):
    tensors = np.arange(24, dtype=np.float32).reshape(4, 2, 3).transpose(order)
    assert echo(work, "float[N, H, W]", pa.FixedShapeTensorArray.from_numpy_ndarray(tensors)) == tensors.tolist()


def test_padding_never_shows(work):
    rows = [list(range(length)) for length in (30, 29, 0, 31, 1)]
    assert echo(work, "int64[N, L]", rows, pad=-1) == rows
    assert work.summary.check.batching == "padded batches"


def test_padding_to_a_fixed_length_with_a_mask(work):
    graph = """(float[N, 3] x, bool[N, 3] real) => (float[N, 1] y) {
        weights = Cast<to = 1>(real)  kept = Mul(x, weights)  y = ReduceSum(kept, axes)
    }"""
    model, feed = models.from_text(work / "m.onnx", graph, axes=[1]), [{"column": "c", "pad": 100, "mask": "real"}]
    result = work.score(model, {"c": [[1.0], [1, 2, 3], [], [1, 2, 3, 4]]}, feed=feed, max_failed=1)
    assert result["y"].to_pylist() == [1, 6, 0, None]


def test_columns_side_by_side(work):
    model = models.from_text(work / "m.onnx", "(float[N, 3] x) => (float[N, 3] y) { y = Identity(x) }")
    table, feed = {"a": [1, None, 3], "b": [True, False, True], "c": [0.5, 1.5, 1e300]}, {"columns": ["c", "a", "b"]}
    result = work.score(model, table, feed=[feed], max_failed=1)
    assert result["y"].to_pylist() == [[0.5, 1, 1], None, None]
    assert result["_error"].to_pylist()[1:] == [
        "the column 'a' is null",
        "the column 'c' has a value that float32 cannot hold",
    ]
    assert work.score(model, feed=[{**feed, "fill": 9}], max_failed=1)["y"][1].as_py() == [1.5, 9, 0]
    with pytest.raises(distinfer.Refused, match=r"2 numeric columns, but 'x' is float32\[\?, 3\]"):
        work.score(model, feed=[{"columns": ["a", "b"]}])


def test_columns_side_by_side_from_several_row_groups(work):
    model = models.from_text(work / "m.onnx", "(float[N, 2] x) => (float[N, 2] y) { y = Identity(x) }")
    a, b = np.random.default_rng(0).integers(0, 1000, (2, 60_000)).astype(float)
    b[45_001] = 1e300
    data.write(work.input, {"a": pa.array(a, mask=np.arange(len(a)) == 20_003), "b": b}, row_group_size=20_000)
    result = work.score(model, feed=[{"columns": ["a", "b"]}])
    assert np.flatnonzero(result["_error"].is_valid()).tolist() == [20_003, 45_001]
    assert result["y"].drop_null().to_pylist() == np.delete(np.stack([a, b], 1), [20_003, 45_001], 0).tolist()


def test_constants_and_columns_by_name(work):
    graph = """(float[N] a, float[N] b, float scale, float[1] shift) => (float[N] y) {
        c = Add(a, b)  d = Mul(c, scale)  y = Add(d, shift)
    }"""
    model = models.from_text(work / "m.onnx", graph)
    feed = [{"value": 10, "to": "scale"}, {"value": [0.5], "to": "shift"}, {"column": "other"}]
    assert work.score(model, {"a": [1, 2], "other": [3, 4]}, feed=feed)["y"].to_pylist() == [40.5, 60.5]
    with pytest.raises(distinfer.Refused, match="say with 'to' which input this fills: 'b', 'scale'"):
        work.score(model, feed=feed[1:])


def test_row_that_the_model_rejects_fails_alone(work):
    graph = "(int64[N, 1] x) => (float[N, 1] y) { next = Add(x, one)  y = Gather(table, next) }"
    model = models.from_text(work / "m.onnx", graph, one=1, table=np.float32([10, 20, 30]))
    result = work.score(model, {"x": [0, 1, 2, 0, 1]}, max_failed=0.2)
    assert result["y"].to_pylist() == [20, 30, None, 20, 30]
    assert "out of data bounds" in result["_error"][2].as_py()


def test_job_whose_rows_all_fail_is_refused_with_the_reason(work, mlp):
    with pytest.raises(distinfer.Refused, match=r"none of the first 3 rows can be scored: .* has the shape \[2\]"):
        work.score(mlp, {"x": [[1.0, 2.0]] * 3})
