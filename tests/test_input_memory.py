"""Reading holds a bounded part of the input. `benchmarks/memory.py` has the same cases at full size."""

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

import distinfer
from distinfer.data import reader
from distinfer.data.formats import parquet, text
from distinfer.fleet import examiner
from tests.support import data, inputs

MB = 1 << 20


@pytest.fixture(autouse=True)
def small_bounds(monkeypatch):
    for module, name in ((reader, "_MOST_WINDOW_BYTES"), (reader, "_AHEAD_BYTES"), (parquet, "_BATCH_BYTES")):
        monkeypatch.setattr(module, name, MB)
    monkeypatch.setattr(text, "BLOCK_BYTES", MB)


def most_held(path):
    before, found = pa.total_allocated_bytes(), inputs.dataset(path)
    counts, held = zip(*((w.count, pa.total_allocated_bytes() - before) for w in inputs.windows(found)), strict=True)
    assert sum(counts) == found.rows > 0
    return max(held)


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.parquet", lambda table, path: pq.write_table(table, path, len(table), compression="none")),
        ("a.arrow", lambda table, path: pa.feather.write_feather(table, path, chunksize=1000)),
        ("a.csv", pa.csv.write_csv),
    ],
)
def test_large_file(tmp_path, name, write):
    write(pa.table({"text": [f"{number:01000}" for number in range(48_000)]}), tmp_path / name)
    assert most_held(tmp_path / name) < 12 * MB


def test_small_file_that_unpacks_to_a_long_column(tmp_path):
    same = pa.DictionaryArray.from_arrays(np.zeros(20_000, np.int32), ["a" * 10_000])
    pq.write_table(pa.table({"text": same}), tmp_path / "a.parquet", store_schema=False)
    assert most_held(tmp_path) < 12 * MB


def test_windows_are_cut_by_the_rows_own_sizes(tmp_path):
    pa.feather.write_feather(pa.table({"text": ["a"] * 10_000 + ["a" * 300_000] * 20}), tmp_path / "a.arrow", "zstd")
    assert max(window.table.nbytes for window in inputs.windows(inputs.dataset(tmp_path))) < 1.5 * MB


def test_rows_beyond_the_limit(work, double):
    large = np.random.default_rng(0).bytes(200_000)
    work.define(double, {"x": [1], "blob": [large]}, input={"path": "in", "max_row_size": "100kB"})
    with pytest.raises(
        distinfer.Refused, match=r"'blob' in .*, is larger than 'input.max_row_size', which is 100.0 kB"
    ):
        work.submit()
    assert work.submit("keep=[x]").rows == 1
    data.write(work.input, {"x": range(100), "blob": [b""] * 50 + [large] + [b""] * 49})
    with pytest.raises(distinfer.JobFailed, match=r"a row of .* is larger than 'input.max_row_size'"):
        work.submit(overwrite=True)


def test_sample_keeps_one_window_of_huge_rows(work, double, monkeypatch):
    drawn, draw = [], examiner.draw_sample
    monkeypatch.setattr(examiner, "draw_sample", lambda *given: drawn.append(draw(*given)) or drawn[-1])
    assert len(work.score(double, {"x": range(200), "text": ["a" * 50_000] * 200})) == 200
    assert sum(window.table.nbytes for window, _ in drawn[0].windows) <= MB
