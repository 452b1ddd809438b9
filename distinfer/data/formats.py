"""The input formats. A file is a run of blocks, such as row groups, and reading can start at any of them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.ipc
import pyarrow.parquet as pq

_CHUNK_BYTES = 8 << 20
_MOST_CHUNK_ROWS = 65_536


@dataclass(frozen=True)
class Contents:
    schema: pa.Schema
    blocks: tuple[int, ...]  # rows in each
    nbytes: int  # uncompressed, where the file tells


@dataclass(frozen=True)
class Format:
    suffixes: tuple[str, ...]
    magic: tuple[bytes, ...]
    inspect: Callable[[str], Contents]
    # From a path, the first block and the columns to batches, up to the end of the file.
    read: Callable[[str, int, Sequence[str]], Iterator[pa.RecordBatch]]


def _open_parquet(path: str) -> pq.ParquetFile:
    # Only with both of these does a giant row group stream, and not load whole.
    return pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False)


def _inspect_parquet(path: str) -> Contents:
    with _open_parquet(path) as file:
        groups = [file.metadata.row_group(number) for number in range(file.num_row_groups)]
        return Contents(file.schema_arrow, tuple(g.num_rows for g in groups), sum(g.total_byte_size for g in groups))


def _read_parquet(path: str, first: int, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
    with _open_parquet(path) as file:
        for number in range(first, file.num_row_groups):
            group = file.metadata.row_group(number)
            rows = min(_MOST_CHUNK_ROWS, max(1, _CHUNK_BYTES * group.num_rows // max(group.total_byte_size, 1)))
            yield from file.iter_batches(rows, [number], list(columns), use_threads=False)


def _arrow_batches(path: str, first: int, fields: list[int] | None) -> Iterator[pa.RecordBatch]:
    options = pa.ipc.IpcReadOptions(included_fields=fields, use_threads=False)
    with pa.memory_map(path) as source:
        reader = _open_arrow(source, options)
        if isinstance(reader, pa.ipc.RecordBatchFileReader):
            yield from map(reader.get_batch, range(first, reader.num_record_batches))
        else:
            yield from (batch for number, batch in enumerate(reader) if number >= first)


def _open_arrow(source: pa.NativeFile, options: pa.ipc.IpcReadOptions | None = None) -> pa.RecordBatchReader:
    is_file = source.read_at(min(6, source.size()), 0) == b"ARROW1"
    return (pa.ipc.open_file if is_file else pa.ipc.open_stream)(source, options=options)


def _inspect_arrow(path: str) -> Contents:
    with pa.memory_map(path) as source:
        schema, size = _open_arrow(source).schema, source.size()
    return Contents(schema, tuple(batch.num_rows for batch in _arrow_batches(path, 0, [0])), size)


def _read_arrow(path: str, first: int, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
    with pa.memory_map(path) as source:
        fields = [number for number, name in enumerate(_open_arrow(source).schema.names) if name in columns]
    return _arrow_batches(path, first, fields)


FORMATS = {
    "parquet": Format((".parquet", ".pq", ".parq"), (b"PAR1",), _inspect_parquet, _read_parquet),
    "arrow": Format(
        (".arrow", ".arrows", ".feather", ".ipc"), (b"ARROW1", b"\xff\xff\xff\xff"), _inspect_arrow, _read_arrow
    ),
}
