"""The output folder: its formats, its failed rows, and who may write in it."""

import datetime
import json

import duckdb
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset
import pytest

import distinfer
from distinfer.data.output.folder import OutputFolder, StagedPart
from tests.support import data, models

TABLE = {"id": [0, 1, 2, 3, 4], "x": [[1.0, 2.0], None, [3.0, 4.0], None, None]}
VALUES = [[2.0, 4.0], None, [6.0, 8.0], None, None]


@pytest.fixture
def job(work):
    model = models.from_text(work / "m.onnx", "(float[N, 2] x) => (float[N, 2] y) { y = Add(x, x) }")
    return work.define(model, TABLE, keep=["id"], shard={"rows": 2}, max_failed=1)


def test_parquet_with_failed_rows_opens_in_every_reader_even_in_mid_job(job):
    job.submit()
    with (folder := OutputFolder(str(job.output))).lease():
        folder.store.put(f"{folder.staging}/000000040000-0.tmp", b"PAR1 and no footer yet")
        assert pyarrow.dataset.dataset(job.output).to_table()["y"].to_pylist() == VALUES
        assert [None if row is None else list(row) for row in pd.read_parquet(job.output)["y"]] == VALUES
        assert pl.read_parquet(job.output / "*.parquet")["y"].to_list() == VALUES
        for source in (job.output, job.output / "*.parquet", job.output / "**/*.parquet"):
            assert [y for (y,) in duckdb.execute("select y from read_parquet(?)", [str(source)]).fetchall()] == VALUES


@pytest.mark.parametrize("compression", ["none", "zstd", "lz4"])
def test_arrow(job, compression):
    job.submit("output.format=arrow", f"output.compression={compression}")
    assert pyarrow.dataset.dataset(job.output, format="arrow").to_table()["y"].to_pylist() == VALUES
    assert pl.read_ipc(job.output / "*.arrow")["y"].to_list() == VALUES


@pytest.mark.parametrize(("compression", "suffix"), [("none", ".jsonl"), ("gzip", ".jsonl.gz"), ("zstd", ".jsonl.zst")])
def test_json_lines(job, compression, suffix):
    job.submit("output.format=jsonl", f"output.compression={compression}")
    assert all(part.name.endswith(suffix) for part in job.parts())
    rows = [json.loads(line) for part in job.parts() for line in pa.input_stream(part).read().splitlines()]
    assert [row["y"] for row in rows] == VALUES
    assert rows[1] == {"id": 1, "y": None, "_error": "the column 'x' is null"}


def test_json_lines_of_types_that_json_lacks(job):
    kept = {
        "text": ['007 "é"\n'],
        "bytes": [b"\x00\x01"],
        "day": [datetime.date(2027, 1, 2)],
        "time": pa.array([1], pa.timestamp("ns")),
    }
    data.write(job.input, {"x": [[float("nan"), 1.0]], **kept})
    job.submit("output.format=jsonl", "keep=[text, bytes, day, time]")
    expected = {"text": '007 "é"\n', "bytes": "AAE=", "day": "2027-01-02", "time": "1970-01-01 00:00:00.000000001"}
    assert json.loads(job.parts()[0].read_bytes()) == {**expected, "y": [None, 2.0], "_error": None}


def test_too_many_failed_rows_stop_the_job_early_and_keep_it_stopped(job):
    for _ in range(2):
        with pytest.raises(distinfer.JobFailed, match="2 of 5 rows failed, and max_failed allows 1"):
            job.submit("max_failed={rows: 1}")
        assert (len(job.parts()), (job.output / "_SUCCESS").exists()) == (2, False)
    summary = job.submit("max_failed=0.6")
    assert (summary.rows, summary.scored_rows, summary.failed_rows) == (5, 1, 3)
    assert (job.output / "_SUCCESS").exists()


def test_limit_on_failures_is_for_the_new_rows_only(job):
    job.submit()
    data.write(job.input / "later", {"id": [5], "x": [[1.0, 1.0]]})
    assert job.submit("max_failed=0").failed_rows == 3


def test_folder_of_others_is_left_alone(job):
    job.output.mkdir()
    (job.output / "part-0.parquet").write_text("mine")
    with pytest.raises(distinfer.Refused, match="holds files of others"):
        job.submit(overwrite=True)
    assert [path.name for path in job.output.iterdir()] == ["part-0.parquet"]


def test_overwrite_deletes_only_its_own_parts_and_only_once_the_job_is_sound(job):
    job.submit()
    (job.output / "notes.txt").write_text("mine")
    with pytest.raises(distinfer.Refused):
        job.submit("keep=[missing]", overwrite=True)
    assert (job.read()["y"].to_pylist(), (job.output / "_SUCCESS").exists()) == (VALUES, True)
    job.submit("output.format=jsonl", "shard.rows=5", overwrite=True)
    assert sorted(path.name for path in job.output.iterdir()) == [
        "_SUCCESS",
        "_distinfer",
        "notes.txt",
        "part-000000010000.jsonl",
    ]


def test_second_submit_is_told_to_try_later(job):
    with OutputFolder(str(job.output)).lease():
        result = job.run()
    assert (result.returncode, "another distinfer is writing" in result.stderr) == (75, True)


def test_late_twin_of_a_part_changes_nothing(job):
    job.submit()
    with (folder := OutputFolder(str(job.output))).lease():
        folder.store.put(f"{folder.staging}/late.tmp", b"other bytes")
        assert not folder.publish(StagedPart("000000010000", "late.tmp", 2, 0, 0, None))
    assert job.read()["y"].to_pylist() == VALUES


@pytest.mark.parametrize(
    ("content", "message"), [('{"format": 1, "fi', "is damaged"), ('{"format": 99}', "upgrade distinfer")]
)
def test_state_that_cannot_be_read(job, content, message):
    job.submit()
    (job.output / "_distinfer/job.json").write_text(content)
    with pytest.raises(distinfer.Refused, match=message):
        job.submit()
    assert len(job.parts()) == 3
