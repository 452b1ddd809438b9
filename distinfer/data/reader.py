"""Streams the rows of segments, in windows that span row groups and files."""

import bisect
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate, chain, groupby

import pyarrow as pa

from distinfer.data.ahead import ahead
from distinfer.data.arrays import one_value
from distinfer.data.formats import FORMATS
from distinfer.data.formats.base import ReadBlocks, Unreadable, too_large
from distinfer.data.formats.text import BadRecord
from distinfer.data.input_file import InputFile
from distinfer.data.shards import Place, Segment
from distinfer.data.storage import Stamp, Stores
from distinfer.errors import JobFailed

_MOST_WINDOW_BYTES = 64 << 20
_SMALL_FILE_BYTES = 1 << 20
_AHEAD_BYTES = 4 << 20
_LONG_CHUNK_ROWS = 16_384
_NO_BUCKETS = Stores()


@dataclass(frozen=True)
class Window:
    """Consecutive rows, which are encoded, sorted and written together."""

    table: pa.Table
    origins: tuple[tuple[str, range], ...]  # each file's path, and which of its rows it gave
    stores: Stores = _NO_BUCKETS  # that its rows may point into

    @property
    def count(self) -> int:
        return sum(len(rows) for _, rows in self.origins)

    def column(self, name: str) -> pa.Array:
        column = self.table[name]
        return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()

    def pieces(self, name: str) -> Iterable[tuple[int, pa.Array]]:
        """A column's chunks, each with its first row. Short ones are joined, which is cheaper than visiting them."""
        column = self.table[name]
        chunks = column.chunks if column.num_chunks * _LONG_CHUNK_ROWS <= len(column) else [self.column(name)]
        return zip(accumulate(map(len, chunks), initial=0), chunks, strict=False)

    def batch(self, columns: Sequence[str]) -> pa.RecordBatch:
        return pa.record_batch([self.column(name) for name in columns], self.table.select(list(columns)).schema)

    def slice(self, start: int, count: int) -> "Window":
        ends = [0, *accumulate(len(rows) for _, rows in self.origins)]
        origins = tuple(
            (path, rows[max(0, start - first) : max(0, start + count - first)])
            for (path, rows), first in zip(self.origins, ends, strict=False)
        )
        return Window(self.table.slice(start, count), tuple(origin for origin in origins if origin[1]), self.stores)

    @classmethod
    def joined(cls, windows: Sequence["Window"]) -> "Window":
        table = pa.Table.from_batches([b for w in windows for b in w.table.to_batches()], windows[0].table.schema)
        return cls(table, tuple(origin for window in windows for origin in window.origins), windows[0].stores)

    def places(self) -> list[Place]:
        return [(path, row) for path, rows in self.origins for row in rows]

    def folders(self) -> list[str]:
        """For each row, the folder of the file that holds it."""
        return [folder for path, rows in self.origins for folder in [os.path.dirname(path)] * len(rows)]


class Reader:
    """Keeps its place in the last file, so that shards which follow each other in one file cost one pass."""

    def __init__(self, schema: pa.Schema) -> None:
        self._schema = schema
        self._stamp: Stamp | None = None
        self._read_blocks: ReadBlocks = lambda numbers: iter(())
        self._batches: Iterator[pa.RecordBatch] = iter(())
        self._held: pa.RecordBatch | None = None
        self._position = 0  # of the first row that is held
        self._next_block = 0  # the first that `_batches` does not cover

    def windows(self, segments: Iterable[Segment], rows: int, share: float = 1) -> Iterator[Window]:
        """A window ends after `rows`, or sooner where they fill that `share` of the usual bound on bytes."""
        most_bytes = int(_MOST_WINDOW_BYTES * share)
        batches: list[pa.RecordBatch] = []
        origins: list[tuple[str, range]] = []
        count = size = 0
        for segment, read in self._opened(segments):
            file, row = segment.file, segment.start
            for batch in read:
                while batch.num_rows:
                    room = min(most_bytes - size, file.options.max_row_size)
                    taken, nbytes = _fitting(batch.slice(0, rows - count), room)
                    if nbytes > file.options.max_row_size:
                        raise JobFailed(too_large(f"a row of {file.stamp.path}", file.options), ("input",))
                    batches.append(taken)
                    origins.append((file.stamp.path, range(row, row := row + taken.num_rows)))
                    batch, count, size = batch.slice(taken.num_rows), count + taken.num_rows, size + nbytes
                    if count == rows or batch.num_rows or size >= most_bytes:
                        yield Window(pa.Table.from_batches(batches, self._schema), tuple(origins), file.stores)
                        batches, origins, count, size = [], [], 0, 0
        if batches:
            yield Window(pa.Table.from_batches(batches, self._schema), tuple(origins), file.stores)

    def _opened(self, segments: Iterable[Segment]) -> Iterator[tuple[Segment, Iterable[pa.RecordBatch]]]:
        def kind(segment: Segment) -> tuple[bool, bool]:
            is_small = segment.file.nbytes < _SMALL_FILE_BYTES or segment.file.rows == 1
            return is_small and segment.file.nbytes < _AHEAD_BYTES and segment.is_whole, segment.file.store.is_remote

        for (is_small, is_remote), run in groupby(segments, kind):
            if is_small:
                yield from ahead(self._begun, run, is_remote)
            else:
                for _, of_one_file in groupby(run, lambda segment: segment.file.stamp):
                    *others, last = of_one_file
                    yield from ((segment, self._read(segment, is_last=False)) for segment in others)
                    yield last, self._read(last)

    def _begun(self, segment: Segment) -> tuple[Segment, Iterable[pa.RecordBatch]]:
        """Reads only so much in advance, since a small file may unpack to any size."""
        rest, batches, size = Reader(self._schema)._read(segment), [], 0
        while size < _AHEAD_BYTES and (batch := next(rest, None)) is not None:
            batches.append(batch)
            size += batch.get_total_buffer_size()
        return segment, chain(batches, rest)

    def _read(self, segment: Segment, is_last: bool = True) -> Iterator[pa.RecordBatch]:
        file = segment.file
        try:
            starts = [0, *accumulate(file.blocks)]
            self._seek(file, starts, segment.start)
            while self._position < segment.stop:
                batch = self._held if self._held is not None else next(self._batches, None)
                if batch is None:
                    self._ask_for(file, range(self._next_block, bisect.bisect_left(starts, segment.stop)))
                    continue
                skipped = max(0, segment.start - self._position)
                end = min(batch.num_rows, segment.stop - self._position)
                self._held = batch.slice(end) if end < batch.num_rows else None
                self._position += end
                if skipped < end:
                    yield self._conformed(batch.slice(skipped, end - skipped), file)
            if is_last:
                _require_unchanged(file, file.store.stamp(file.stamp.path))
        except (OSError, pa.ArrowException, Unreadable, BadRecord) as error:
            self._stamp = None
            if isinstance(error, ValueError | Unreadable | BadRecord):  # a changed file looks like a damaged one
                with suppress(OSError):
                    _require_unchanged(file, file.store.stamp(file.stamp.path))
            raise JobFailed(f"cannot read {file.stamp.path}: {file.store.explain(error)}") from None

    def _ask_for(self, file: InputFile, blocks: range) -> None:
        """No more than the segment needs, since a format may read all of them in advance."""
        if not (numbers := [number for number in blocks if file.blocks[number]]):
            raise Unreadable("it holds fewer rows than it says")
        self._batches, self._next_block = self._read_blocks(numbers), blocks.stop

    def _seek(self, file: InputFile, starts: Sequence[int], row: int) -> None:
        block, is_open = bisect.bisect_right(starts, row) - 1, file.stamp == self._stamp
        if not is_open:
            source = file.store.open(file.stamp.path)
            _require_unchanged(file, file.store.stamp(file.stamp.path, source))
            self._read_blocks, self._stamp = FORMATS[file.format].open(file, source, self._schema), file.stamp
        if not (is_open and starts[block] <= self._position <= row):
            self._batches, self._held, self._position, self._next_block = iter(()), None, starts[block], block

    def _conformed(self, batch: pa.RecordBatch, file: InputFile) -> pa.RecordBatch:
        if batch.schema.equals(self._schema):
            return batch
        present, columns = set(batch.schema.names), []
        for field in self._schema:
            if field.name in present and not pa.types.is_null(batch.schema.field(field.name).type):
                column = batch.column(field.name)
            elif field.name not in present and (key := file.keys.get(field.name)) is not None:
                column = pa.repeat(one_value(key).cast(field.type)[0], batch.num_rows)
            else:
                column = pa.nulls(batch.num_rows, field.type)
            try:
                columns.append(column if column.type == field.type else column.cast(field.type))
            except pa.ArrowException as error:
                cause = f"its column '{field.name}' does not fit {field.type}, which other files need"
                raise Unreadable(f"{cause}: {error}") from None
        return pa.RecordBatch.from_arrays(columns, schema=self._schema) if columns else batch.select([])


def _fitting(batch: pa.RecordBatch, room: int) -> tuple[pa.RecordBatch, int]:
    """The first rows that fit, but at least one, and their size. Rows may differ in size by any factor."""
    while (size := _own_bytes(batch)) > room and batch.num_rows > 1:
        batch = batch.slice(0, batch.num_rows // 2)
    return batch, size


def _own_bytes(batch: pa.RecordBatch) -> int:
    """Less what slices share with their whole, such as a dictionary."""
    size = batch.nbytes
    return int(size - batch.slice(0, 0).nbytes if size > _SMALL_FILE_BYTES else size)


def _require_unchanged(file: InputFile, now: Stamp) -> None:
    if not file.stamp.describes(now):
        raise JobFailed(f"{now.path} changed while the job ran; submit again to score it as it is now")
