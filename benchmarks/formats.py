"""Times the reading of each input format beside a bare pyarrow read on one thread."""

import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import pyarrow as pa
import pyarrow.csv
import pyarrow.feather
import pyarrow.json
import pyarrow.parquet as pq

from tests.support import data, inputs

FORMATS: dict[str, tuple[Callable, Callable]] = {
    "parquet": (pq.write_table, lambda path: pq.ParquetFile(path).read(use_threads=False)),
    "arrow": (pa.feather.write_feather, lambda path: pa.feather.read_table(path, use_threads=False)),
    "csv": (pa.csv.write_csv, lambda path: pa.csv.read_csv(path, pa.csv.ReadOptions(use_threads=False))),
    "jsonl": (
        lambda table, path: table.to_pandas().to_json(path, orient="records", lines=True),
        lambda path: pa.json.read_json(path, pa.json.ReadOptions(use_threads=False)),
    ),
}


def least_seconds(work: Callable[[], object]) -> float:
    times = []
    for _ in range(3):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return min(times)


def measure(name: str, table: pa.Table, path: Path) -> None:
    write, read = FORMATS[path.suffix[1:]]
    write(table, path)
    listing = least_seconds(lambda: (os.utime(path), inputs.dataset(path)))  # so that no scan is remembered
    found = inputs.dataset(path)
    bare = least_seconds(lambda: read(path))
    reading = least_seconds(lambda: sum(window.count for window in inputs.windows(found)))
    times = f"pyarrow {bare * 1e3:7.1f} ms, listing {listing * 1e3:7.1f} ms, reading {reading * 1e3:7.1f} ms"
    print(f"{name:8} {path.suffix:9} {path.stat().st_size / 1e6:6.1f} MB: {times}")


def main() -> None:
    texts = pa.table({"id": range(600_000), "text": data.texts(20_000, mean_words=30) * 30})
    with tempfile.TemporaryDirectory() as folder:
        os.environ["DISTINFER_CACHE"] = f"{folder}/cache"
        for name, table in {"100 rows": data.features(100), "numbers": data.features(300_000), "texts": texts}.items():
            for suffix in FORMATS:
                measure(name, table, Path(folder, f"input.{suffix}"))


if __name__ == "__main__":
    main()
