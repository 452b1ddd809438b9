"""Shows what `submit` would do. Builds no engine and writes no output."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from distinfer.api.estimates import Estimate, estimate
from distinfer.api.events import Observer
from distinfer.api.given_table import opened_job, require_same_rows
from distinfer.api.resolve import Resolved, resolve
from distinfer.cache import Cache
from distinfer.data.dataset import Dataset
from distinfer.data.output.folder import OutputFolder
from distinfer.errors import JobFailed, Lost, Refused, TryLater
from distinfer.fleet.cluster import open_launcher
from distinfer.fleet.depot import Depot
from distinfer.fleet.futures import in_thread
from distinfer.fleet.launcher import call_all
from distinfer.fleet.outfitter import Outfitter
from distinfer.fleet.watch import LONGEST_START
from distinfer.job.source import JobLike
from distinfer.program.plan import Plan
from distinfer.runtime.batching import BatchRules

_FIRST_CANDIDATE = "this is the first candidate for 'precision: auto'; submit times others against it"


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
    micro_batches: int | None  # in flight among the ranks of a replica
    fetched: tuple[str, ...]  # the outputs that leave the device
    plan: Plan
    estimate: Estimate
    notes: tuple[str, ...]


def plan(
    job: JobLike, overrides: Sequence[str] = (), *, overwrite: bool = False, observer: Observer | None = None
) -> JobPlan:
    """Takes what `submit` takes, and refuses what it would refuse before building."""
    observer = observer or Observer()
    with opened_job(job, overrides) as source:
        dataset, output = (
            Dataset(source.job.input, source.job.output.path),
            OutputFolder(source.job.output.path, source.job.output),
        )
        if not dataset.rows:
            raise Refused("the input has no row to plan with", ("input",))
        output.read()
        if not overwrite:
            require_same_rows(source.job, dataset, output)
        resolved = resolve(source, dataset, output, overwrite, observer)
        return resolved.split_as_needed(lambda laid_out: _plan(laid_out, observer))


def _plan(resolved: Resolved, observer: Observer) -> JobPlan:
    job, dataset, notes, storage = resolved.job, resolved.dataset, list(resolved.notes), resolved.storage(None)
    with open_launcher(job, resolved.topology, storage, notes) as launcher, ExitStack() as resources:
        order, slots = resolved.order(launcher.on_gpu, storage), launcher.slots()
        leader = launcher.launch(slots[0], ranks=1)
        resources.callback(leader.kill)
        outfitter = Outfitter(order, dataset.files, Depot(Cache(), resources), observer.status, resolved.kept)
        try:
            hosts = call_all(leader, "open", order).result(job.parallel.wait)
            drafting = in_thread(lambda: outfitter.draft(leader, outfitter.offer(leader, hosts)[0].variant))
            draft = drafting.result(LONGEST_START * job.parallel.deadline)
        except TimeoutError:
            raise TryLater("no worker found room and made the plan in time") from None
        except Lost as lost:
            raise JobFailed(f"the worker was lost while planning: {lost}") from None
    shards, waiting = resolved.backlog.cut(resolved.shard_rows(launcher.on_gpu))
    replicas = job.parallel.replicas or max(1, min(len(slots), len(waiting)))
    return JobPlan(
        files=len(dataset.files),
        rows=dataset.rows,
        rows_to_score=resolved.backlog.rows,
        shards=len(shards),
        shards_to_score=len(waiting),
        largest_shard_rows=max(shard.rows for shard in shards),
        replicas=replicas,
        placement=launcher.description,
        device=hosts[0].kind,
        precision=draft.variant.precision,
        batching=draft.rules,
        window_rows=draft.window_rows,
        micro_batches=order.micro_batches if resolved.topology.ranks > 1 else None,
        fetched=resolved.binding.edits.downloaded,
        plan=draft.plan,
        estimate=estimate(draft, dataset.rows, resolved.backlog.rows, replicas, job.threads or slots[0].cpus or 1),
        notes=(*notes, *[_FIRST_CANDIDATE] * (job.precision == "auto" and not resolved.kept), *draft.plan.notes),
    )
