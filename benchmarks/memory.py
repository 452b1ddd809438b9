"""Measures the peak memory of whole `distinfer submit` processes on inputs that are large in different ways."""

import argparse
import json
import multiprocessing
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from tests.support import data, models
from tests.support.jobs import FEATURES, Workspace

STRINGS, MIB = 2200, 1 << 20


def parquet_files(count: int, folder: Path) -> None:
    data.write(folder, data.features(1_000_000))
    for number in range(1, count):
        os.link(folder / "00000.parquet", folder / f"{number:05}.parquet")


def csv_file(copies: int, folder: Path) -> None:
    table = data.features(500_000)
    pa.csv.write_csv(pa.concat_tables([table] * copies), folder / "a.csv")


def one_row_group(folder: Path) -> None:
    pq.write_table(data.features(8_000_000), folder / "a.parquet", 8_000_000, use_dictionary=False)


def long_strings(repeated: bool, folder: Path) -> None:
    codes = np.zeros(STRINGS, np.int32)
    texts = (
        pa.DictionaryArray.from_arrays(codes, ["a" * MIB])
        if repeated
        else pa.array((f"{number:08}" * (MIB // 8) for number in range(STRINGS)), pa.large_string())
    )
    table = data.features(STRINGS).append_column("text", texts)
    pq.write_table(table, folder / "a.parquet", store_schema=False, write_batch_size=8)


def small_files(folder: Path) -> None:
    data.write(folder, data.features(3))
    for number in range(1, 100_000):
        shutil.copyfile(folder / "00000.parquet", folder / f"{number:05}.parquet")


CASES: dict[str, Callable[[Path], None]] = {
    "parquet": partial(parquet_files, 2),
    "parquet-10x": partial(parquet_files, 20),
    "csv": partial(csv_file, 1),
    "csv-10x": partial(csv_file, 10),
    "1GB-row-group": one_row_group,
    "2200-strings": partial(long_strings, False),
    "2200-equal-strings": partial(long_strings, True),
    "100000-files": small_files,
}


def measure(name: str, work: Workspace) -> None:
    work.input.mkdir()
    # In a process of its own, since a child's peak starts from its parent's size.
    (maker := multiprocessing.get_context("spawn").Process(target=CASES[name], args=(work.input,))).start()
    maker.join()
    size = sum(file.stat().st_size for file in work.input.iterdir())
    work.define(models.mlp(work / "mlp.onnx"), feed=FEATURES, keep=["id", "text"] if "strings" in name else ["id"])
    started, process = time.perf_counter(), work.start("--json", stderr=None)
    summary, (_, status, usage) = process.stdout.read(), os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{name} failed")
    rows, seconds = json.loads(summary)["rows"], time.perf_counter() - started
    print(f"{name:19} {rows:>10,} rows, {size / 1e6:>5,.0f} MB: {usage.ru_maxrss * 1024 / 1e6:.0f} MB, {seconds:.1f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}; all by default")
    for name in parser.parse_args().cases or CASES:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["DISTINFER_CACHE"] = f"{folder}/cache"
            measure(name, Workspace(folder))


if __name__ == "__main__":
    main()
