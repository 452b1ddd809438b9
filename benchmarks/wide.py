"""Times each kind of job through the command line and through Python, beside a bare read, model and write."""

import argparse
import functools
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import distinfer  # first, since it switches telemetry off

# isort: split
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.dataset
import pyarrow.feather
import pyarrow.parquet as pq

from benchmarks import materials, processes
from benchmarks.peers import functions
from benchmarks.submitting import read_through, timed
from distinfer.backends.devices import count_cores
from tests.support import data, models, object_store
from tests.support.jobs import FEATURES, Workspace

SMALL_ROWS = 100
PADDLE = processes.ROOT / "tests/paddle/models/tiny_cnn_perfile"


@dataclass(frozen=True)
class Job:
    """`ready` does all that comes before the bare model, and gives a function for each batch."""

    model: object
    table: pa.Table
    keys: dict
    ready: Callable[[pa.Table], list[Callable[[], object]]]


def _on_onnx_runtime(kind: str, model: Path, columns: list[str], batch: int, table: pa.Table) -> list:
    task = functions.Task(kind, str(model), "", "", tuple(columns), 0, batch, 0)
    batches = functions.batches(task, table.select(columns).combine_chunks().columns)
    return [functools.partial(functions.engine(task), *inputs) for _, inputs in batches]


def numbers(folder: Path, rows: int) -> Job:
    model = Path(models.mlp(folder / "mlp/model.onnx", (32, 48, 48, 1), seed=1)).parent
    ready = functools.partial(_on_onnx_runtime, "tabular", model, FEATURES[0]["columns"], 4096)
    return Job(model, data.features(rows, seed=1), {"feed": FEATURES, "keep": ["id"]}, ready)


def wide_table(folder: Path, rows: int) -> Job:
    job, random = numbers(folder, rows), np.random.default_rng(2)
    kinds = [
        lambda: random.standard_normal(rows),
        lambda: random.integers(0, 100, rows),
        lambda: pa.array(data.WORDS).take(random.integers(0, len(data.WORDS), rows)),
        lambda: random.integers(0, 1 << 50, rows).astype("datetime64[us]"),
    ]
    others = {f"c{number}": kinds[number % len(kinds)]() for number in range(467)}
    table = pa.table(dict(zip(job.table.column_names, job.table.columns, strict=True)) | others)
    return replace(job, table=table, keys={"feed": FEATURES})


def texts(mean_tokens: int, folder: Path, rows: int) -> Job:
    ready = functools.partial(_on_onnx_runtime, "text", materials.minilm(), ["text"], 512)
    return Job(materials.minilm(), materials.texts(rows, mean_tokens, seed=1), materials.EMBED, ready)


def images(folder: Path, rows: int) -> Job:
    """A small network, so that the time is the decoder's, which counts as the model's."""
    model = Path(models.resnet(folder / "resnet", 224, widths=(4,)))
    task = functions.Task("images", str(model), "", "", ("image",), 0, 4, 0)

    def ready(table: pa.Table) -> list:
        return [functools.partial(functions.score, task, [batch["image"]]) for batch in table.to_batches(16)]

    return Job(model, materials.photos(rows), materials.CLASSIFY | {"keep": []}, ready)


def paddle(folder: Path, rows: int) -> Job:
    ((name, example),) = np.load(PADDLE / "input.npz").items()
    values = np.random.default_rng(1).standard_normal((rows, *example.shape[1:]), np.float32)

    def ready(table: pa.Table) -> list:
        run = distinfer.Predictor(PADDLE).run
        return [lambda: [run({name: values[start : start + 256]}) for start in range(0, rows, 256)]]

    column = pa.FixedSizeListArray.from_arrays(values.ravel(), values[0].size)
    return Job(PADDLE, pa.table({name: column}), {"keep": []}, ready)


def _json_lines(table: pa.Table, path: Path) -> None:
    table.to_pandas().to_json(path, orient="records", lines=True)


def _packed_csv(table: pa.Table, path: Path) -> None:
    with pa.output_stream(path) as file:
        pa.csv.write_csv(table, file)


def _scan(kind: str, folder: Path, **store) -> None:
    for _ in pa.dataset.dataset(folder, format=kind, **store).to_batches():
        pass


def _each(read: Callable, folder: Path) -> None:
    with ThreadPoolExecutor(count_cores()) as pool:
        list(pool.map(lambda path: len(read(path)), folder.iterdir()))


def _read_parquet(folder: Path, **store) -> None:
    """A scan is slow to open many files."""
    if store or len(os.listdir(folder)) < 100:
        _scan("parquet", folder, **store)
    else:
        _each(lambda path: pq.ParquetFile(path).read(use_threads=False), folder)


def _image_file(table: pa.Table, path: Path) -> None:
    path.write_bytes(table["image"][0].as_py())


# By suffix: how a file is written, and how a folder of them is read.
FORMATS = {
    "parquet": (lambda table, path: pq.write_table(table, path, len(table)), _read_parquet),
    "arrow": (pa.feather.write_feather, functools.partial(_scan, "ipc")),
    "csv": (pa.csv.write_csv, functools.partial(_scan, "csv")),
    "csv.zst": (_packed_csv, functools.partial(_each, pa.csv.read_csv)),
    "jsonl": (_json_lines, functools.partial(_scan, "json")),
    "jpg": (_image_file, functools.partial(_each, Path.read_bytes)),
}


@dataclass(frozen=True)
class Case:
    job: Callable[[Path, int], Job]
    rows: int
    files: int = 4
    suffix: str = "parquet"
    overrides: tuple[str, ...] = ()
    on_s3: bool = False


_TEXTS = functools.partial(texts, 59)
CASES = {
    "parquet": Case(numbers, 3_000_000),
    "parquet-4x": Case(numbers, 12_000_000, 16),
    "arrow": Case(numbers, 3_000_000, suffix="arrow"),
    "csv": Case(numbers, 1_000_000, suffix="csv"),
    "csv-4x": Case(numbers, 4_000_000, 16, "csv"),
    "csv-zstd": Case(numbers, 1_000_000, 1, "csv.zst"),
    "jsonl": Case(numbers, 500_000, suffix="jsonl"),
    "jsonl-output": Case(numbers, 3_000_000, overrides=("output.format=jsonl",)),
    "image-files": Case(images, 3_000, 3_000, "jpg"),
    "small-files": Case(numbers, 500_000, 10_000),
    "small-files-4x": Case(numbers, 2_000_000, 40_000),
    "giant-file": Case(numbers, 12_000_000, 1),
    "wide-table": Case(wide_table, 200_000),
    "s3": Case(numbers, 3_000_000, on_s3=True),
    "short-texts": Case(functools.partial(texts, 8), 20_000),
    "long-texts": Case(functools.partial(texts, 600), 600),
    "paddle": Case(paddle, 50_000),
    "pipeline": Case(_TEXTS, 3_000, overrides=("parallel.pipeline=2",)),
    "tensor": Case(_TEXTS, 3_000, overrides=("parallel.tensor=2",)),
}


def prepare(case: Case, work: Workspace, rows: int, bucket: object_store.Bucket | None) -> Job:
    work.input.mkdir(parents=True)
    job, files = case.job(work.folder, rows), min(case.files, rows if case.suffix == "jpg" else -(-rows // 50))
    bounds = np.linspace(0, rows, files + 1).astype(int)
    for number in range(files):
        FORMATS[case.suffix][0](
            job.table[bounds[number] : bounds[number + 1]], work.input / f"{number:05}.{case.suffix}"
        )
    places = {"input": bucket.upload(work.input, f"in-{rows}"), "output": bucket / f"out-{rows}"} if bucket else {}
    work.define(str(job.model), **job.keys, **places)
    read_through(work)
    return job


def seconds_of(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def floor(case: Case, job: Job, work: Workspace, results: pa.Table, bucket: object_store.Bucket | None) -> list[float]:
    """Each step has all cores to itself. The best of two, since the first also pays for fresh memory."""
    store = {"filesystem": bucket.client} if bucket else {}
    source, target = (
        (f"{bucket.name}/{name}" for name in (f"in-{case.rows}", "bare")) if bucket else (work.input, work / "bare")
    )
    batches, read = job.ready(job.table), functools.partial(FORMATS[case.suffix][1], source, **store)

    def write() -> None:
        if "output.format=jsonl" in case.overrides:
            _json_lines(results, target)
        else:
            pq.write_table(results, target, use_dictionary=False, **store)
        os.sync()

    with ThreadPoolExecutor(count_cores()) as pool:
        steps = (read, lambda: list(pool.map(lambda batch: batch() is None, batches)), write)
        return [min(seconds_of(step) for _ in range(2)) for step in steps]


def measure(name: str, case: Case, folder: Path, rounds: int) -> None:
    with ExitStack() as stack:
        bucket = stack.enter_context(object_store.running(folder)).create() if case.on_s3 else None
        os.environ.update(bucket.environment if bucket else {})
        small, work, flags = Workspace(folder / "small"), Workspace(folder / "large"), ("--overwrite", *case.overrides)
        prepare(case, small, SMALL_ROWS, bucket)
        job = prepare(case, work, case.rows, bucket)
        ways = {
            "small, cold": lambda: timed(small, *flags, cold=True)[0].seconds,
            "small, warm": lambda: timed(small, *flags)[0].seconds,
            "cold": lambda: timed(work, *flags, cold=True)[0].seconds,
            "warm": lambda: timed(work, *flags)[0].seconds,
            "Python": lambda: seconds_of(lambda: work.submit(*case.overrides, overwrite=True)),
            "finished": lambda: timed(work, *case.overrides, resume=True)[0].seconds,
        }
        times = np.median([[way() for way in ways.values()] for _ in range(rounds)], axis=0)
        if len(results := work.summary.read()) != case.rows or work.summary.failed_rows:
            raise SystemExit(f"{name}: rows are missing or have failed")
        read, model, write = floor(case, job, work, results, bucket)
    shown = ", ".join(f"{way} {seconds:.2f}" for way, seconds in zip(ways, times, strict=True))
    ratio = times[list(ways).index("warm")] / (read + model + write)
    print(
        f"{name}, {case.rows:,} rows: {shown}; bare {read:.2f} + {model:.2f} + {write:.2f} s; {ratio:.2f}x", flush=True
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}; all by default")
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()
    materials.minilm()
    processes.go_offline("benchmarks.wide")
    processes.compile_sources()
    for name in options.cases or CASES:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["DISTINFER_CACHE"] = f"{folder}/cache"
            measure(name, CASES[name], Path(folder), options.rounds)


if __name__ == "__main__":
    main()
