"""A pyarrow table or dataset as a job's input."""

import fcntl
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.ipc

from distinfer.cache import Cache, digest, file_digest
from distinfer.data.column_types import map_type
from distinfer.data.dataset import Dataset
from distinfer.data.output.folder import OutputFolder
from distinfer.errors import DistinferError, Refused, TryLater, one_line
from distinfer.job.feed import ImageFeed
from distinfer.job.schema import Job
from distinfer.job.source import JobLike, JobSource

_BATCH_ROWS = 8192
_BATCH_BYTES = 64 << 20
_FOLDER = "tables"
_WITHOUT_VIEWS = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}


@contextmanager
def opened_job(job: JobLike, overrides: Sequence[str], first_rows: int | None = None) -> Iterator[JobSource]:
    """Workers read files, so a table's rows lie in the cache until the block ends. Errors in it are located.

    `first_rows` is for work that leaves the output alone, and so may go on while the job runs.
    """
    given = job.get("input") if isinstance(job, Mapping) else None
    if not any(hasattr(given, name) for name in ("__arrow_c_stream__", "scanner", "to_reader")):
        with (source := JobSource(job, overrides)).located():
            yield source
        return
    assert isinstance(job, Mapping)
    output = JobSource({**job, "input": "."}, overrides).job.output.path
    with _place_for(output) if first_rows is None else Cache().scratch() as place:
        path = place if first_rows is None else place / "rows.arrows"
        _write(given, path, first_rows)
        # Its time is made from its content, so the same rows are the same file.
        os.utime(path, ns=(int(file_digest(path)[:15], 16),) * 2)
        source = JobSource({**job, "input": str(path)}, overrides)
        feeds = (e.starting_at(_home(given)) if isinstance(e, ImageFeed) else e for e in source.job.feed)
        source.job = source.job.model_copy(update={"feed": tuple(feeds)})
        try:
            with source.located():
                yield source
        except DistinferError as error:
            if str(path) not in str(error):
                raise
            raise type(error)(str(error).replace(str(path), "the given table")) from None


def require_same_rows(job: Job, dataset: Dataset, output: OutputFolder) -> None:
    """Nothing says that a table is meant as a new version of the last, so it must not replace its results unasked."""
    stamp = dataset.files[0].stamp
    if os.path.dirname(stamp.path) != str(Cache().root / _FOLDER) or job.input.missing == "prune":
        return
    written = [shard for shard in output.state.shards if shard.key in output.failed] if output.state else []
    if any(scored != stamp for shard in written for scored, _, _ in shard.ranges):
        spent = "" if dataset.rows else ", and this input has none; a stream can be read only once"
        raise Refused(
            f"the output holds results of other rows{spent}. Use another output, or overwrite=True to start afresh",
            ("input",),
        )


@contextmanager
def _place_for(output: str) -> Iterator[Path]:
    """Always the same for one output, or a job could not resume."""
    (folder := Cache().root / _FOLDER).mkdir(0o700, exist_ok=True)
    path = folder / f"{digest(output)}.arrows"
    with open(path.with_suffix(".lock"), "w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise TryLater("another distinfer is writing to this output; try again when it has ended") from None
        try:
            yield path
        finally:
            path.unlink(missing_ok=True)


def _home(given: Any) -> str:
    """Where relative paths in the rows start: the one local folder of a dataset's files, or else the current one."""
    is_local = getattr(getattr(given, "filesystem", None), "type_name", None) == "local"
    folders = {os.path.dirname(os.path.abspath(file)) for file in given.files} if is_local else set()
    return folders.pop() if len(folders) == 1 else os.getcwd()


def _write(given: Any, path: Path, most_rows: int | None) -> None:
    try:
        with ExitStack() as stack:
            if not hasattr(given, "__arrow_c_stream__"):
                given = (given.scanner() if hasattr(given, "scanner") else given).to_reader()
            batches = stack.enter_context(pa.RecordBatchReader.from_stream(given))
            writer = stack.enter_context(pa.ipc.new_stream(str(path), batches.schema.remove_metadata()))
            for table in _regrouped(batches, most_rows):
                writer.write_table(_compact(table))
    except (pa.ArrowException, OSError) as error:
        raise Refused(f"input: its rows cannot be stored in the cache: {one_line(error)}") from None


def _regrouped(batches: pa.RecordBatchReader, most_rows: int | None) -> Iterator[pa.Table]:
    """So that the file does not depend on how the rows were chunked, unless they are large."""
    held: list[pa.RecordBatch] = []
    count = size = total = 0
    for batch in batches:
        rest = batch if most_rows is None else batch.slice(0, most_rows - total)
        total += len(rest)
        while len(rest):
            held.append(piece := rest.slice(0, _BATCH_ROWS - count))
            rest, count = rest.slice(len(piece)), count + len(piece)
            size += piece.nbytes - piece.slice(0, 0).nbytes  # less what it shares, such as a dictionary
            if count == _BATCH_ROWS or size > _BATCH_BYTES:
                yield pa.Table.from_batches(held)
                held, count, size = [], 0, 0
        if total == most_rows:
            break
    if held:
        yield pa.Table.from_batches(held)


def _compact(table: pa.Table) -> pa.Table:
    """A slice of views, as Polars gives, would be written with the text of the whole column."""
    schema = table.schema
    plain = [field.with_type(map_type(field.type, lambda leaf: _WITHOUT_VIEWS.get(leaf, leaf))) for field in schema]
    for number, field in enumerate(schema):
        with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):  # which costs only room
            column = table.column(number).cast(plain[number].type)
            whole = column.combine_chunks() if column.num_chunks > 1 else column
            table = table.set_column(number, field, whole.cast(field.type))
    return table
