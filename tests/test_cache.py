import os
import time
from contextlib import ExitStack

import pytest

from distinfer import cache as cache_module
from distinfer.cache import Cache, FileSet
from distinfer.errors import Lost
from distinfer.fleet import depot
from tests.support import data, reference
from tests.support.jobs import FEATURES, assert_close


def entry(cache, content):
    return cache.add(lambda folder: (folder / "file").write_bytes(content))


@pytest.mark.parametrize("name", ["weights", "model.onnx", "value.json", ".manifest.json"])
def test_damaged_entries_are_made_again(work, mlp, cache_folder, name):
    table = data.features(20)
    work.score(mlp, table, feed=FEATURES)
    damaged = list(cache_folder.glob(f"*/{name}"))
    for path in damaged:
        path.write_bytes(bytes(path.stat().st_size))
    assert damaged
    assert_close(work.score(mlp, feed=FEATURES)["score"], reference.tabular(mlp, table))


def test_only_idle_entries_are_evicted(monkeypatch):
    monkeypatch.setattr(cache_module, "_MOST_BYTES", 10)
    cache = Cache()
    idle, recent = entry(cache, b"a" * 8), entry(cache, b"b" * 8)
    (cache.root / "mine").mkdir()
    for name in (idle, "mine"):
        os.utime(cache.root / name, (0, time.time() - 30 * 24 * 3600))
    newest = entry(cache, b"c" * 8)
    assert {path.name for path in cache.root.iterdir()} == {recent, newest, "mine"}


def test_entries_and_files_are_carried_in_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr(depot, "_PIECE_BYTES", 7)
    here, there = Cache(tmp_path / "here"), Cache(tmp_path / "there")
    (tmp_path / "a").write_bytes(bytes(range(50)))
    (tmp_path / "empty").touch()
    files, key = FileSet.of({"package/a": tmp_path / "a", "empty": tmp_path / "empty"}), entry(here, b"14 bytes, even")
    with ExitStack() as resources:
        target = depot.Depot(there, resources)
        monkeypatch.setattr(target, "lacks", list)
        depot.carry([files, key], depot.Depot(here, resources), target)
    (tmp_path / "a").write_bytes(b"another file at the same path")
    assert {name: path.read_bytes() for name, path in files.require(there).items()} == {
        "package/a": bytes(range(50)),
        "empty": b"",
    }
    assert (there.require(key) / "file").read_bytes() == b"14 bytes, even"


def test_piece_that_comes_after_the_jobs_end_leaves_nothing(tmp_path):
    with ExitStack() as resources:
        target = depot.Depot(Cache(tmp_path / "there"), resources)
        target.write("key", "file", 0, b"in time")
    with pytest.raises(Lost):
        target.write("key", "other", 0, b"late")
    assert not list((tmp_path / "there").iterdir())
