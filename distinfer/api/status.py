"""Tells how far a job has come, from its output folder alone."""

import os
from collections import Counter
from dataclasses import dataclass

import pyarrow.compute as pc

from distinfer.api.results import parts_as_input
from distinfer.data.binding import ERROR_COLUMN
from distinfer.data.output.folder import STATE_FOLDER, OutputFolder
from distinfer.data.reader import Reader
from distinfer.data.shards import Segment
from distinfer.data.storage import Stores
from distinfer.errors import Refused
from distinfer.job.address import without_credentials
from distinfer.job.source import JobSource
from distinfer.job.storage import Output
from distinfer.runtime.sample import spread

_MOST_PARTS = 16  # that are read for their reasons
_MOST_REASONS = 5
_WINDOW_ROWS = 65_536


@dataclass(frozen=True)
class Status:
    output: str
    model: str
    revision: str | None
    precision: str | None
    is_done: bool
    rows: int  # of the input, as the last run listed it
    written_rows: int
    shards: int
    written_shards: int
    failed_rows: int
    reasons: dict[str, int]  # the commonest, with their rows in the parts that were read


def status(output: str | os.PathLike[str]) -> Status:
    """Changes nothing, so it is safe while the job runs."""
    try:
        return _status(JobSource({"model": ".", "input": ".", "output": output}).job.output)
    except Refused as refusal:
        raise Refused(without_credentials(str(refusal))) from None


def _status(output: Output) -> Status:
    folder, location = OutputFolder(output.path, output), output.path
    stores = Stores([location], output)
    # Reading another's folder would be refused in words that are meant for `submit`.
    if stores.holding(path := stores.path_of(location)).find(f"{path}/{STATE_FOLDER}/job.json").matches:
        folder.read()
    if (state := folder.state) is None:
        raise Refused(f"{folder.path} holds no job; give the folder that the job names as its 'output'")
    written = [shard for shard in state.shards if shard.key in folder.failed]
    failing = [f"{folder.path}/part-{key}{state.suffix}" for key, count in folder.failed.items() if count]
    return Status(
        output=str(folder.path),
        model=state.model,
        revision=state.revision,
        precision=state.chosen.get("precision"),
        is_done=len(written) == len(state.shards) and all(shard.accepted for shard in written),
        rows=sum(shard.rows for shard in state.shards),
        written_rows=sum(shard.rows for shard in written),
        shards=len(state.shards),
        written_shards=len(written),
        failed_rows=sum(folder.failed.values()),
        reasons=_reasons(output, spread(failing, _MOST_PARTS)) if failing else {},
    )


def _reasons(output: Output, parts: list[str]) -> dict[str, int]:
    dataset, counts = parts_as_input(output, parts), Counter[str]()
    segments = [Segment(file, 0, file.rows) for file in dataset.files]
    for window in Reader(dataset.schema([ERROR_COLUMN])).windows(segments, _WINDOW_ROWS):
        counts.update(pc.drop_null(window.column(ERROR_COLUMN)).to_pylist())
    return dict(counts.most_common(_MOST_REASONS))
