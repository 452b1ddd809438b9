"""Input files, and the models that read them."""

import datetime
import decimal
import os

import pyarrow as pa
import pyarrow.dataset
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

import distinfer
from tests.support import data, models


@pytest.fixture
def double(work):
    return models.from_text(work / "m.onnx", "(float[N] x) => (float[N] y) { y = Add(x, x) }")


def numbers(start, stop):
    return pa.table({"x": pa.array(range(start, stop), pa.int64())})


def test_parquet_and_arrow_in_the_order_of_their_paths(work, double):
    (work.input / "b").mkdir(parents=True)
    pq.write_table(numbers(0, 50), work.input / "a.parquet", row_group_size=7)
    pyarrow.feather.write_feather(numbers(50, 100), work.input / "b/0.feather", chunksize=9, compression="zstd")
    with pa.ipc.new_stream(work.input / "b/1.arrow", numbers(0, 0).schema) as stream:
        stream.write_table(numbers(100, 150), 11)
    pq.write_table(numbers(0, 0), work.input / "c.parquet")
    pq.write_table(numbers(150, 160), work.input / "d_without_suffix")
    for other in ("_SUCCESS", ".a.parquet.crc", "README.md"):
        (work.input / other).write_text("text")
    assert work.score(double, shard={"rows": 13})["y"].to_pylist() == [2 * x for x in range(160)]
    assert work.summary.notes == ["not read as rows, which 'input.format' can change: 'README.md'"]


def test_files_globs_and_lists(work, double):
    data.write(work / "odd [name]", numbers(0, 4), files=4)
    for given, expected in [
        ("odd [name]/00001.parquet", [1]),
        ("odd [name]/*[23].parquet", [2, 3]),
        (["odd [name]/00003.parquet", "odd [name]"], [0, 1, 2, 3]),
    ]:
        assert work.score(double, input=given)["x"].to_pylist() == expected


def test_one_row_group_in_many_shards_is_read_once(work, double, monkeypatch):
    passes, iterate = [], pq.ParquetFile.iter_batches
    monkeypatch.setattr(
        pq.ParquetFile, "iter_batches", lambda *given, **named: passes.append(1) or iterate(*given, **named)
    )
    assert work.score(double, numbers(0, 5000), shard={"rows": 100})["x"].to_pylist() == list(range(5000))
    assert (len(work.parts()), len(passes)) == (50, 2)  # one pass is the sample's


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 0, 2)])
def test_column_that_is_null_in_one_file_and_absent_from_another(work, double, order):
    tables = [{"x": [0], "note": pa.nulls(1)}, {"x": pa.array([1], pa.int8()), "note": ["text"]}, {"x": [2]}]
    work.input.mkdir()
    for place, number in enumerate(order):
        pq.write_table(pa.table(tables[number]), work.input / f"{place}.parquet")
    result = work.score(double, shard={"rows": 1})
    assert result.select(["x", "note"]).to_pylist() == [{"x": x, "note": "text" if x == 1 else None} for x in order]


@pytest.mark.parametrize(
    ("first", "second", "unified"),
    [
        (pa.array(["a"], pa.string_view()), pa.array(["b"]), True),
        (pa.array([[1]], pa.list_(pa.int8())), pa.array([[2**40]]), True),
        (pa.array([{"a": 1}]), pa.array([{"a": None}]), True),
        (pa.array([decimal.Decimal("1.1")]), pa.array([0.5]), False),
        (pa.array(["a"], pa.large_string()), pa.array([b"b"]), False),
        (pa.array([[1]]), pa.array([[0.5]]), False),
        (pa.array([-1]), pa.array([2**63], pa.uint64()), False),
    ],
)
def test_types_are_widened_only_where_no_value_changes(work, double, first, second, unified):
    data.write(work.input / "a", {"x": [1], "kept": first})
    data.write(work.input / "b", {"x": [1], "kept": second})
    if unified:
        assert work.score(double)["kept"].to_pylist() == first.to_pylist() + second.to_pylist()
    else:
        with pytest.raises(distinfer.Refused, match="the column 'kept' is"):
            work.score(double)


@pytest.mark.parametrize("form", ["parquet", "arrow"])
def test_categories_of_small_files_outgrow_their_index(work, double, form):
    names = [f"name {number}" for number in range(300)]
    for start in (0, 100, 200):
        kind = pa.DictionaryArray.from_arrays(pa.array(range(100), pa.int8()), names[start : start + 100])
        data.write(work.input / str(start), {"x": range(100), "kind": kind})
    work.define(double, output={"path": "out", "format": form}).submit()
    assert pyarrow.dataset.dataset(work.output, format=form).to_table()["kind"].to_pylist() == names


def test_types_that_cannot_be_unified_are_named(work, double):
    data.write(work.input / "a", {"x": [1], "id": [2**60 + 1]})
    data.write(work.input / "b", {"x": [1], "id": [0.5]})
    with pytest.raises(distinfer.Refused, match=r"'id' is int64 in .*a/00000.parquet, but double in .*b/00000.parquet"):
        work.score(double)
    assert len(work.score(double, keep=["x"])) == 2


def test_keys_of_partition_folders_become_columns(work, double):
    data.write(work.input / "year=2026/shop=007", numbers(0, 1))
    data.write(work.input / "year=2027/shop=a%20b", numbers(1, 2))
    assert work.score(double).select(["year", "shop"]).to_pylist() == [
        {"year": 2026, "shop": "007"},
        {"year": 2027, "shop": "a b"},
    ]


@pytest.mark.parametrize("form", ["parquet", "arrow"])
def test_kept_columns_come_out_unchanged(work, double, form):
    table = pa.table(
        {
            "x": [1, 2, 3],
            "a.b": ["=1+1", "007", None],
            "a": [{"b": 1}, None, {"b": 3}],
            "price": [decimal.Decimal("1.10"), None, decimal.Decimal("2.00")],
            "when": pa.array([1, 2, None], pa.timestamp("ns", "Europe/Paris")),
            "day": [datetime.date(2027, 1, 2)] * 3,
            "kind": pa.array(["u", "v", "w"]).dictionary_encode(),
            "pairs": pa.array([[("k", 1)], None, []], pa.map_(pa.string(), pa.int8())),
        }
    )
    work.define(double, table, files=3, output={"path": "out", "format": form}, batch={"rows": 1}).submit()
    (part,) = work.parts()
    result = pq.read_table(part) if form == "parquet" else pyarrow.feather.read_table(part)
    assert result.select(table.column_names).schema.types == table.schema.types
    assert result.select(table.column_names).to_pylist() == table.to_pylist()


def test_input_without_rows(work, double):
    work.define(double, numbers(0, 0))
    assert (work.submit().rows, work.parts(), (work.output / "_SUCCESS").exists()) == (0, [], True)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("cut.parquet", b"PAR1 and no more", r"cannot read .*cut\.parquet as parquet"),
        ("0.parquet.bak", b"PAR1", "holds parquet under another ending"),
        ("empty.arrow", b"", r"cannot read .*empty\.arrow as arrow"),
        ("rows.csv.gz", b"not packed", r"cannot read .*rows\.csv\.gz as csv"),
        ("rows.csv.zip", b"PK", r"unknown ending after \.csv"),
    ],
)
def test_file_that_cannot_be_read_is_never_skipped(work, double, name, content, message):
    work.define(double, numbers(0, 3))
    (work.input / name).write_bytes(content)
    with pytest.raises(distinfer.Refused, match=message):
        work.submit()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("input=nowhere", "nowhere does not exist"),
        ("input=in/*.pq", "matches no file"),
        ("output=in/out", "one inside the other"),
    ],
)
def test_wrong_locations(work, double, override, message):
    with pytest.raises(distinfer.Refused, match=message):
        work.define(double, numbers(0, 3)).submit(override)
    assert os.listdir(work.input) == ["00000.parquet"]
