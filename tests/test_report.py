"""What a run tells of itself: the summary's times, the report, trials on a few rows, and estimates."""

import json
import pickle
import re
from collections import Counter
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
import pytest
from PIL import Image

import distinfer
from distinfer.api.given_table import opened_job
from distinfer.api.usage import advice, shares
from distinfer.job.source import JobSource
from tests.support import data, reference, task_models
from tests.support.command import command
from tests.support.jobs import FEATURES, assert_close
from tests.support.object_store import ACCESS_KEY, SECRET_KEY

HOSTILE = '</td><script>alert("é")</script>'
STEP = f"""
import time
def feed(batch):
    time.sleep(0.05)
    if 3 in batch["x"].to_pylist() or 40 in batch["x"].to_pylist():
        raise ValueError({HOSTILE!r} + str(batch["x"][0]))
    return {{"x": batch["x"].to_numpy()}}
"""


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.texts = Counter(), set(), []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags[tag] += 1
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, text):
        self.texts.append(text)


def test_report_of_a_split_job_with_failed_rows(work, mlp, threads):
    table = data.features(60).set_column(1, "f0", pa.array([None, None, *[0.5] * 58], pa.float32()))
    options = {"feed": FEATURES, "fetch": {HOSTILE: "score"}, "parallel": {"pipeline": 2}, "max_failed": 0.1}
    work.score(mlp, table, **options)
    page = Page(work.output / "_distinfer/report.html")
    assert (page.tags["script"], page.tags["svg"], page.attributes & {"src", "href"}) == (0, 1, set())
    assert {HOSTILE, "rank 0", "rank 1", "send", "receive", "Precision check"} <= set(page.texts)
    assert page.texts[page.texts.index("the column 'f0' is null") - 1] == "2"
    assert list(work.summary.busy) == ["read", "encode", "run", "decode", "write", "rank 0", "rank 1"]
    assert work.summary.report == str(work.output / "_distinfer/report.html")


def test_job_that_fails_leaves_a_report_with_its_reasons(work, double):
    (work / "steps.py").write_text(STEP)
    with pytest.raises(distinfer.JobFailed):
        work.score(double, {"x": np.arange(50, dtype=np.float32)}, feed=[{"python": "steps:feed"}], max_failed=0)
    page = Page(work.output / "_distinfer/report.html")
    assert any(text.startswith("Stopped early: 2 of 50 rows failed") for text in page.texts)
    assert page.texts[page.texts.index(f"steps:feed raised ValueError: {HOSTILE}3.0") - 1] == "2"
    assert page.tags["script"] == 0


def test_time_falls_on_the_step_that_takes_it(work, double):
    (work / "steps.py").write_text(STEP)
    work.score(double, {"x": np.arange(50, 60, dtype=np.float32)}, feed=[{"python": "steps:feed"}], shard={"rows": 2})
    assert max(work.summary.busy, key=work.summary.busy.get) == "encode"


@pytest.mark.parametrize(
    ("seconds", "expected"),
    [
        ({"encode": 9, "run": 4}, "the GPU waited 60% of the time, mostly for decoding images; more cores"),
        ({"encode": 2, "run": 4, "write": 9}, "the GPU waited 60% of the time, mostly for writing"),
        ({"encode": 2, "run": 9.5}, "the model was busy 95% of the time; 'precision: auto' may be faster"),
    ],
)
def test_advice(seconds, expected):
    job = JobSource({"model": "m", "input": "i", "output": "o", "feed": {"image": "c"}}).job
    busy = shares([Counter(seconds, elapsed=10)] * 2)
    assert advice(job, busy, True, 12, 10).startswith(expected)
    assert advice(job, busy, True, 50, 10).startswith("starting took 80% of the time")


def test_limit_shows_rows_and_leaves_the_output_alone(work, double):
    work.define(double, {"x": [1.0, None, 3.0, 4.0, 5.0], "note": ["a\x1b[2J\nb" * 40] * 5}, files=2)
    shown = work.run("--limit", "3")
    assert (shown.returncode, work.output.exists(), "\x1b" in shown.stdout) == (0, False, False)
    assert re.findall(r"^ +y +(.*)", shown.stdout, re.MULTILINE) == ["2", "null", "6"]
    assert "the column 'x' is null" in shown.stdout
    work.submit("max_failed=0.5")
    before = {path: path.stat().st_mtime_ns for path in work.output.rglob("*")}
    trial = work.submit("output.format=jsonl", limit=4, overwrite=True)
    assert (trial.read()["y"].to_pylist(), trial.rows) == ([2, None, 6, 8], 4)
    assert {path: path.stat().st_mtime_ns for path in work.output.rglob("*")} == before
    assert [row["y"] for row in json.loads(work.run("--limit", "1", "--json").stdout)["sample"]] == [2]


@pytest.mark.parametrize("kind", ["table", "dataset"])
def test_arrow_input_and_opening_the_result(work, mlp, kind, cache_folder):
    table = data.features(300)
    data.write(work.input, table, files=3)

    def job(rows):
        given = table[:rows] if kind == "table" else ds.dataset(work.input).filter(ds.field("id") < rows)
        return {"model": mlp, "input": given, "output": str(work.output), "feed": FEATURES, "keep": ["id"]}

    summary = distinfer.submit(job(250))
    assert summary.read(["id"])["id"].to_pylist() == list(range(250))
    assert_close(summary.read()["score"], reference.tabular(mlp, table[:250]))
    assert distinfer.submit(job(250)).scored_rows == 0
    for call in (distinfer.submit, distinfer.plan):
        with pytest.raises(distinfer.Refused, match="results of other rows"):
            call(job(20))
    assert len(summary.read()) == 250
    assert (len(distinfer.submit(job(20), overwrite=True).read()), distinfer.plan(job(20)).rows_to_score) == (20, 0)
    assert not list(cache_folder.rglob("*.arrows"))


def test_the_same_rows_resume_in_any_chunks_and_a_spent_stream_drops_nothing(work, double):
    table, overrides = pa.table({"x": [1.0, 2.0, 3.0], "s": ["a", None, "c"]}), [f"output={work.output}"]
    stream = table.to_reader(max_chunksize=1)
    assert distinfer.submit({"model": double, "input": stream}, overrides).scored_rows == 3
    job = {"model": double, "output": str(work.output)}
    with pytest.raises(distinfer.Refused, match="read only once"):
        distinfer.submit(job | {"input": stream})
    for given in (table, ds.dataset(table).scanner()):
        assert distinfer.submit(job | {"input": given}).scored_rows == 0


def test_views_are_stored_without_the_rest_of_their_column(work):
    table = pa.table({"s": pa.array([f"{number:040}" for number in range(50_000)], pa.string_view())})
    with opened_job({"model": "m", "input": table, "output": str(work.output)}, ()) as source:
        assert Path(source.job.input.path[0]).stat().st_size < 1.2 * table.nbytes


@pytest.mark.parametrize("kind", ["table", "dataset"])
def test_relative_image_paths_in_arrow_input(work, kind, monkeypatch):
    model, table = task_models.image_encoder(work / "model"), pa.table({"p": ["a.png"]})
    data.write(work.input, table)
    given = table if kind == "table" else ds.dataset(work.input).filter(ds.field("p") != "")
    Image.new("RGB", (20, 20)).save((work.folder if kind == "table" else work.input) / "a.png")
    monkeypatch.chdir(work.folder)
    assert distinfer.submit({"model": model, "input": given, "output": "out", "feed": {"image": "p"}}).failed_rows == 0


def test_trial_needs_no_ray_and_reads_only_its_rows(work, double, monkeypatch):
    def batches():
        yield pa.record_batch({"x": [1.0, 2.0, 3.0]})
        raise AssertionError("read too far")

    monkeypatch.setattr("distinfer.fleet.ray_session.local_ray", None)
    stream = pa.RecordBatchReader.from_batches(pa.schema([("x", pa.float64())]), batches())
    trial = distinfer.submit({"model": double, "input": stream, "output": str(work.output)}, limit=2)
    assert pickle.loads(pickle.dumps(trial)).read(["y"]).to_pydict() == {"y": [2, 4]}


def test_trial_shows_what_python_cannot_hold_beside_the_summarys_keys(work, double):
    text = pa.array([b"\xff"]).view(pa.string())
    work.define(double, {"x": [1.0], "day": pa.array([3_000_000], pa.date32()), "text": text})
    shown = json.loads(command("submit", work.file, "--limit", 5, "--json").stdout)
    assert (shown["rows"], shown["sample"][0]["day"], shown["sample"][0]["text"]) == (1, "10183-09-21", "<string>")


@pytest.mark.parametrize("name", ["parquet", "arrow", "jsonl"])
def test_reading_gives_the_jobs_own_parts_and_types(work, double, name):
    table = pa.table({"x": [1.0, 2.0], "id": pa.array([2**64 - 1, 1], pa.uint64()), "at": pa.array([1, 2], "date32")})
    summary = work.define(double, table, output={"path": "out", "format": name}).submit()
    (work.output / "notes.csv").write_text("x\n9\n")
    added = {"y": pa.array([2, 4], pa.float32()), "_error": pa.nulls(2, pa.string())}
    assert summary.read() == pa.table(dict(zip(table.column_names, table.columns, strict=True)) | added)


def test_status_reads_the_reasons_with_the_login_in_the_address(work, double, s3, monkeypatch):
    place = f"s3://{ACCESS_KEY}:{SECRET_KEY}@{s3.name}/out?endpoint_override={s3.endpoint}"
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "another")
    summary = work.define(double, {"x": [1.0, None]}, output=place, max_failed=1).submit()
    assert (distinfer.status(place).reasons, len(summary.read())) == ({"the column 'x' is null": 1}, 2)


def test_estimates_follow_the_job(work, mlp):
    work.score(mlp, data.features(20_000), feed=FEATURES, output={"path": "out", "compression": "none"})
    every, few = (distinfer.plan(work.file, keys, overwrite=True).estimate for keys in ([], ["keep=[id]"]))
    assert every.output_bytes == pytest.approx(sum(part.stat().st_size for part in work.parts()), rel=0.1)
    assert few.output_bytes == pytest.approx(20_000 * 12, rel=0.1)
    assert every.seconds > few.seconds > distinfer.plan(work.file).estimate.seconds
    assert every.memory_bytes > few.memory_bytes
