"""Shows what `submit` would do. Builds no engine and writes no output."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from distinfer.api.events import Observer
from distinfer.api.resolve import resolve
from distinfer.cache import Cache
from distinfer.data.dataset import Dataset
from distinfer.data.output.folder import OutputFolder
from distinfer.errors import JobFailed, Refused, TryLater
from distinfer.fleet.cluster import open_launcher
from distinfer.fleet.depot import Depot
from distinfer.fleet.driver import NODE_WAIT_SECONDS
from distinfer.fleet.launcher import Lost
from distinfer.fleet.outfitter import Outfitter, variants
from distinfer.job.source import JobLike, JobSource
from distinfer.program.plan import Plan
from distinfer.runtime.batching import BatchRules


@dataclass(frozen=True)
class JobPlan:
    files: int
    rows: int
    rows_to_score: int
    shards: int
    shards_to_score: int
    largest_shard_rows: int
    replicas: int
    placement: str
    device: str
    precision: str
    batching: BatchRules
    window_rows: int
    fetched: tuple[str, ...]  # the outputs that leave the device
    plan: Plan
    notes: tuple[str, ...]


def plan(
    job: JobLike, overrides: Sequence[str] = (), *, overwrite: bool = False, observer: Observer | None = None
) -> JobPlan:
    """Takes what `submit` takes, and refuses what it would refuse before building."""
    source, observer = JobSource(job, overrides), observer or Observer()
    with source.located(), ExitStack() as resources:
        dataset, output = Dataset(source.job.input, source.job.output.path), OutputFolder(source.job.output.path)
        if not dataset.rows:
            raise Refused("the input has no row to plan with", ("input",))
        output.read()
        resolved, notes = resolve(source, dataset, output, overwrite, observer), list(dataset.notes)
        launcher = resources.enter_context(open_launcher(source.job, notes, plan_only=True))
        order, slots = resolved.order(launcher.on_gpu, None), launcher.slots()
        replica = launcher.launch(slots[0])
        resources.callback(replica.kill)
        outfitter = Outfitter(order, dataset.files, Depot(Cache(), resources), observer.status)
        try:
            host = replica.call("open", order).result(NODE_WAIT_SECONDS)
            draft = outfitter.draft(replica, host, variants(source.job, launcher.on_gpu)[0])
        except TimeoutError:
            raise TryLater(f"the cluster had no room for a replica in {NODE_WAIT_SECONDS:.0f} s") from None
        except Lost as lost:
            raise JobFailed(f"the worker was lost while planning: {lost}") from None
        shards, waiting = resolved.backlog.cut(resolved.shard_rows(launcher.on_gpu))
        return JobPlan(
            files=len(dataset.files),
            rows=dataset.rows,
            rows_to_score=resolved.backlog.rows,
            shards=len(shards),
            shards_to_score=len(waiting),
            largest_shard_rows=max(shard.rows for shard in shards),
            replicas=source.job.parallel.replicas or max(1, min(len(slots), len(waiting))),
            placement=launcher.description,
            device=host.kind,
            precision=source.job.precision,
            batching=draft.rules,
            window_rows=draft.window_rows,
            fetched=resolved.binding.edits.written,
            plan=draft.plan,
            notes=(*notes, *draft.plan.notes),
        )
