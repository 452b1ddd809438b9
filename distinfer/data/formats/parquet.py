"""Parquet, whose blocks are row groups."""

from collections.abc import Iterator, Sequence
from itertools import chain

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from distinfer.data.column_types import leaves
from distinfer.data.formats.base import Contents, Format, ReadBlocks
from distinfer.data.input_file import InputFile
from distinfer.data.storage import Stamp, Store
from distinfer.job.storage import Input

_BATCH_BYTES = 8 << 20
_BUFFER_BYTES = {False: 32 << 10, True: 1 << 20}  # for each column: of a file on a disk, and in a store
_MOST_ROWS = 65_536
# Values of varying size may be far larger than their encoded average, so batches start small and stay smaller.
_FIRST_VARYING_ROWS, _MOST_VARYING_ROWS, _GROWTH = 32, 8192, 16
_MOST_PREFETCH_BYTES = 128 << 20
_MOST_MICROSECONDS = 2**63 // 1000  # that nanoseconds can hold


class Parquet(Format):
    """A file's layout is the names of its columns with INT96 timestamps."""

    def inspect(self, store: Store, listed: Stamp, options: Input) -> Contents:
        with store.open(listed.path) as source:
            stamp, file = store.stamp(listed.path, source), _opened(source)
            schema, groups, int96 = file.schema_arrow, _groups(file.metadata), tuple[str, ...]()
            # Not through `file.schema`, whose cycle with the footer would keep that until a full collection.
            if groups and any(groups[0].column(n).physical_type == "INT96" for n in range(groups[0].num_columns)):
                coarse = _opened(source, file.metadata, "us").schema_arrow
                int96 = tuple(own.name for own, other in zip(schema, coarse, strict=True) if own.type != other.type)
        oversized = {
            name: size
            for group in groups
            if group.total_byte_size > options.max_row_size * group.num_rows > 0
            for chunk in map(group.column, range(group.num_columns))
            if (size := chunk.total_uncompressed_size // group.num_rows) > options.max_row_size
            for name in schema.names
            if f"{chunk.path_in_schema}.".startswith(f"{name}.")
        }
        rows, nbytes = tuple(group.num_rows for group in groups), sum(group.total_byte_size for group in groups)
        return Contents(stamp, schema, rows, nbytes, int96, oversized=oversized)

    def open(self, file: InputFile, source: pa.NativeFile, wanted: pa.Schema) -> ReadBlocks:
        coarse = any("timestamp[us" in str(wanted.field(name).type) for name in file.layout if name in wanted.names)
        unit = "us" if coarse else None
        reader = _opened(source, None, unit, buffer_bytes=_BUFFER_BYTES[file.store.is_remote])
        if file.store.is_remote and all(g.total_byte_size < _MOST_PREFETCH_BYTES for g in _groups(reader.metadata)):
            reader = _opened(source, reader.metadata, unit, prefetch=True)
        return _RowGroups(reader, wanted, file.rows).read


class _RowGroups:
    def __init__(self, reader: pq.ParquetFile, wanted: pa.Schema, rows: int) -> None:
        self._reader, self._names = reader, wanted.names
        varies = rows > _FIRST_VARYING_ROWS and not all(map(pa.types.is_primitive, wanted.types))
        self._rows, self._most = (_FIRST_VARYING_ROWS, _MOST_VARYING_ROWS) if varies else (_MOST_ROWS, _MOST_ROWS)

    def read(self, numbers: Sequence[int]) -> Iterator[pa.RecordBatch]:
        return chain.from_iterable(map(self._group, numbers))

    def _group(self, number: int) -> Iterator[pa.RecordBatch]:
        group = self._reader.metadata.row_group(number)
        is_large = group.total_byte_size > _BATCH_BYTES  # enough to share its columns among the cores
        most = min(self._most, _rows_that_fit(group.num_rows, group.total_byte_size))
        for batch in self._reader.iter_batches(min(self._rows, most), [number], self._names, use_threads=is_large):
            fitting = _rows_that_fit(batch.num_rows, batch.get_total_buffer_size())
            self._rows = min(most, self._rows * _GROWTH, max(fitting, _FIRST_VARYING_ROWS))
            self._reader.reader.set_batch_size(self._rows)
            yield batch


def outgrows_nanoseconds(file: InputFile) -> bool:
    """Whether an INT96 timestamp lies outside the years 1677 to 2262, where pyarrow would wrap it round."""
    with file.store.open(file.stamp.path) as source:
        for batch in _opened(source, None, "us").iter_batches(columns=list(file.layout), use_threads=False):
            for leaf in (leaf for column in batch.columns for leaf in leaves(column)):
                is_coarse = pa.types.is_timestamp(leaf.type) and leaf.type.unit == "us"
                if is_coarse and (pc.max(pc.abs(leaf.cast(pa.int64()))).as_py() or 0) > _MOST_MICROSECONDS:
                    return True
    return False


def _opened(
    source: pa.NativeFile,
    metadata: pq.FileMetaData = None,
    int96_unit: str | None = None,
    prefetch: bool = False,
    buffer_bytes: int = _BUFFER_BYTES[True],
) -> pq.ParquetFile:
    # Only with a buffer and without prefetching does a giant row group stream, and not load whole.
    return pq.ParquetFile(
        source,
        metadata=metadata,
        buffer_size=buffer_bytes,
        pre_buffer=prefetch,
        coerce_int96_timestamp_unit=int96_unit,
        page_checksum_verification=True,
    )


def _groups(metadata: pq.FileMetaData) -> list[pq.RowGroupMetaData]:
    return [metadata.row_group(number) for number in range(metadata.num_row_groups)]


def _rows_that_fit(rows: int, nbytes: int) -> int:
    return max(1, _BATCH_BYTES * rows // max(nbytes, 1))
