"""Input files, and the models that read them."""

import datetime
import decimal
import os

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

import distinfer
from distinfer.api.events import Observer
from distinfer.api.resolve import resolve
from distinfer.data.image_cells import image_bytes
from distinfer.data.output.empty import add_part_if_empty
from distinfer.data.output.folder import OutputFolder
from distinfer.data.storage import Stores
from distinfer.errors import RowFault
from distinfer.job.source import JobSource
from tests.support import data, inputs
from tests.support.jobs import assert_close, matrix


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
        (pa.array([2**31 - 1], pa.int32()), pa.array([0.5], pa.float32()), True),
        (
            pa.array([[("k", 1)]], pa.map_(pa.string(), pa.int8())),
            pa.array([[]], pa.map_(pa.string(), pa.int64())),
            True,
        ),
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
    assert (work.submit().rows, len(pq.read_table(work.output)), (work.output / "_SUCCESS").exists()) == (0, 0, True)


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
        ("input=nowhere", "nowhere does not exist; set 'input' to"),
        ("input=in/*.pq", "matches no file"),
        ("output=in/out", "one inside the other"),
    ],
)
def test_wrong_locations(work, double, override, message):
    with pytest.raises(distinfer.Refused, match=message):
        work.define(double, numbers(0, 3)).submit(override)
    assert os.listdir(work.input) == ["00000.parquet"]


def test_output_without_rows_opens_and_gives_way_to_rows(work, double):
    work.define(double, numbers(0, 0)).submit()
    source, folder = JobSource(work.file), OutputFolder(str(work.output))
    with folder.lease():
        resolved = resolve(source, inputs.dataset(work.input), folder, False, Observer())
        add_part_if_empty(folder, source.job.output, resolved.binding)
    assert pl.read_parquet(work.output / "*.parquet").columns == ["x", "y", "_error"]
    assert duckdb.execute("select * from read_parquet(?)", [str(work.output / "*.parquet")]).fetchall() == []
    data.write(work.input / "later", numbers(0, 2))
    assert (work.submit().rows, work.read()["y"].to_pylist()) == (2, [0, 2])


@pytest.mark.parametrize("writer", ["pandas", "polars", "duckdb", "polars arrow", "feather 1"])
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_files_of_other_writers(work, double, writer):
    table = pa.table({"x": [1, 2], "text": ["007", None], "day": [datetime.datetime(2027, 1, 2)] * 2})
    if writer != "feather 1":
        table = table.append_column("nested", [[[{"a": 1}], None]])
    path = str(work / "file")
    {
        "pandas": lambda: table.to_pandas().set_axis([7, 3]).to_parquet(path),
        "polars": lambda: pl.from_arrow(table).write_parquet(path),
        "duckdb": lambda: duckdb.from_arrow(table).write_parquet(path),
        "polars arrow": lambda: pl.from_arrow(table).write_ipc(path, compression="lz4"),
        "feather 1": lambda: pyarrow.feather.write_feather(table, path, version=1),
    }[writer]()
    assert work.score(double, input="file").select(table.column_names).to_pylist() == table.to_pylist()


@pytest.mark.parametrize(("year", "unit"), [(2027, "ns"), (9999, "us"), (1000, "us")])
def test_int96_timestamps_never_wrap(work, double, year, unit):
    work.input.mkdir()
    times = [datetime.datetime(2000, 1, 1, 0, 0, 0, 5), datetime.datetime(year, 12, 31, 23, 59, 59)]
    for number, time in enumerate(times):
        table = pa.table({"x": [1], "at": [time], "all": [[time]]})
        pq.write_table(table, work.input / f"{number}.parquet", flavor="spark", store_schema=False)
    result = work.score(double)
    assert (result["at"].type.unit, result["at"].to_pylist()) == (unit, times)
    assert result["all"].to_pylist() == [[time] for time in times]


RARE_TYPES = {
    "view": pa.array(["a", None], pa.string_view()),
    "list view": pa.array([[1], None], pa.list_view(pa.int8())),
    "half": pa.array([1.5, None], pa.float16()),
    "id": pa.array([b"0" * 16, None], pa.uuid()),
    "json": pa.array(['{"a": 1}', None], pa.json_()),
    "span": pa.array([1, None], pa.duration("ns")),
    "huge": pa.array([2**64 - 1, 0], pa.uint64()),
    "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((2, 2, 3), np.float32)),
    "nothing": pa.nulls(2),
}
NOT_IN_PARQUET = {
    "union": pa.UnionArray.from_sparse(pa.array([0, 1], pa.int8()), [pa.array([1, 2]), pa.array(["a", "b"])]),
    "runs": pc.run_end_encode(pa.array([1, 1])),
    "interval": pa.array([(1, 2, 3), None], pa.month_day_nano_interval()),
    "no fields": pa.array([{}, None], pa.struct([])),
}


@pytest.mark.parametrize(("form", "columns"), [("parquet", RARE_TYPES), ("arrow", RARE_TYPES | NOT_IN_PARQUET)])
def test_rare_types_come_out_unchanged(work, double, form, columns):
    table = pa.table({"x": [1, 2], **columns})
    with pa.ipc.new_file(work / "a.arrow", table.schema) as file:
        file.write_table(table)
    work.define(double, input="a.arrow", output={"path": "out", "format": form}, shard={"rows": 1}).submit()
    result = pyarrow.dataset.dataset(work.output, format=form).to_table(table.column_names)
    assert (result.schema.types, result.to_pylist()) == (table.schema.types, table.to_pylist())


@pytest.mark.parametrize("name", NOT_IN_PARQUET)
def test_type_that_parquet_lacks_is_named(work, double, name):
    pyarrow.feather.write_feather(pa.table({"x": [1, 2], name: NOT_IN_PARQUET[name]}), work / "a.arrow")
    with pytest.raises(distinfer.Refused, match=f"cannot hold the column '{name}'.*output.format=arrow"):
        work.score(double, input="a.arrow")


def test_folder_of_images(work, resnet):
    images = dict(zip(["label=cat/1.JPG", "label=cat/2", "label=dog/1.jpeg"], data.jpegs(3), strict=True))
    for name, content in (images | {"label=dog/2.png": b"", "notes.txt": b"text"}).items():
        (work.input / name).parent.mkdir(parents=True, exist_ok=True)
        (work.input / name).write_bytes(content)
    result = work.score(resnet, feed=[{"image": "image"}], keep=["path", "label"], max_failed=1)
    assert result["path"].to_pylist() == [str(work.input / name) for name in [*images, "label=dog/2.png"]]
    assert result["label"].to_pylist() == ["cat", "cat", "dog", "dog"]
    assert result["_error"].to_pylist() == [None] * 3 + ["the image in 'image' is empty"]
    data.write(work / "table", {"image": list(images.values())})
    assert_close(result["logits"][:3], matrix(work.score(resnet, input="table", feed=[{"image": "image"}])["logits"]))


@pytest.mark.parametrize(
    ("names", "form", "read"),
    [
        ("a.csv b.jpg info.json", None, "a.csv"),
        ("a.json b.jsonl c.jpg", None, "a.json b.jsonl"),
        ("a.json b.json", None, "a.json b.json"),
        ("a.csv b.jpg c.txt", "images", "b.jpg"),
        ("a.csv b.txt c.jsonl README.md", "csv", "a.csv b.txt"),
        ("a.json b.jpg", None, None),
    ],
)
def test_which_files_of_a_folder_hold_rows(tmp_path, names, form, read):
    for name in names.split():
        (tmp_path / name).write_text('{"x": 1}' if ".json" in name else "x\n1")
    if read:
        assert [
            os.path.basename(file.stamp.path) for file in inputs.dataset(tmp_path, format=form).files
        ] == read.split()
    else:
        with pytest.raises(distinfer.Refused, match=r"set 'input\.format' to images or jsonl"):
            inputs.dataset(tmp_path)


def test_image_cells_on_a_disk(tmp_path):
    (tmp_path / "a b.jpg").write_bytes(b"bytes")
    os.mkfifo(tmp_path / "pipe")
    for cell in ("a b.jpg", (tmp_path / "a b.jpg").as_uri(), {"bytes": None, "path": "a b.jpg"}, b"bytes"):
        assert image_bytes(cell, str(tmp_path), Stores()) == b"bytes"
    reasons = {
        "gone": "No such file or directory: gone",
        "pipe": "Not a regular file",
        "a\0": "null byte",
        None: "null",
    }
    for cell, reason in (reasons | {"s3://bucket/a.jpg": "'input.buckets' does not list"}).items():
        with pytest.raises(RowFault, match=reason):
            image_bytes(cell, str(tmp_path), Stores())


def fill(folder, files):
    for name, content in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content) if isinstance(content, bytes) else pq.write_table(pa.table(content), path)
    return folder


@pytest.mark.parametrize("pattern", ["", "*"])
def test_underscore_hides_no_photo_and_no_table_without_a_note(tmp_path, pattern):
    names = ("DSC1.JPG", "_DSC2.JPG", "_labels.csv", "_SUCCESS", "._DSC1.JPG", "_thumbs/a.jpg")
    found = inputs.dataset(fill(tmp_path, dict.fromkeys(names, b"x\n1\n")) / pattern)
    assert [os.path.basename(file.stamp.path) for file in found.files] == ["DSC1.JPG", "_DSC2.JPG"]
    assert found.notes == ["names that start with '_' are read only if 'input' lists each: '_labels.csv'"]
    assert inputs.dataset(tmp_path / "_labels.csv").rows == 1


@pytest.mark.parametrize("log", ["_delta_log/0.json", ".hoodie/hoodie.properties", "metadata/v1.metadata.json"])
def test_table_that_keeps_old_versions_is_refused(tmp_path, log):
    fill(tmp_path / "table", {"day=1/old.parquet": {"x": [1]}, "day=1/new.parquet": {"x": [1]}, log: b"{}"})
    with pytest.raises(distinfer.Refused, match="table, whose files may hold replaced and deleted rows"):
        inputs.dataset(tmp_path)
    assert inputs.dataset(tmp_path, format="parquet").rows == 2


def test_file_beside_its_packed_copy_is_refused(tmp_path):
    fill(tmp_path, {"a.csv": b"x\n1\n", "a.csv.gz": pa.compress(b"x\n1\n", "gzip", asbytes=True)})
    with pytest.raises(distinfer.Refused, match="may be a copy"):
        inputs.dataset(tmp_path)
    assert inputs.dataset(tmp_path, format="csv").rows == 2


def test_damaged_parquet_page_is_not_read_as_other_values(tmp_path):
    plain = {"compression": "none", "use_dictionary": False}
    pq.write_table(pa.table({"x": range(1000)}), path := tmp_path / "a.parquet", write_page_checksum=True, **plain)
    content = bytearray(path.read_bytes())
    content[4000] ^= 1
    path.write_bytes(content)
    with pytest.raises(distinfer.JobFailed, match=r"a\.parquet.*checksum"):
        inputs.read(path)


def test_key_of_a_folder_that_other_files_hold_as_a_column(tmp_path):
    fill(tmp_path, {"a.parquet": {"x": [1], "day": [None]}, "day=x/a.parquet": {"x": [2]}})
    assert inputs.read(tmp_path)["day"].to_pylist() == [None, "x"]
    fill(tmp_path, {"a.parquet": {"x": [1], "day": [5]}})
    with pytest.raises(distinfer.Refused, match=r"'day' is int64 in .*, but 'x' in the folder of"):
        inputs.read(tmp_path)


def test_null_column_takes_a_type_that_null_has_no_cast_to(tmp_path):
    fill(tmp_path, {"a.parquet": {"x": [None]}, "b.parquet": {"x": pa.array([[1]], pa.list_view(pa.int8()))}})
    assert inputs.read(tmp_path)["x"].to_pylist() == [None, [1]]


def test_timestamp_beyond_the_common_unit_names_its_column(tmp_path):
    fill(tmp_path, {f"{unit}.parquet": {"until": pa.array([2**47], pa.timestamp(unit))} for unit in ("ms", "ns")})
    with pytest.raises(distinfer.JobFailed, match=r"ms\.parquet: its column 'until'"):
        inputs.read(tmp_path)


def test_json_output_of_a_struct_that_a_file_lacks(work, double):
    point = pa.array([{"a": 1}], pa.struct([pa.field("a", pa.int8(), nullable=False)]))
    fill(work.input, {"a.parquet": {"x": [1], "point": point}, "b.parquet": {"x": [2]}})
    work.define(double, output={"path": "out", "format": "jsonl"}).submit()
    assert '"point":null' in work.parts()[0].read_text()


def test_reason_that_is_not_unicode_fails_only_its_row(work, double):
    step = "def step(batch):\n    if 1 in (x := batch['x'].to_numpy()):\n        raise ValueError('caf\\udce9')\n"
    (work / "steps.py").write_text(step + "    return {'x': x}\n")
    result = work.score(double, {"x": [0, 1, 2]}, feed=[{"python": "steps:step"}], max_failed=1)
    assert result["y"].to_pylist() == [0, None, 4]
    assert result["_error"][1].as_py().endswith(r"caf\udce9")
