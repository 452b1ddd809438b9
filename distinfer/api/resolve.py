"""What `submit` and `plan` both do first: find the model, bind the job, and lay out its ranks."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from pydantic import TypeAdapter

import distinfer
from distinfer.analysis.pipeline import NeedsStages
from distinfer.api.events import Observer
from distinfer.data.binding import Binding, bind
from distinfer.data.dataset import Dataset
from distinfer.data.output.backlog import Backlog, follow_move
from distinfer.data.output.fingerprint import fingerprint, require_same
from distinfer.data.output.folder import OutputFolder
from distinfer.data.output.state import StoredShard
from distinfer.data.output.writers import require_writable
from distinfer.data.shards import default_shard_rows
from distinfer.data.steps import Step
from distinfer.errors import Refused, suggest
from distinfer.fleet.extensions import find_extensions
from distinfer.fleet.order import Kept, WorkOrder
from distinfer.fleet.reach import Storage
from distinfer.job.schema import Job, Parallel
from distinfer.job.source import JobSource
from distinfer.models.locate import LocatedModel, locate_model
from distinfer.program.topology import Topology
from distinfer.runtime.sample import spread

T = TypeVar("T")
_PROBED_FILES = 16


@dataclass(frozen=True)
class Resolved:
    job: Job
    model: LocatedModel
    dataset: Dataset
    binding: Binding
    topology: Topology
    fingerprint: dict[str, str]
    backlog: Backlog
    notes: tuple[str, ...]
    kept: Kept | None
    extensions: dict[str, Step]

    def shard_rows(self, on_gpu: bool) -> int:
        if self.job.shard:
            return self.job.shard.rows
        return default_shard_rows(self.model.signature, self.dataset.rows, on_gpu)

    def storage(self, staging: Path | None) -> Storage:
        inputs = [(file.store, file.stamp) for file in spread(self.dataset.files, _PROBED_FILES)]
        return Storage(inputs, str(staging) if staging else None)

    def order(self, on_gpu: bool, storage: Storage) -> WorkOrder:
        files, size = self.model.files, self.model.signature.weight_bytes
        return WorkOrder(
            distinfer.__version__, self.job, files, size, self.binding, self.topology, on_gpu, storage, self.extensions
        )

    def split_as_needed(self, work: Callable[["Resolved"], T]) -> T:
        """Only a worker knows its device's memory. Where the model turns out too large, `work` starts over."""
        try:
            return work(self)
        except NeedsStages as refusal:
            if not self.job.parallel.may_add_stages:
                raise
            topology = Topology.grid(refusal.stages, self.job.parallel.tensor)
            note = f"split into {refusal.stages} stages, since {str(refusal).partition(';')[0]}"
        return work(replace(self, topology=topology, notes=(*self.notes, note)))


def resolve(source: JobSource, dataset: Dataset, output: OutputFolder, overwrite: bool, observer: Observer) -> Resolved:
    job, state = source.job, None if overwrite else output.state
    observer.status("loading the model")
    revision = state.revision if state and state.model == job.model.path else None
    model = locate_model(job.model, job.parallel.rings, revision)
    binding, topology = bind(job, source.folder, model, dataset), _topology(job.parallel, model)
    require_writable(dataset.schema(binding.keep), job.output)
    extensions = find_extensions(job, source.folder)
    current, stored, kept = fingerprint(job, model, binding, extensions.values()), [], None
    # An output without a part has nothing to be mixed with.
    if state and output.failed:
        require_same(state.fingerprint, current)
        kept = TypeAdapter(Kept).validate_python(state.chosen) if state.chosen else None
        stored = follow_move(state, job.output.path, dataset.files)
    backlog = Backlog(
        stored, output.failed.keys() - _to_retry(job, stored, output, dataset), dataset.files, job.input.missing
    )
    return Resolved(job, model, dataset, binding, topology, current, backlog, tuple(dataset.notes), kept, extensions)


def _to_retry(job: Job, stored: list[StoredShard], output: OutputFolder, dataset: Dataset) -> set[str]:
    """After too many failures, their parts are scored again: the cause, such as a missing image, may be gone."""
    at_stake, present = [shard for shard in stored if not shard.accepted], {file.stamp.path for file in dataset.files}
    failing = [shard for shard in at_stake if output.failed.get(shard.key)]
    if sum(output.failed[shard.key] for shard in failing) <= job.max_failed.allowed(sum(s.rows for s in at_stake)):
        return set()
    return {shard.key for shard in failing if all(stamp.path in present for stamp, _, _ in shard.ranges)}


def _topology(parallel: Parallel, model: LocatedModel) -> Topology:
    asked = parallel.stages * parallel.tensor
    if model.topology:
        if parallel.cuts or asked not in (1, model.topology.ranks):
            raise Refused(
                f"the model is {model.topology.ranks} ready-made ranks, and is split no further", ("parallel",)
            )
        return model.topology
    for name in parallel.cuts:
        if name not in (tensors := model.signature.tensors):
            raise Refused(f"the model has no tensor '{name}'; {suggest(name, tensors)}", ("parallel", "cuts"))
    if parallel.rings and asked == 1:
        raise Refused("rings do not say how to split a model; set 'pipeline' or 'tensor' too", ("parallel", "rings"))
    return Topology.grid(parallel.stages, parallel.tensor, Path(parallel.rings) if parallel.rings else None)
