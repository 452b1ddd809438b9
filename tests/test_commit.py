"""A crash at any step of a commit, on a disk and in a store, and retrying failed rows."""

import json
import shutil
import subprocess
import sys
import tempfile
import time
from itertools import count

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import distinfer
from distinfer.api import submit
from distinfer.api.events import Observer
from distinfer.data import reader
from distinfer.data.output import lease
from distinfer.data.output.folder import OutputFolder
from distinfer.data.storage.bucket import Bucket
from distinfer.data.storage.disk import Disk
from distinfer.fleet.scorer import Scorer
from tests.support import data
from tests.support.chaos import Chaos

# A row fails while a file of its name exists.
STEPS = """
import pathlib

def picky(batch, folder):
    values = batch["x"].to_pylist()
    with open(pathlib.Path(folder, "seen"), "a") as seen:
        print(*values, file=seen)
    if any(pathlib.Path(folder, f"bad-{value}").exists() for value in values):
        raise ValueError("bad")
    return {"x": batch["x"].to_numpy()}
"""


class Crash(BaseException):
    pass


def picky_job(work, model, table, bad, **keys):
    (work / "steps.py").write_text(STEPS)
    make_bad(work, bad)
    feed = [{"python": "steps:picky", "columns": ["x"], "args": {"folder": str(work.folder)}}]
    return work.define(model, table, feed=feed, **{"max_failed": 1, **keys})


def make_bad(work, values):
    for path in work.folder.glob("bad-*"):
        path.unlink()
    for value in values:
        (work / f"bad-{value}").touch()


@pytest.fixture
def power(monkeypatch):
    """After `steps` more changes to the storage, none takes effect, as if all processes had been killed there."""

    class Power:
        steps = float("inf")

    def failing(method):
        def call(*arguments):
            Power.steps -= 1
            if Power.steps < 0:
                raise Crash
            return method(*arguments)

        return call

    for store in (Disk, Bucket):
        for name in ("create", "move", "remove", "remove_folder"):
            monkeypatch.setattr(store, name, failing(getattr(store, name)))
    for kind in (lease.FileLease, lease.StoreLease):
        monkeypatch.setattr(kind, "release", _releasing_locks(kind.release))
    monkeypatch.setattr(submit, "InProcess", type(None))  # a child process is slow to start
    return Power


def _releasing_locks(release):
    def call(self, **options):
        try:
            release(self, **options)
        finally:
            (vars(self).get("_lock") or self._witness).close()

    return call


@pytest.fixture(params=["disk", "s3"])
def crash_at_each_step(request, work, s3, power):
    """Gives what is found after each crash, and after resuming from it. S3 gets every step only with --full."""
    is_remote = request.param == "s3"
    stride = 6 if is_remote and not request.config.getoption("--full") else 1

    def run(**options):
        for steps in count(0, stride):
            name = f"out{steps}"
            address = s3.upload(work.output, name) if is_remote else str(shutil.copytree(work.output, work / name))
            power.steps = steps
            try:
                work.submit(f"output={address}", **options)
                assert steps > 5
                return
            except Crash:
                power.steps = float("inf")
            crashed = survey(address)
            work.submit(f"output={address}", **options)
            yield crashed, survey(address)

    return run


def survey(address):
    """What a reader finds: the rows, each with its result, the failures that the state tells, and `_SUCCESS`."""
    (folder := OutputFolder(address)).read()
    tables = [pq.read_table(folder.store.open(folder.part(key))).to_pydict() for key in sorted(folder.failed)]
    rows = [row for table in tables for row in zip(table["x"], table["y"], strict=True)]
    assert len([name for name in folder.store.names(address) if name.startswith("part-")]) == len(tables)
    assert sum(folder.failed.values()) == sum(y is None for _, y in rows)
    return rows, folder.succeeded


def scored(values, bad=()):
    return [(x, None if x in bad else 2 * x) for x in values]


def test_crash_at_each_step_of_replacing_parts(work, double, crash_at_each_step):
    picky_job(work, double, {"x": [1, 2]}, bad=[1, 4], shard={"rows": 2}).submit()
    data.write(work.input, {"x": [3, 4, 5]})
    old, new = scored([1, 2], [1]), scored([3, 4, 5], [4])
    for (rows, succeeded), resumed in crash_at_each_step():
        assert rows in ((old, new) if succeeded else (old, [], new[:2], new[2:], new))
        assert resumed == (new, True)


def test_crash_at_each_step_of_retrying_loses_nothing(work, double, crash_at_each_step):
    picky_job(work, double, {"x": range(4)}, bad=[0, 1, 3], shard={"rows": 4}).submit()
    make_bad(work, [1])
    before, after = scored(range(4), [0, 1, 3]), scored(range(4), [1])
    for crashed, resumed in crash_at_each_step(retry_failed=True):
        assert crashed in ((before, True), (after, True))
        assert resumed == (after, True)


@pytest.mark.parametrize(
    "output", [{"format": "parquet"}, {"format": "arrow"}, {"format": "jsonl", "compression": "gzip"}]
)
def test_retry_scores_only_the_failed_rows_and_gives_the_clean_output(work, double, output):
    def content():
        if output["format"] == "jsonl":
            return [pa.input_stream(part).read() for part in work.parts()]
        read = pq.read_table if output["format"] == "parquet" else lambda part: pa.ipc.open_file(part).read_all()
        return [(table.schema, table.to_pylist()) for table in map(read, work.parts())]

    table = {
        "x": range(600),
        "time": pa.array(range(600), pa.timestamp("s")),
        "kind": pa.array(["a", "b\n", "c"] * 200).dictionary_encode(),
        "nested": [{"numbers": [row, None], "bytes": b"\0"} if row % 2 else None for row in range(600)],
        "pair": pa.array([[1.5, 2]] * 600, pa.list_(pa.float32(), 2)),
        "code": pa.array([7, 8] * 300).dictionary_encode(),
    }
    bad = [0, 298, 299, 300, 450, 599]
    picky_job(work, double, table, bad, shard={"rows": 300}, output={"path": "out", **output}).submit()
    make_bad(work, [450])
    assert (work.submit().scored_rows, work.summary.failed_rows) == (0, 6)
    assert (work.submit(retry_failed=True).scored_rows, work.summary.failed_rows) == (6, 1)
    assert not {"200", "451"} & set((work / "seen").read_text().rpartition("0 298 299\n")[2].split())
    make_bad(work, [])
    assert (work.submit(retry_failed=True).scored_rows, work.summary.failed_rows) == (1, 0)
    assert work.submit(retry_failed=True).scored_rows == 0
    retried = content()
    work.submit(overwrite=True)
    assert retried == content()


def test_part_that_is_removed_while_the_job_runs_withholds_success(work, double):
    class Thief(Observer):
        def progress(self, done, total):
            if done == total:
                work.parts()[0].unlink()

    with pytest.raises(distinfer.JobFailed, match="was removed while the job ran"):
        work.define(double, {"x": range(4)}, shard={"rows": 2}).submit(observer=Thief())
    assert not (work.output / "_SUCCESS").exists()


FILLS_THE_DISK = """
import json, subprocess, sys, distinfer, pyarrow.parquet as pq
job, disk = sys.argv[1:]
subprocess.run(["mount", "-t", "tmpfs", "-o", "size=100k", "small", disk], check=True)
try:
    distinfer.submit(job)
except distinfer.JobFailed as error:
    first = [str(error), pq.read_table(disk)["x"].to_pylist()]
subprocess.run(["mount", "-o", "remount,size=10m", disk], check=True)
print(json.dumps([*first, distinfer.submit(job).scored_rows, pq.read_table(disk)["x"].to_pylist()]))
"""


def test_full_disk_stops_the_job_and_it_resumes_once_there_is_room(work, double):
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "true"]).returncode:
        pytest.skip("needs a mount namespace, for a small disk")
    work.define(double, {"x": range(20_000)}, shard={"rows": 2000}).output.mkdir()
    line = ["unshare", "-rm", sys.executable, "-c", FILLS_THE_DISK, work.file, work.output]
    message, before, rescored, after = json.loads(subprocess.run(line, stdout=subprocess.PIPE, check=True).stdout)
    assert "No space left on device; what is committed stays" in message
    assert 0 < len(before) == 20_000 - rescored
    assert (before, after) == (list(range(len(before))), list(range(20_000)))


def test_slow_writer_holds_the_reader_back(work, double, monkeypatch):
    windows, ahead, launch, decode = count(1), [], Scorer._launch, Scorer._decoded
    read = [0]

    def counted(*arguments):
        read[0] = next(windows)
        return launch(*arguments)

    def slow(*arguments):
        time.sleep(0.02)
        ahead.append(read[0] - len(ahead))
        return decode(*arguments)

    monkeypatch.setattr(Scorer, "_launch", counted)
    monkeypatch.setattr(Scorer, "_decoded", slow)
    monkeypatch.setattr(reader, "_MOST_WINDOW_BYTES", 800)
    work.score(double, {"x": range(2000)}, shard={"rows": 1000})
    assert (len(ahead) >= 20, max(ahead) <= 3) == (True, True)


def test_chaos(tmp_path, s3):
    """`scripts/chaos` makes 200 such runs, on a disk and on Ray too."""
    chaos = Chaos(tempfile.mkdtemp(dir=tmp_path))
    tally = chaos.run(5, s3 / "chaos")
    assert tally["drivers killed"] > 0
