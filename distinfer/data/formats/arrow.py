"""Arrow IPC files and streams, and Feather. The blocks are record batches."""

import os
from collections.abc import Iterator, Sequence
from itertools import chain, islice

import pyarrow as pa
import pyarrow.ipc

from distinfer.data.formats.base import Contents, Format, ReadBlocks
from distinfer.data.input_file import InputFile
from distinfer.data.storage import Stamp, Store
from distinfer.job.storage import Input

_LARGE_BLOCK_BYTES = 64 << 20


class Arrow(Format):
    def inspect(self, store: Store, listed: Stamp, options: Input) -> Contents:
        with store.open(listed.path) as source:
            stamp = store.stamp(listed.path, source)
            # Counting rows then touches little more than each batch's header.
            mapped = source if store.is_remote else pa.memory_map(os.fsencode(listed.path))
            batches = _Batches(mapped, None)
            return Contents(stamp, batches.schema, tuple(b.num_rows for b in _Batches(mapped, [0]).all()), stamp.size)

    def open(self, file: InputFile, source: pa.NativeFile, wanted: pa.Schema) -> ReadBlocks:
        fields = [number for number, name in enumerate(_Batches(source, None).schema.names) if name in wanted.names]
        # Mapped pages stay with the process until the file ends, but unlike a copy the system can take them back.
        if not file.store.is_remote and file.nbytes > _LARGE_BLOCK_BYTES * len(file.blocks):
            source = pa.memory_map(os.fsencode(file.stamp.path))
        return _Batches(source, fields or [0]).read


class _Batches:
    def __init__(self, source: pa.NativeFile, fields: list[int] | None) -> None:
        self._source, self._options = source, pa.ipc.IpcReadOptions(included_fields=fields, use_threads=False)
        self._start = source.read_at(min(6, source.size()), 0)
        self._rewind()
        self.schema = self._reader.schema

    def _rewind(self) -> None:
        self._next = self._source.seek(0)
        if self._start.startswith(b"FEA1"):
            from pyarrow import feather

            self._reader = feather.read_table(self._source).to_reader()
        else:
            opener = pa.ipc.open_file if self._start == b"ARROW1" else pa.ipc.open_stream
            self._reader = opener(self._source, options=self._options)

    def all(self) -> Iterator[pa.RecordBatch]:
        if isinstance(self._reader, pa.ipc.RecordBatchFileReader):
            yield from map(self._reader.get_batch, range(self._reader.num_record_batches))
        else:
            yield from self._reader

    def read(self, numbers: Sequence[int]) -> Iterator[pa.RecordBatch]:
        return chain.from_iterable(map(self._block, numbers))

    def _block(self, number: int) -> list[pa.RecordBatch]:
        if isinstance(self._reader, pa.ipc.RecordBatchFileReader):
            return [self._reader.get_batch(number)]
        if number < self._next:
            self._rewind()
        skipped, self._next = number - self._next, number + 1
        return list(islice(self._reader, skipped, skipped + 1))
