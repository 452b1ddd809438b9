"""A pyarrow table or dataset as a job's input."""

import fcntl
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.ipc

from distinfer.cache import Cache, digest, file_digest
from distinfer.errors import Refused, TryLater, one_line
from distinfer.job.source import JobLike, JobSource

_BATCH_ROWS = 8192


@contextmanager
def with_stored_input(job: JobLike) -> Iterator[JobLike]:
    """Workers read files, so the rows lie in the cache while the job runs.

    The file is named after the output, and its time is made from its content. So the same rows resume a job, and
    others are a changed file.
    """
    given = job.get("input") if isinstance(job, Mapping) else None
    if not (hasattr(given, "__arrow_c_stream__") or hasattr(given, "scanner")):
        yield job
        return
    assert isinstance(job, Mapping)
    assert given is not None
    (folder := Cache().root / "tables").mkdir(exist_ok=True)
    path = folder / f"{digest(JobSource({**job, 'input': '.'}).job.output.path)}.arrows"
    with open(path.with_suffix(".lock"), "w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise TryLater("another distinfer is writing to this output; try again when it has ended") from None
        try:
            _write(given.scanner().to_reader() if hasattr(given, "scanner") else given, str(path))
            os.utime(path, (seconds := int(file_digest(path)[:7], 16), seconds))
            yield {**job, "input": str(path)}
        finally:
            path.unlink(missing_ok=True)


def _write(rows: object, path: str) -> None:
    try:
        with pa.RecordBatchReader.from_stream(rows) as batches, pa.ipc.new_stream(path, batches.schema) as writer:
            for batch in batches:
                writer.write_table(pa.Table.from_batches([batch]), _BATCH_ROWS)
    except (pa.ArrowException, OSError) as error:
        raise Refused(f"input: its rows cannot be stored in the cache: {one_line(error)}") from None
