"""What `submit` and `plan` both do first: find the model, bind the job, and lay out its ranks."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from pydantic import TypeAdapter

import distinfer
from distinfer.api.events import Observer
from distinfer.data.binding import Binding, bind
from distinfer.data.dataset import Dataset
from distinfer.data.output.backlog import Backlog, follow_move
from distinfer.data.output.fingerprint import fingerprint, require_same
from distinfer.data.output.folder import OutputFolder
from distinfer.data.output.state import StoredShard
from distinfer.data.output.writers import require_writable
from distinfer.data.shards import default_shard_rows, fetched_row_bytes
from distinfer.data.steps import Step
from distinfer.errors import NeedsStages, Refused, suggest
from distinfer.fleet.cluster import uses_a_cluster
from distinfer.fleet.extensions import find_extensions
from distinfer.fleet.order import Kept, WorkOrder
from distinfer.fleet.reach import Storage, some_images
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
    most_part_bytes: float

    def shard_rows(self, on_gpu: bool) -> int:
        if self.job.shard:
            return self.job.shard.rows
        rows = default_shard_rows(signature := self.model.signature, self.dataset.rows, on_gpu)
        fitting = self.most_part_bytes / 2 / fetched_row_bytes(signature, self.binding.edits.tails)
        return int(max(1, min(rows, fitting)))

    def storage(self, output: OutputFolder | None) -> Storage:
        files = spread(self.dataset.files, _PROBED_FILES)
        images = some_images(self.job, self.binding.schema, files) if uses_a_cluster(self.job) else []
        storage = Storage([(file.store, file.stamp) for file in files], None, images=images)
        return replace(storage, staging=output.staging, output=output.store) if output else storage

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


def resolve(
    source: JobSource,
    dataset: Dataset,
    output: OutputFolder,
    overwrite: bool,
    observer: Observer,
    retry_failed: bool = False,
) -> Resolved:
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
        stored = follow_move(state, output.path, dataset.files)
    backlog = Backlog(stored, output.failed, dataset.files, job.input.missing)
    retried = stored if retry_failed else _over_the_limit(job, stored, output)
    backlog.retry({s.key: (output.part(s.key), count) for s in retried if (count := output.failed.get(s.key))})
    notes, most_bytes = tuple(dataset.notes), output.store.most_moved_bytes
    return Resolved(job, model, dataset, binding, topology, current, backlog, notes, kept, extensions, most_bytes)


def _over_the_limit(job: Job, stored: list[StoredShard], output: OutputFolder) -> list[StoredShard]:
    """After too many failures, those rows are scored again unasked: the cause, such as a missing image, may be gone."""
    at_stake = [shard for shard in stored if not shard.accepted]
    failed = sum(output.failed.get(shard.key, 0) for shard in at_stake)
    return at_stake if failed > job.max_failed.allowed(sum(shard.rows for shard in at_stake)) else []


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
