"""Writes one part in the output's format."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import IO

import pyarrow as pa
import pyarrow.ipc
import pyarrow.parquet as pq
import pydantic_core

from distinfer.data.arrays import element_type, is_text
from distinfer.data.column_types import map_type
from distinfer.data.storage import DISK, Store
from distinfer.errors import JobFailed, Refused, byte_size, one_line
from distinfer.job.storage import Output

Write = Callable[[pa.Table], None]
LINE_COLUMN = "\n"  # a table with this column holds JSON lines that are written as they are
_ROW_GROUP_BYTES = 32 << 20
_MOST_UNSENT_BYTES = 64 << 20


@contextmanager
def open_part(path: str | Path, output: Output, schema: pa.Schema, store: Store = DISK) -> Iterator[Write]:
    """The part is whole and durable once the block has ended without an error."""
    require_writable(schema, output)
    sent = 0

    def paced(table: pa.Table) -> None:
        nonlocal sent
        write(table)
        if file.tell() + _ROW_GROUP_BYTES > store.most_moved_bytes:
            limit = byte_size(store.most_moved_bytes)
            raise JobFailed(f"a part outgrows the store's {limit}; set a smaller 'shard.rows', with --overwrite")
        if file.tell() - sent > _MOST_UNSENT_BYTES:  # pyarrow queues uploads without a limit
            file.flush()
            sent = file.tell()

    with store.create(str(path)) as file, _WRITERS[output.format](file, output.codec, schema) as write:
        yield paced


def require_writable(schema: pa.Schema, output: Output) -> None:
    """Refuses a column whose type the format lacks, such as a union in Parquet."""
    for field in schema if output.format == "parquet" else ():
        try:
            if not pa.types.is_primitive(field.type) or pa.types.is_interval(field.type):
                pq.ParquetWriter(pa.MockOutputStream(), pa.schema([field])).close()
        except pa.ArrowException:
            raise Refused(
                f"Parquet cannot hold the column '{field.name}', which is {field.type}; "
                "set output.format=arrow, or leave it out of 'keep'",
                ("output",),
            ) from None


@contextmanager
def _gathered(write: Write, most_bytes: float) -> Iterator[Write]:
    tables: list[pa.Table] = []
    size = 0

    def gather(table: pa.Table) -> None:
        nonlocal size
        tables.append(table)
        if (size := size + table.nbytes) >= most_bytes:
            write(pa.concat_tables(tables))
            tables[:], size = [], 0

    yield gather
    if tables:
        write(pa.concat_tables(tables))


@contextmanager
def _parquet(file: IO[bytes], codec: str, schema: pa.Schema) -> Iterator[Write]:
    # Looking for repeats among floats is slow and finds none; nor is anything looked up by a list's range.
    repeating = [field.name for field in schema if is_text(field.type) or pa.types.is_dictionary(field.type)]
    flat = [field.name for field in schema if not element_type(field.type)[1]]
    with (
        pq.ParquetWriter(file, schema, compression=codec, use_dictionary=repeating, write_statistics=flat) as writer,
        _gathered(writer.write_table, _ROW_GROUP_BYTES) as write,
    ):
        yield write


@contextmanager
def _arrow(file: IO[bytes], codec: str, schema: pa.Schema) -> Iterator[Write]:
    options = pa.ipc.IpcWriteOptions(compression=None if codec == "none" else codec, unify_dictionaries=True)
    # An Arrow file has one dictionary for each column, so such a part is written in one piece.
    most_bytes = float("inf") if "dictionary<" in str(schema.types) else 0
    with pa.ipc.new_file(file, schema, options=options) as writer, _gathered(writer.write_table, most_bytes) as write:
        yield write


@contextmanager
def _jsonl(file: IO[bytes], codec: str, schema: pa.Schema) -> Iterator[Write]:
    # Python's own types would lose nanoseconds, and end with the year 9999.
    as_text = pa.schema(
        [
            field.with_type(map_type(field.type, lambda t: pa.string() if pa.types.is_temporal(t) else t))
            for field in schema
        ]
    )

    def write(table: pa.Table) -> None:
        try:
            # Casting a struct to its own type fails where it has nulls and a required field.
            columns = [
                c if c.type == kind else c.cast(kind) for c, kind in zip(table.columns, as_text.types, strict=True)
            ]
            for batch in pa.table(columns, schema=as_text).to_batches(1024):
                stream.write(b"\n".join([*_lines(batch), b""]))
        except (ValueError, pa.ArrowNotImplementedError) as error:
            advice = "use Parquet or Arrow"
            raise JobFailed(f"JSON cannot hold a kept value: {one_line(error)}; {advice}", ("output",)) from None

    with pa.output_stream(file, compression=None if codec == "none" else codec) as stream:
        yield write


def _lines(batch: pa.RecordBatch) -> list[bytes]:
    if LINE_COLUMN in batch.schema.names:
        return list(batch[LINE_COLUMN].to_pylist())
    return [pydantic_core.to_json(row, bytes_mode="base64", inf_nan_mode="null") for row in batch.to_pylist()]


_WRITERS: dict[str, Callable[[IO[bytes], str, pa.Schema], AbstractContextManager[Write]]] = {
    "parquet": _parquet,
    "arrow": _arrow,
    "jsonl": _jsonl,
}
