"""Input in an object store, against a real S3 server."""

import gzip
import json
import pickle
import time

import psutil
import pyarrow as pa
import pyarrow.feather
import pytest

import distinfer
from distinfer.data.image_cells import image_bytes
from distinfer.data.storage import Stores, clients
from distinfer.errors import RowFault
from distinfer.fleet.reach import Storage
from tests.support import data, inputs
from tests.support.object_store import ACCESS_KEY, SECRET_KEY


@pytest.fixture
def job(work, double, s3):
    return work.define(double, input=s3.upload(data.write(work / "local", {"x": range(6)}, files=2), "in"))


def results(work):
    return [y / 2 for y in work.read()["y"].to_pylist()]


def test_server_listens_on_loopback_only(s3_server):
    sockets = psutil.Process(s3_server.process.pid).net_connections()
    assert {socket.laddr.ip for socket in sockets if socket.status == "LISTEN"} == {"127.0.0.1"}


def test_every_format_with_keys_and_globs(work, double, s3):
    s3.upload(data.write(work / "local", {"x": [0, 1]}), "in/day=1")
    s3.put("in/day=2/a b+é.csv", b"x\n2\n3\n")
    s3.put("in/day=3/a.jsonl.gz", gzip.compress(b'{"x": 4}\n'))
    pyarrow.feather.write_feather(pa.table({"x": [5]}), work / "a.arrow")
    s3.put("in/day=4/a.arrow", (work / "a.arrow").read_bytes())
    for other in ("in/_SUCCESS", "in/_temporary/a.csv", "in/README", "in2/a.csv"):
        s3.put(other, b"x\n9\n")
    assert work.score(double, input=s3 / "in/", shard={"rows": 1})["day"].to_pylist() == [1, 1, 2, 2, 3, 4]
    assert results(work) == [0, 1, 2, 3, 4, 5]
    for pattern, expected in {"in/**/*.csv": [2, 3], "in/day=[14]": [0, 1, 5], "in/day=?/a.arrow": [5]}.items():
        assert inputs.read(s3 / pattern)["x"].to_pylist() == expected
    assert inputs.read([s3 / "in/day=4/a.arrow", work / "local"])["x"].to_pylist() == [0, 1, 5]
    for location, message in {s3 / "i": "does not exist", s3 / "in/*.tsv": "matches no file"}.items():
        with pytest.raises(distinfer.Refused, match=message):
            inputs.dataset(location)


def test_resuming_tells_a_change_by_the_etag(work, double, s3):
    s3.put("in/a.csv", b"x\n1\n")
    s3.put("in/b.csv", b"x\n2\n")
    work.define(double, input=s3 / "in", shard={"rows": 1}).submit()
    assert work.submit().scored_rows == 0
    s3.put("in/b.csv", b"x\n3\n")
    state = json.loads((path := work.output / "_distinfer/job.json").read_text())
    state["files"][1][2] = inputs.dataset(s3 / "in").files[1].stamp.modified_ns  # as if within the same second
    path.write_text(json.dumps(state))
    assert (work.submit().scored_rows, results(work)) == (1, [1, 3])


def test_object_that_changes_after_it_was_listed(s3):
    s3.put("a.csv", b"x\n1\n")
    found = inputs.dataset(s3 / "a.csv")
    storage = pickle.loads(pickle.dumps(Storage([(file.store, file.stamp) for file in found.files], None)))
    assert storage.refusal() is None
    s3.put("a.csv", b"x\n2\n")
    assert "has another s3://" in str(storage.refusal())
    with pytest.raises(distinfer.JobFailed, match="changed while the job ran"):
        list(inputs.windows(found))


def test_passing_faults_are_retried(job, proxy):
    proxy.spoil(r"GET .*list-type", "busy", 2)
    proxy.spoil(r"HEAD .*1\.parquet", "busy", 2)
    proxy.spoil(r"GET .*0\.parquet", "stall")
    proxy.spoil(r"GET .*1\.parquet", "cut", 2)
    assert (job.submit("input.timeout=1").failed_rows, results(job), proxy.faults) == (0, list(range(6)), [])


def test_denial_stops_at_once(job, proxy):
    proxy.spoil("", "deny", 100)
    with pytest.raises(distinfer.Refused, match="access is denied; check AWS_ACCESS_KEY_ID"):
        job.submit()
    assert len(proxy.requests) == 1


def test_wrong_key_is_a_denial(job, s3, monkeypatch):
    if not s3.checks_credentials:
        pytest.skip("moto takes any key")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    started = time.monotonic()
    with pytest.raises(distinfer.Refused, match="access is denied"):
        job.submit()
    assert time.monotonic() - started < 5


@pytest.mark.parametrize("fault", ["deny", "busy"])
def test_lasting_fault_fails_the_job_and_no_row(job, proxy, s3, monkeypatch, fault):
    monkeypatch.setattr(clients, "_S3_RETRIES", 2)
    s3.put("in/1.jpg", b"bytes")
    found = inputs.dataset(s3 / "in")
    (window,) = inputs.windows(found)
    proxy.spoil("GET", fault, 100)
    with pytest.raises(distinfer.JobFailed, match="cannot read s3://"):
        list(inputs.windows(found))
    with pytest.raises(distinfer.JobFailed, match="cannot read the image s3://"):
        image_bytes("1.jpg", window.folders()[0], window.stores)


def test_credentials_in_the_address_are_used_and_never_shown(job, s3, monkeypatch):
    for name in s3.environment:
        monkeypatch.delenv(name)
    address = f"s3://{ACCESS_KEY}:{SECRET_KEY}@{s3.name}/%s?endpoint_override={s3.endpoint}"
    shown = [repr(job.submit(f"input={address % 'in'}")), repr(distinfer.plan(job.file, [f"input={address % 'in'}"]))]
    assert results(job) == list(range(6))
    for override in ("input=" + address % "none", "output=" + address % "out", address, "input=[" + address):
        with pytest.raises(distinfer.Refused) as refusal:
            job.submit(override)
        shown.append(str(refusal.value))
    shown += [path.read_text("latin-1") for path in job.folder.parent.rglob("*") if path.is_file()]
    shown.append(repr(inputs.dataset(address % "in").files))
    assert not [text for text in shown if ACCESS_KEY in text or "key0123456789" in text]


def test_endpoint_in_the_job_comes_before_the_variable(job, s3, proxy):
    assert (job.submit(f"input.endpoint={s3.endpoint}").rows, proxy.requests) == (6, [])


def test_rows_point_only_into_buckets_that_the_job_names(s3, proxy, tmp_path):
    s3.put("in/rows.csv", b"x\n1\n")
    s3.put("pictures/1.jpg", b"near")

    def fetch(cell):
        (window,) = inputs.windows(inputs.dataset(s3 / "in"))
        return image_bytes(cell, window.folders()[0], window.stores)

    assert fetch("../pictures/1.jpg") == fetch({"bytes": None, "path": s3 / "pictures/1.jpg"}) == b"near"
    for cell, reason in {
        "s3://other/2.jpg": "a bucket that 'input.buckets' does not list",
        "../../other/2.jpg": "names no object",
        f"{proxy.endpoint}/other/2.jpg": "'http://' address, which is not fetched",
        f"s3://me:hidden@{s3.name}/gone.jpg?endpoint_override={s3.endpoint}": f"no such object: {s3 / 'gone.jpg'}$",
    }.items():
        with pytest.raises(RowFault, match=reason):
            fetch(cell)
    assert not [request for request in proxy.requests if "other" in request]
    assert f"HEAD /{s3.name}/gone.jpg" in proxy.requests  # and not at the row's own endpoint
    (window,) = inputs.windows(inputs.dataset(data.write(tmp_path / "local", {"x": [1]}), buckets=s3 / ""))
    assert image_bytes(s3 / "pictures/1.jpg", window.folders()[0], window.stores) == b"near"


def test_folder_of_images_is_listed_without_opening_them(s3, proxy):
    for name in "ab":
        s3.put(f"in/{name}.png", name.encode())
    found = inputs.dataset(s3 / "in")
    assert not [request for request in proxy.requests if ".png" in request]
    (window,) = inputs.windows(found)
    assert window.table.to_pydict() == {"path": [s3 / "in/a.png", s3 / "in/b.png"], "image": [b"a", b"b"]}


@pytest.mark.parametrize(
    ("location", "kind", "inner"),
    [
        ("gs://bucket/a", "gcs", "bucket/a"),
        ("abfss://box@account.dfs.core.windows.net/a?sv=1&sig=hidden", "abfs", "box/a"),
    ],
)
def test_clients_of_other_stores_can_be_made(proxy, location, kind, inner):
    source = inputs.source(location, endpoint=proxy.endpoint, anonymous=True)
    store = Stores(source.path, source).holding(path := Stores.path_of(location))
    assert (store.client.type_name, store.inner(path), "hidden" in f"{path} {store!r}") == (kind, inner, False)


def test_workers_on_ray_read_the_store_with_the_jobs_credentials(job, s3, address):
    s3.put("in/later.csv.gz", gzip.compress(b"x\n6\n7\n"))
    job.submit(f"input=s3://{ACCESS_KEY}:{SECRET_KEY}@{s3.name}/in", f"cluster={address}", "shard.rows=2")
    assert results(job) == list(range(8))
