"""A row that crashes or hangs its worker fails alone. Lost nodes, faulty workers and storage blame no row."""

import json
import threading

import pytest

import distinfer
from distinfer.data.reader import Reader
from distinfer.data.shards import Segment, Shard
from distinfer.errors import Lost
from distinfer.fleet import driver, inquest, watch
from distinfer.fleet.futures import in_thread
from distinfer.fleet.launcher import NodeLost
from distinfer.runtime.predictor import Predictor
from tests.support import data, inputs, thread_ranks

# The sample takes the first 128 rows, so it misses row 140.
STEPS = """
import ctypes, os, threading

def harm(batch, how, row):
    if row in batch["x"].to_pylist():
        eval(how)
    return {"x": batch["x"].to_numpy()}
"""
SEGFAULT, HANG, HANG_WITH_THE_GIL = "ctypes.string_at(0)", "threading.Event().wait()", "ctypes.PyDLL(None).pause()"


def harmful_job(work, model, how, row=140, **keys):
    (work / "steps.py").write_text(STEPS)
    feed = [{"python": "steps:harm", "args": {"how": how, "row": row}}]
    return work.define(model, {"x": range(150)}, feed=feed, shard={"rows": 50}, max_failed={"rows": 1}, **keys)


def assert_only_these_failed(work, rows, reason, count=150):
    result = work.read().to_pydict()
    assert result["x"] == list(range(count))
    assert result["y"] == [None if row in rows else 2 * row for row in range(count)]
    assert [row for row, error in enumerate(result["_error"]) if error] == rows
    assert all(reason in result["_error"][row] for row in rows)


def test_segfault_in_the_commands_own_process(work, double):
    result = harmful_job(work, double, SEGFAULT).run("--json", "--overwrite")
    assert "the job is taken up again" in result.stderr
    assert (result.returncode, json.loads(result.stdout)["failed_rows"]) == (0, 1)
    assert json.loads(result.stdout)["scored_rows"] < 150  # what the first process committed is not overwritten
    assert_only_these_failed(work, [140], "this row takes down its worker: its process died of signal 11")


def test_step_that_holds_the_interpreter_moves_to_a_process_of_its_own(work, double):
    once = f"os.path.exists('{work / 'hung'}') or (open('{work / 'hung'}', 'w'), {HANG_WITH_THE_GIL})"
    result = harmful_job(work, double, once, parallel={"deadline": 1}).run()
    assert (result.returncode, "the job is taken up again" in result.stderr) == (0, True)
    assert_only_these_failed(work, [], "")


def test_worker_that_hangs_in_this_process_is_left_behind(work, double):
    once = f"os.path.exists('{work / 'hung'}') or (open('{work / 'hung'}', 'w'), {HANG})"
    result = harmful_job(work, double, once, row=3, parallel={"deadline": 0.5}).run()
    assert (result.returncode, "did not get through the sample" in result.stderr) == (0, True)
    assert_only_these_failed(work, [], "")


@pytest.fixture
def deadly(threads, monkeypatch):
    """The model takes its worker down, by raising `loss`, on any batch that `is_deadly` picks."""

    def arm(is_deadly, loss=Lost):
        run = Predictor.run

        def run_or_die(self, given, *arguments, **options):
            if is_deadly(given["x"].tolist(), self):
                raise loss("it died")
            return run(self, given, *arguments, **options)

        monkeypatch.setattr(Predictor, "run", run_or_die)

    return arm


@pytest.mark.parametrize("rows", [[0], [57, 58, 59, 149]])
def test_rows_that_crash_the_model_fail_alone_until_they_are_retried(work, double, deadly, monkeypatch, rows):
    monkeypatch.setattr(inquest, "_PIECES", 8)  # so that the search has two levels
    guilty = set(rows)
    deadly(lambda batch, _: guilty.intersection(batch))
    work.score(double, {"x": range(150)}, files=5, shard={"rows": 60}, max_failed=0.1)
    assert_only_these_failed(work, rows, "this row takes down its worker: it died")
    guilty.clear()
    assert work.submit(retry_failed=True).scored_rows == len(rows)
    assert_only_these_failed(work, [], "")


def test_row_that_hangs_the_model_fails_alone(work, double, deadly, monkeypatch):
    released = threading.Event()
    deadly(lambda batch, _: 1505 in batch and released.wait())
    monkeypatch.setattr(thread_ranks.Replica, "kill", lambda self: in_thread(self.workers[0].close))
    monkeypatch.setattr(driver, "_TICK_SECONDS", 0.02)
    monkeypatch.setattr(watch, "_PAUSE_MARGIN", 1)
    try:
        work.score(double, {"x": range(1510)}, shard={"rows": 100}, max_failed=0.1, parallel={"deadline": 0.3})
    finally:
        released.set()
    assert_only_these_failed(work, [1505], "this row takes down its worker: it scored no row for", 1510)


def test_step_that_is_slow_on_the_sample_is_given_time(work, double, monkeypatch):
    pauses = []
    monkeypatch.setattr(watch.Deadlines, "allow_for", lambda _, pause: pauses.append(pause))
    monkeypatch.setattr(driver, "_TICK_SECONDS", 60)
    harmful_job(work, double, "threading.Event().wait(0.05)", row=3).submit()
    assert pauses[0] >= 0.05


def test_too_many_deadly_rows_stop_the_job_at_once(work, double, deadly):
    deadly(lambda batch, _: max(batch) >= 2000)
    with pytest.raises(distinfer.JobFailed, match=r"row 2,002 of .*00000\.parquet failed, and max_failed allows 2"):
        work.score(double, {"x": range(3000)}, shard={"rows": 1000}, max_failed={"rows": 2})


def test_worker_that_dies_on_its_second_batch_blames_no_row(work, double, deadly):
    batches = {}

    def is_second(batch, predictor):
        batches[predictor] = batches.get(predictor, 0) + (min(batch) >= 2000)
        return batches[predictor] == 2

    deadly(is_second)
    with pytest.raises(
        distinfer.JobFailed, match=r"lost 4 times on the 1,000 rows from row 2,000 of .*no row is to blame"
    ):
        work.score(double, {"x": range(3000)}, shard={"rows": 1000}, batch={"rows": 100}, max_failed=1)


def test_lost_nodes_blame_no_row(work, double, deadly):
    deadly(lambda batch, _: 2500 in batch, NodeLost)
    with pytest.raises(distinfer.JobFailed, match="no row is to blame"):
        work.score(double, {"x": range(3000)}, shard={"rows": 1000}, max_failed=1)
    assert work.read()["_error"].null_count == 2000


def test_storage_that_takes_the_worker_down_blames_no_row(work, double, threads, monkeypatch):
    read = Reader._read

    def read_or_die(self, segment, **options):
        if segment.start <= 2500 < segment.stop:
            raise Lost("it died")
        return read(self, segment, **options)

    monkeypatch.setattr(Reader, "_read", read_or_die)
    with pytest.raises(distinfer.JobFailed, match="no row is to blame"):
        work.score(double, {"x": range(3000)}, shard={"rows": 100}, max_failed=1)


def test_row_is_not_blamed_where_a_good_one_dies_too(tmp_path):
    (file,) = inputs.dataset(data.write(tmp_path / "in", {"x": range(9)})).files
    search = inquest.Inquest(Shard("1", (Segment(file, 0, 9),)), None)
    for loss in (None, "it died", "it died", "it died"):
        search.record(loss)
    assert (search.trial, search.shard.condemned) == (None, ())
