"""Shows where a job's time goes, on a sample of its rows and on this machine. Writes no output."""

import json
import os
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from distinfer.api.events import Observer
from distinfer.api.given_table import opened_job
from distinfer.api.resolve import resolve
from distinfer.backends import devices
from distinfer.cache import Cache
from distinfer.data.dataset import Dataset
from distinfer.data.output.folder import OutputFolder
from distinfer.errors import Refused
from distinfer.fleet.cluster import usable_gpus
from distinfer.fleet.depot import Depot
from distinfer.fleet.launcher import InProcess, call_all
from distinfer.fleet.micro_batches import LEADER
from distinfer.fleet.outfitter import Outfitter
from distinfer.fleet.placement import Slot
from distinfer.fleet.profiler import Recording
from distinfer.job.source import JobLike
from distinfer.program.topology import Topology

_MOST_GIVEN_ROWS = 1 << 20  # of a table or dataset, which are copied
_STEPS = ("read", "encode", "batch", "run", "rescore", "decode", "write")


@dataclass(frozen=True)
class Profile:
    """Seconds are for all of `rows`, but those of `operators` for one typical batch."""

    rows: int
    variant: str
    steps: dict[str, float]
    partitions: dict[str, float]  # with the copies between them
    operators: dict[str, dict[str, float]]  # by partition and type
    trace: str | None
    notes: tuple[str, ...]


def profile(
    job: JobLike,
    overrides: Sequence[str] = (),
    *,
    trace: str | os.PathLike[str] | None = None,
    observer: Observer | None = None,
) -> Profile:
    """`trace` is a file for Chrome's trace viewer or Perfetto."""
    observer = observer or Observer()
    with opened_job(job, overrides, _MOST_GIVEN_ROWS) as source, ExitStack() as resources:
        if not (dataset := Dataset(source.job.input, source.job.output.path)).rows:
            raise Refused("the input has no row to time", ("input",))
        resolved = resolve(source, dataset, OutputFolder(source.job.output.path, source.job.output), True, observer)
        if resolved.model.topology:
            raise Refused("ready-made ranks cannot be timed as one; profile the whole model", ("model",))
        notes = ["the model is timed whole, on one rank"] * (resolved.topology.ranks > 1)
        whole = resolved.job.model_copy(update={"parallel": type(resolved.job.parallel)()})
        resolved = replace(resolved, job=whole, topology=Topology())
        on_gpu = usable_gpus(whole, resolved.topology, notes, plan_only=False) > 0
        order = resolved.order(on_gpu, resolved.storage(None))
        worker = InProcess([], devices.count_cores(), on_gpu, "").launch(Slot(0))
        resources.callback(worker.kill)
        outfitter = Outfitter(order, dataset.files, Depot(Cache(), resources), observer.status)
        prepared = outfitter.outfit(worker, call_all(worker, "open", order).result())
        observer.status("timing")
        recording: Recording = worker.call(LEADER, "profile", dataset.files, prepared.schema).result()
    steps, partitions = (
        _totals((s.name, s.seconds) for s in recording.spans if s.kind == kind) for kind in ("step", "partition")
    )
    steps["batch"] -= steps.get("run", 0) + steps.get("rescore", 0)
    operators = {
        name: _totals((own.operator, own.seconds) for own in times) for name, times in recording.operators.items()
    }
    if trace is not None:
        _write_trace(recording, Path(trace))
    in_order, variant = {name: steps[name] for name in _STEPS if name in steps}, str(prepared.draft.variant)
    return Profile(
        recording.rows,
        variant,
        in_order,
        partitions,
        operators,
        None if trace is None else os.fspath(trace),
        (*notes, *prepared.notes),
    )


def _totals(pairs: Any) -> dict[str, float]:
    """Largest first."""
    totals = Counter[str]()
    for name, seconds in pairs:
        totals[name] += seconds
    return dict(totals.most_common())


def _write_trace(recording: Recording, path: Path) -> None:
    def event(name: str, kind: str, thread: int, start: float, seconds: float, **facts: str) -> dict[str, Any]:
        return {
            "name": name,
            "cat": kind,
            "ph": "X",
            "pid": 0,
            "tid": thread,
            "ts": start * 1e6,
            "dur": seconds * 1e6,
            "args": facts,
        }

    first = min(span.start for span in recording.spans)
    events = [event(span.name, span.kind, 0, span.start - first, span.seconds) for span in recording.spans]
    titles, now = ["steps and partitions", "operators, on one batch"], 0.0
    for partition, times in recording.operators.items():
        for own in times:
            events.append(event(own.operator, "operator", 1, now, own.seconds, node=own.name, partition=partition))
            now += own.seconds
    events += [
        {"name": "thread_name", "ph": "M", "pid": 0, "tid": n, "args": {"name": t}} for n, t in enumerate(titles)
    ]
    try:
        path.write_text(json.dumps({"traceEvents": events}), "utf-8")
    except OSError as error:
        raise Refused(f"cannot write {path}: {error.strerror}") from None
