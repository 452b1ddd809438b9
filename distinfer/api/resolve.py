"""What `submit` and `plan` both do first: find the model, list the input, and bind the job to them."""

from dataclasses import dataclass
from pathlib import Path

import distinfer
from distinfer.api.events import Observer
from distinfer.data.binding import Binding, bind
from distinfer.data.dataset import Dataset
from distinfer.data.output.backlog import Backlog, follow_move
from distinfer.data.output.fingerprint import fingerprint, require_same
from distinfer.data.output.folder import OutputFolder
from distinfer.data.shards import default_shard_rows
from distinfer.fleet.order import WorkOrder
from distinfer.job.schema import Job
from distinfer.job.source import JobSource
from distinfer.models.locate import LocatedModel, locate_model


@dataclass(frozen=True)
class Resolved:
    job: Job
    model: LocatedModel
    dataset: Dataset
    binding: Binding
    fingerprint: dict[str, str]
    backlog: Backlog

    def shard_rows(self, on_gpu: bool) -> int:
        return (
            self.job.shard.rows
            if self.job.shard
            else default_shard_rows(self.model.signature, self.dataset.rows, on_gpu)
        )

    def order(self, on_gpu: bool, staging: Path | None) -> WorkOrder:
        model = self.model
        return WorkOrder(
            distinfer.__version__,
            self.job,
            model.files,
            model.signature.weight_bytes,
            self.binding,
            on_gpu,
            staging,
            self.dataset.files[-1],
        )


def resolve(source: JobSource, dataset: Dataset, output: OutputFolder, overwrite: bool, observer: Observer) -> Resolved:
    job, state = source.job, None if overwrite else output.state
    observer.status("loading the model")
    model = locate_model(job.model, state.revision if state and state.model == job.model.path else None)
    binding = bind(job, source.folder, model, dataset)
    current = fingerprint(job, model, binding)
    stored = []
    # An output without a part has nothing to be mixed with.
    if state and output.failed:
        require_same(state.fingerprint, current)
        stored = follow_move(state, job.output.path, dataset.files)
    return Resolved(
        job, model, dataset, binding, current, Backlog(stored, output.failed.keys(), dataset.files, job.input.missing)
    )
