"""Runs the same jobs, from files to files, on distinfer, Ray Data and Daft: whole processes, in turns."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from statistics import median

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import materials, processes, workloads
from benchmarks.processes import Run
from benchmarks.submitting import read_through, timed
from benchmarks.workloads import Workload
from distinfer.backends import devices
from distinfer.job.settings import LOW_PRECISION_TOLERANCE
from tests.support.jobs import Workspace

FEW_ROWS, FEW_FILES = 16, 8  # such a job is all start-up, that of its workers included


@dataclass
class Entrant:
    title: str
    start: Callable[[Workspace], Run]
    tolerance: float
    is_ours: bool = False
    few: list[Run] = field(default_factory=list)
    full: list[Run] = field(default_factory=list)
    worst_error: float = 0.0

    @property
    def seconds(self) -> float:
        return median(run.seconds for run in self.full)

    @property
    def start_seconds(self) -> float:
        return median(run.seconds for run in self.few)

    @property
    def peak_bytes(self) -> int:
        return max(run.peak_bytes for run in self.full)


def run_peer(module: str, task: dict, timeout: float, work: Workspace) -> Run:
    shutil.rmtree(work.output, ignore_errors=True)
    task = task | {"input": str(work.input), "output": str(work.output)}
    return processes.run(sys.executable, "-m", module, json.dumps(task), timeout=timeout)


def run_ours(overrides: tuple[str, ...], cold: bool, work: Workspace) -> Run:
    os.environ["DISTINFER_CACHE"] = str(work / "cache")
    return timed(work, *overrides, cold=cold)[0]


def results_in(work: Workspace, rows: int, in_order: bool) -> np.ndarray:
    """By id. Each row must be there once."""
    table = pa.concat_tables(map(pq.read_table, sorted(work.output.glob("*.parquet"))))
    table = table if in_order else table.sort_by("id")
    if not np.array_equal(table["id"], np.arange(rows)):
        raise SystemExit("rows are lost, repeated or out of order")
    (column,) = table.select([name for name in table.column_names if name not in ("id", "_error")]).columns
    return (pa.compute.list_flatten(column) if pa.types.is_nested(column.type) else column).to_numpy().reshape(rows, -1)


def error_of(found: np.ndarray, expected: np.ndarray) -> float:
    """The share of classes that differ, or the worst row's error against the typical row's size."""
    if expected.dtype.kind == "i":
        return float((found != expected).mean())
    return float(np.linalg.norm(found - expected, axis=1).max() / np.linalg.norm(expected, axis=1).mean())


def entrants_for(workload: Workload, task: dict, options: argparse.Namespace) -> list[Entrant]:
    entrants = [
        Entrant(title, partial(run_peer, workloads.MODULES[title], task | own, options.timeout), workload.tolerance)
        for title, own in workload.peers.items()
        if title not in options.without
    ]
    if "torch" not in task:
        entrants.append(
            Entrant("no runner", partial(run_peer, workloads.BARE, task, options.timeout), workload.tolerance)
        )
    for title, overrides in workload.ours.items():
        tolerance = LOW_PRECISION_TOLERANCE if "precision=auto" in overrides else workload.tolerance
        for cache in ("cold", "warm"):
            entrants.append(
                Entrant(f"{title}, {cache}", partial(run_ours, overrides, cache == "cold"), tolerance, True)
            )
    return entrants


def race(name: str, workload: Workload, folder: Path, options: argparse.Namespace) -> None:
    model, table = str(workload.model(folder / "model")), workload.table(workload.rows)
    few = Workspace(folder / "few").define(model, table[:FEW_ROWS], FEW_FILES, keep=["id"], **workload.keys)
    full = Workspace(folder / "full").define(model, table, workload.files, keep=["id"], **workload.keys)
    del table
    task = workload.task | {"kind": workload.kind, "model": model}
    entrants, expected, engine_seconds = entrants_for(workload, task, options), None, []
    for _ in range(options.rounds):
        for entrant in list(entrants):
            try:
                entrant.few.append(entrant.start(few))
                read_through(full)
                entrant.full.append(entrant.start(full))
            except subprocess.SubprocessError as error:
                if entrant.is_ours:
                    raise
                print(f"{entrant.title} is left out of {name}: {error}")
                entrants.remove(entrant)
                continue
            print(f"{name}: {entrant.title}: {entrant.full[-1].seconds:.2f} s", file=sys.stderr, flush=True)
            found = results_in(full, workload.rows, entrant.is_ours)
            expected = found if expected is None else expected
            if entrant is entrants[0] and entrant.is_ours:
                raise SystemExit("no other runner is left to compare with")
            if error_of(np.roll(expected, 1, axis=0), expected) <= entrant.tolerance:
                raise SystemExit("the results are so alike that rows out of place would pass")
            entrant.worst_error = max(error := error_of(found, expected), entrant.worst_error)
            if not error <= entrant.tolerance:
                raise SystemExit(f"{entrant.title} differs from {entrants[0].title} by {error:.2g}")
        if "torch" not in task:
            alone = task | {"settings": {"engine": True}}
            engine_seconds.append(float(run_peer(workloads.BARE, alone, options.timeout, full).output))
    print(f"\n{name}: {workload.rows:,} rows")
    report(workload, entrants, median(engine_seconds) if engine_seconds else None)


def _ran_with(run: Run) -> str:
    summary = json.loads(run.output)
    return f"{summary['precision']} on {' and '.join(summary['backends'])}"


def report(workload: Workload, entrants: list[Entrant], engine_seconds: float | None) -> None:
    peers = [entrant for entrant in entrants if entrant.title in workload.peers]
    against = "".join(f" against {peer.title} |" for peer in peers)
    print(f"| runner | seconds | start-up | rows/s once running | peak MB | difference |{against}")
    for own in entrants:
        seconds, running = [run.seconds for run in own.full], own.seconds - own.start_seconds
        cells = [
            own.title + (f" ({_ran_with(own.full[-1])})" if own.is_ours else ""),
            f"{own.seconds:.2f} ({min(seconds):.2f} to {max(seconds):.2f})",
            f"{own.start_seconds:.2f}",
            f"{(workload.rows - FEW_ROWS) / running:,.0f}" if running > 0 else "",
            f"{own.peak_bytes / 1e6:,.0f}",
            f"{own.worst_error:.1g}",
            *(f"{peer.seconds / own.seconds:.2f}x" for peer in peers),
        ]
        print(f"| {' | '.join(cells)} |")
    if engine_seconds:
        print(f"| the engine alone | {engine_seconds:.2f} | | {workload.rows / engine_seconds:,.0f} |")
    sys.stdout.flush()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", help="tabular, text, images, gpu-text or gpu-images")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--share", type=float, default=1.0, help="of the usual number of rows")
    parser.add_argument("--timeout", type=float, default=600, help="in seconds, for a peer's run")
    parser.add_argument("--without", nargs="+", default=(), choices=workloads.MODULES)
    parser.add_argument("--rehearse", action="store_true", help="run the GPU's workloads on the CPU")
    parser.add_argument("--torch-python", default=".venv-export/bin/python", help="one with PyTorch and transformers")
    options = parser.parse_args()
    materials.minilm()
    processes.go_offline("benchmarks.rivals")
    processes.compile_sources()
    cores = devices.count_cores()
    usual = workloads.on_cpus(cores)
    known = usual | workloads.on_a_gpu("cpu" if options.rehearse else "cuda", options.torch_python)
    if unknown := set(options.names) - known.keys():
        parser.error(f"there is no workload '{min(unknown)}'")
    libraries = ", ".join(f"{name} {version(name)}" for name in ("ray", "daft", "onnxruntime", "openvino", "pyarrow"))
    print(f"{cores} cores of {devices.cpu_kind()}, {'with' if devices.cpu_has_bf16() else 'no'} bf16; {libraries}")
    for name in options.names or usual:
        rows = max(2 * FEW_ROWS, round(known[name].rows * options.share))
        with tempfile.TemporaryDirectory() as folder:
            race(
                name,
                replace(known[name], rows=rows, files=min(known[name].files, rows // FEW_ROWS)),
                Path(folder),
                options,
            )


if __name__ == "__main__":
    main()
