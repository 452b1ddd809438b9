"""Output in an object store, against a real S3 server."""

import os
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pytest

import distinfer
from distinfer.data.output import lease, writers
from distinfer.data.output.folder import OutputFolder, StagedPart
from distinfer.data.storage import clients
from distinfer.data.storage.bucket import Bucket
from distinfer.fleet import ray_jobs
from distinfer.fleet.reach import Storage
from distinfer.job.source import JobSource
from distinfer.job.storage import Output
from tests.support import models
from tests.support.object_store import ACCESS_KEY, SECRET_KEY

PARTS = ["part-000000010000.parquet", "part-000000020000.parquet"]
FINISHED = ["_SUCCESS", "_distinfer/job.json", "_distinfer/report.html", *PARTS]


@pytest.fixture
def job(work, double, s3):
    return work.define(double, {"x": range(6)}, output=s3 / "out/", shard={"rows": 3})


def results(s3):
    return [y / 2 for y in s3.table("out")["y"].to_pylist()]


@pytest.fixture
def elsewhere(monkeypatch, tmp_path):
    """Call it, and the next run is as if on another machine. Leases last two seconds."""
    monkeypatch.setattr(lease, "LEASE_SECONDS", 2.0)
    return lambda: monkeypatch.setattr(tempfile, "tempdir", tempfile.mkdtemp(dir=tmp_path))


def test_output_opens_as_it_is_and_resumes(job, s3):
    assert (job.submit().output, s3.keys("out"), results(s3)) == (s3 / "out", FINISHED, list(range(6)))
    assert (job.submit().scored_rows, distinfer.plan(job.file).rows_to_score) == (0, 0)
    s3.client.delete_file(f"{s3.name}/out/{PARTS[0]}")
    assert (job.submit().scored_rows, s3.keys("out"), results(s3)) == (3, FINISHED, list(range(6)))


def test_passing_faults_are_retried(job, s3, proxy):
    proxy.spoil("GET .*list-type", "stall")
    proxy.spoil("PUT .*/claim", "stall")
    proxy.spoil(r"PUT .*staging/.*/0+10000-\w+.tmp", "busy", 2)
    proxy.spoil(r"PUT .*staging/.*/0+20000-\w+.tmp", "unanswered")
    proxy.spoil("PUT .*/part-", "unanswered", 2)
    proxy.spoil("DELETE", "unanswered")
    proxy.spoil("PUT .*/_SUCCESS$", "busy")
    assert (job.submit("output.timeout=1").restarts, proxy.faults) == (0, [])
    assert (s3.keys("out"), results(s3)) == (FINISHED, list(range(6)))


def test_denial_of_writes_is_refused_at_once(job, s3, proxy):
    proxy.spoil("PUT", "deny", 100)
    with pytest.raises(distinfer.Refused, match=r"output: cannot write in s3://bucket/out: access is denied"):
        job.submit()
    assert (len(proxy.faults), s3.keys("out")) == (99, [])


@pytest.mark.parametrize(("target", "fault"), [(r"20000-\w+.tmp", "deny"), ("part-0+20000", "busy")])
def test_lasting_fault_fails_the_job_and_no_row(job, s3, proxy, monkeypatch, target, fault):
    monkeypatch.setattr(clients, "_S3_RETRIES", 1)
    proxy.spoil(f"PUT .*{target}", fault, 100)
    with pytest.raises(distinfer.JobFailed, match=r"cannot write in s3://bucket/out.*what is committed stays"):
        job.submit("max_failed=1")
    proxy.faults.clear()
    assert (job.submit().failed_rows, s3.keys("out"), results(s3)) == (0, FINISHED, list(range(6)))


def test_places_that_are_refused(job, s3):
    s3.put("theirs/notes.txt", b"mine")
    s3.put("in/a.csv", b"x\n1\n")
    for overrides, message in {
        (f"output={s3 / 'theirs'}",): "holds files of others",
        (f"output={s3 / 'theirs/notes.txt'}",): "is a file",
        (f"input={s3 / 'in'}", f"output=s3a://{ACCESS_KEY}:{SECRET_KEY}@{s3.name}/in/out"): "one inside the other",
        (f"input={s3 / 'in/a.csv'}", f"output=s3://{s3.name}"): "one inside the other",
        ("keep=[missing]",): "no column 'missing'",
    }.items():
        with pytest.raises(distinfer.Refused, match=message):
            job.submit(*overrides, overwrite=True)
    assert (s3.keys("theirs"), s3.keys("in"), s3.keys("out")) == (["notes.txt"], ["a.csv"], [])


def test_second_submit_is_told_to_try_later_from_any_machine(job, s3, elsewhere):
    with (first := OutputFolder(s3 / "out")).lease():
        for _ in ("here", "elsewhere"):
            with pytest.raises(distinfer.TryLater, match="another distinfer is writing to s3://bucket/out"):
                job.submit()
            elsewhere()
        assert s3.keys("out") == [
            f"_distinfer/{path}"
            for path in (
                f"leases/{os.path.basename(first.staging)}",
                f"staging/{os.path.basename(first.staging)}/claim",
            )
        ]
    assert job.submit().scored_rows == 6


def test_of_runs_that_start_together_at_most_one_goes_on(s3):
    start, end, holders = threading.Barrier(4), threading.Barrier(4), []

    def contend():
        start.wait()
        try:
            with OutputFolder(s3 / "out").lease():
                holders.append(1)
                end.wait()
        except distinfer.TryLater:
            end.wait()

    with ThreadPoolExecutor(4) as pool:
        for contender in [pool.submit(contend) for _ in range(4)]:
            contender.result()
    assert len(holders) <= 1


def test_paused_driver_that_wakes_after_a_takeover_changes_nothing(job, s3, elsewhere, threads):
    job.submit()
    s3.client.delete_file(f"{s3.name}/out/{PARTS[1]}")
    with (old := OutputFolder(s3 / "out")).lease():
        old._lease._ended.set()  # it renews no more
        old.store.put(f"{old.staging}/early.tmp", b"torn")
        elsewhere()
        assert job.submit().scored_rows == 3
        old.store.put(f"{old.staging}/late.tmp", b"torn")
        with pytest.raises(distinfer.TryLater, match="has taken over"):
            old.publish(StagedPart("000000020000", "late.tmp", 3, 0, 0, None))
        with pytest.raises(distinfer.TryLater, match="has taken over"):
            old.begin(old.state, set())
        old._lease._trusted_until = time.time() + 60  # as if paused between its look at the lease and its request
        with pytest.raises(distinfer.JobFailed):
            old.publish(StagedPart("000000020000", "early.tmp", 3, 0, 0, None))
    assert (s3.keys("out"), results(s3)) == (FINISHED, list(range(6)))


def test_credentials_in_the_address_are_used_and_never_stored_or_sent(job, s3, monkeypatch, address):
    for name in s3.environment:
        monkeypatch.delenv(name)
    place = f"s3://{ACCESS_KEY}:{SECRET_KEY}@{s3.name}/out?endpoint_override={s3.endpoint}"
    shown = [repr(job.submit(f"output={place}", f"cluster={address}"))]
    assert results(s3) == list(range(6))
    shown += [s3.get(f"out/{key}").decode("latin-1") for key in s3.keys("out")]
    shown += [path.read_text("latin-1") for path in job.folder.parent.rglob("*") if path.is_file()]
    monkeypatch.setattr(ray_jobs, "start_job", lambda *_: pytest.fail("the job was sent"))
    for key in ("input", "output"):
        with pytest.raises(distinfer.Refused, match="--detach sends no credentials") as refusal:
            distinfer.detach(job.file, [f"{key}={place}", f"cluster={address}"])
        shown.append(str(refusal.value))
    assert not [text for text in shown if ACCESS_KEY in text or "key0123456789" in text]


def test_detach_passes_the_output_and_the_options_on(job, s3, monkeypatch):
    sent = []
    monkeypatch.setattr(
        ray_jobs, "start_job", lambda _, line, folder: sent.extend([line, JobSource(folder / "job.yaml").job])
    )
    distinfer.detach(job.file, ["cluster=127.0.0.1:1", f"output.endpoint={s3.endpoint}"], retry_failed=True)
    assert (sent[0].split()[-1], sent[1].output.path, sent[1].output.endpoint) == (
        "--retry-failed",
        s3 / "out/",
        s3.endpoint,
    )


def test_node_that_cannot_write_in_the_store_is_refused(s3, proxy):
    with (folder := OutputFolder(s3 / "out")).lease():
        assert Storage([], folder.staging, folder.store).refusal() is None
        assert "this run's files are not there" in str(Storage([], f"{folder.staging}0", folder.store).refusal())
        proxy.spoil(r"PUT .*\.tmp", "deny")
        assert "access is denied" in str(Storage([], folder.staging, folder.store).refusal())


def test_default_shards_fit_what_the_store_can_copy(work, s3, monkeypatch):
    monkeypatch.setattr(Bucket, "most_moved_bytes", 100_000)
    model = models.from_text(work / "m.onnx", "(float[N, 100] x) => (float[N, 100] y) { y = Neg(x) }")
    work.define(model, {"x": [[1.0] * 100] * 500}, output=s3 / "out")
    assert (distinfer.plan(work.file).shards, distinfer.plan(work.file, ["output=out"]).shards) == (5, 1)


def test_slow_store_holds_the_writer_back(s3, proxy, monkeypatch):
    monkeypatch.setattr(writers, "_MOST_UNSENT_BYTES", 8 << 20)
    table, store = pa.table({"x": [bytes(11 << 20)]}), OutputFolder(s3 / "out").store
    proxy.spoil("PUT .*partNumber=1&", "busy", 2)
    with writers.open_part(s3 / "big", Output(path="out", format="arrow"), table.schema, store) as write:
        write(table)
        assert len([request for request in proxy.requests if "partNumber=1&" in request]) == 3
        monkeypatch.setattr(Bucket, "most_moved_bytes", 1 << 20)
        with pytest.raises(distinfer.JobFailed, match=r"set a smaller 'shard\.rows'"):
            write(table[:0])
