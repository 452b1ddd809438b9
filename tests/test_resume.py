"""Submitting again does only what is missing, whatever happened in between."""

import json
import os
import random
import shutil
import signal
import time
from itertools import pairwise

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import distinfer
from distinfer.data.shards import keys_between
from tests.support import data, models
from tests.support.jobs import Workspace, is_alive, wait_until

DOUBLE = "(float[N] x) => (float[N] y) { y = Mul(x, factor) }"
SLOW_STEP = "import time\ndef slow(batch):\n    time.sleep(0.02)\n    return {'x': batch['x'].to_numpy()}\n"


def double(work, factor=2.0):
    return models.from_text(work / "m.onnx", DOUBLE, factor=pa.array([factor], pa.float32()).to_numpy())


def put(work, name, *values):
    work.input.mkdir(exist_ok=True)
    pq.write_table(pa.table({"x": pa.array(values, pa.int64())}), work.input / f"{name}.parquet")


def results(work):
    return [round(y / 2) for y in work.read()["y"].to_pylist()]


@pytest.fixture
def done(work):
    """Parts of [1, 2], [3, 4] and [5, 6]; the last is a run of two files."""
    put(work, "b", 1, 2, 3, 4)
    put(work, "d", 5)
    put(work, "f", 6)
    work.define(double(work), shard={"rows": 2}).submit()
    return work


def slow_job(work, rows=3000):
    (work / "steps.py").write_text(SLOW_STEP)
    return work.define(double(work), {"x": range(rows)}, feed=[{"python": "steps:slow"}], keep=[], shard={"rows": 50})


def test_kill_9_again_and_again(work):
    slow_job(work)
    chance = random.Random(0)
    for _ in range(3):
        enough, process = len(work.parts()) + 3, work.start()
        wait_until(lambda: len(work.parts()) >= enough)  # noqa: B023
        time.sleep(chance.random() * 0.05)
        process.kill()
        process.communicate()
        assert results(work) == list(range(50 * len(work.parts())))
        assert not (work.output / "_SUCCESS").exists()
    committed = len(work.read())
    assert json.loads(work.run("--json").stdout)["scored_rows"] == 3000 - committed
    assert results(work) == list(range(3000))
    assert not list(work.output.rglob("*.tmp"))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_interrupt_stops_cleanly(work, number):
    process = slow_job(work).start(start_new_session=True)
    wait_until(work.parts)
    family = psutil.Process(process.pid).children(recursive=True)
    (os.killpg if number == signal.SIGINT else os.kill)(process.pid, number)  # a terminal tells the whole group
    assert (process.communicate()[1], process.returncode) == ("distinfer: interrupted; submit again to resume\n", 130)
    assert (len(family), any(map(is_alive, family)), list(work.output.glob("_distinfer/staging/*"))) == (1, False, [])
    assert 0 < work.submit().scored_rows < 3000
    assert results(work) == list(range(3000))


def test_finished_job_scores_nothing(done):
    before = {part: part.stat().st_mtime_ns for part in done.parts()}
    summary = done.submit("batch.rows=1", "shard.rows=1", "cluster=local", "tolerance=0.5", "max_failed=0")
    assert (summary.rows, summary.scored_rows, summary.ranks) == (6, 0, 0)
    assert {part: part.stat().st_mtime_ns for part in done.parts()} == before


def test_lost_part_is_scored_again(done):
    done.parts()[1].unlink()
    assert (done.submit().scored_rows, results(done)) == (2, [1, 2, 3, 4, 5, 6])


def test_new_files_take_their_place_in_the_order(done):
    for name, value in (("a", 10), ("c", 11), ("g", 12)):
        put(done, name, value)
    assert (done.submit().scored_rows, results(done)) == (3, [10, 1, 2, 3, 4, 11, 5, 6, 12])
    put(done, "e", 13)
    assert (done.submit().scored_rows, results(done)) == (3, [10, 1, 2, 3, 4, 11, 5, 13, 6, 12])


def test_file_that_is_gone(done):
    (done.input / "b.parquet").unlink()
    with pytest.raises(distinfer.Refused, match=r"b\.parquet was scored and is no longer in the input"):
        done.submit()
    assert (done.submit("input.missing=keep").rows, results(done)) == (6, [1, 2, 3, 4, 5, 6])
    (done.input / "d.parquet").unlink()
    put(done, "f", 7)
    with pytest.raises(distinfer.Refused, match="share a part with files that must be scored again"):
        done.submit("input.missing=keep")
    assert (done.submit("input.missing=prune").rows, results(done)) == (1, [7])


def test_half_scored_file_that_leaves_and_comes_back(done):
    done.parts()[1].unlink()
    (done.input / "b.parquet").rename(done / "away")
    done.submit("input.missing=keep")
    (done / "away").rename(done.input / "b.parquet")
    done.submit()
    assert results(done) == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("seed", range(5))
def test_any_history_of_the_input_gives_the_clean_result(work, seed):
    chance, files = random.Random(seed), {"m": [0]}
    put(work, "m", 0)
    work.define(double(work), input={"path": "in", "missing": "prune"})
    for step in range(1, 12):
        for _ in range(chance.randint(1, 3)):
            name = chance.choice("abcdefghijkl")
            if name in files and chance.random() < 0.4:
                del files[name]
                (work.input / f"{name}.parquet").unlink()
            else:
                files[name] = [100 * step + row for row in range(chance.choice([0, 1, 1, 2, 7]))]
                put(work, name, *files[name])
        work.submit(f"shard.rows={chance.randint(1, 5)}")
        assert results(work) == [value for name in sorted(files) for value in files[name]]


def test_there_is_always_room_between_keys():
    chance, keys = random.Random(0), []
    for _ in range(300):
        place = chance.choice([0, min(1, len(keys)), len(keys), chance.randint(0, len(keys))])
        neighbours = [None, *keys, None][place : place + 2]
        keys[place:place] = keys_between(*neighbours, chance.choice([1, 1, 30]))
    assert all(f"part-{first}.parquet" < f"part-{second}.parquet" for first, second in pairwise(keys))


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("keep=[]", "'keep'"),
        ("precision=fp16", "'precision'"),
        ("fetch.z=y", "'fetch'"),
        ("output.format=arrow", "'output.format'"),
    ],
)
def test_another_job_is_refused_with_the_cause(done, override, cause):
    with pytest.raises(distinfer.Refused, match=f"{cause} changed"):
        done.submit(override)
    assert (done.output / "_SUCCESS").exists()


def test_changed_weight_at_the_same_path(done):
    double(done, 4.0)
    with pytest.raises(distinfer.Refused, match="the model's graph or weights changed"):
        done.submit()
    done.submit(overwrite=True)
    assert results(done) == [2, 4, 6, 8, 10, 12]


def test_changed_tokenizer(work):
    work.score(models.encoder(work / "model"), {"text": ["river"]}, feed=[{"text": "text"}])
    models.write_tokenizer(work / "model", 32)
    with pytest.raises(distinfer.Refused, match=r"the model's tokenizer_config\.json changed"):
        work.submit()


def test_new_file_with_another_column_is_refused(done):
    data.write(done.input / "later", {"x": [1], "extra": ["text"]})
    with pytest.raises(distinfer.Refused, match="the column 'extra' is string now, but absent in the parts"):
        done.submit()
    assert (done.output / "_SUCCESS").exists()


def test_job_resumes_after_its_folder_or_its_output_has_moved(done, tmp_path):
    moved = Workspace(shutil.move(done.folder, tmp_path / "moved"))
    assert moved.submit("model=m.onnx").scored_rows == 0
    shutil.move(moved.output, tmp_path / "results")
    assert moved.submit("model=m.onnx", f"output={tmp_path / 'results'}").scored_rows == 0


def test_file_that_changes_while_the_job_runs(work):
    process = slow_job(work).start()
    wait_until(work.parts)
    os.utime(work.input / "00000.parquet")
    assert "changed while the job ran" in process.communicate()[1]
    assert (process.returncode, work.submit().scored_rows) == (1, 3000)


def test_changed_settings_of_a_tokenizer_from_elsewhere(work, encoder):
    shutil.copytree(encoder, work / "tokenizer")
    work.score(encoder, {"text": ["river"]}, feed=[{"text": "text", "tokenizer": "tokenizer"}])
    models.write_tokenizer(work / "tokenizer", 32)
    with pytest.raises(distinfer.Refused, match=r"tokenizer_config\.json for feed 0 changed"):
        work.submit()
