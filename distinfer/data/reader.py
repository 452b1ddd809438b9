"""Streams the rows of segments, in windows that span row groups and files."""

import bisect
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby, pairwise

import pyarrow as pa

from distinfer.data.ahead import ahead
from distinfer.data.dataset import InputFile, Stamp
from distinfer.data.formats import FORMATS
from distinfer.data.shards import Segment
from distinfer.errors import JobFailed, one_line

_MOST_WINDOW_BYTES = 64 << 20
_SMALL_FILE_BYTES = 1 << 20


@dataclass(frozen=True)
class Window:
    """Consecutive rows, which are encoded, sorted and written together."""

    table: pa.Table
    origins: tuple[tuple[str, int], ...]  # each file's path, and how many of the rows it gave

    @property
    def count(self) -> int:
        return sum(rows for _, rows in self.origins)

    def column(self, name: str) -> pa.Array:
        column = self.table[name]
        return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()

    def batch(self, columns: Sequence[str]) -> pa.RecordBatch:
        return pa.record_batch([self.column(name) for name in columns], self.table.select(list(columns)).schema)

    def slice(self, start: int, count: int) -> "Window":
        ends = [0, *accumulate(rows for _, rows in self.origins)]
        inside = [min(max(end, start), start + count) for end in ends]
        origins = zip(self.origins, pairwise(inside), strict=True)
        return Window(self.table.slice(start, count), tuple((path, b - a) for (path, _), (a, b) in origins))

    def folders(self) -> list[str]:
        """For each row, the folder of the file that holds it."""
        return [folder for path, rows in self.origins for folder in [os.path.dirname(path)] * rows]


class Reader:
    """Keeps its place in the last file, so that shards which follow each other in one row group cost one pass."""

    def __init__(self, schema: pa.Schema) -> None:
        self._schema = schema
        self._stamp: Stamp | None = None
        self._batches: Iterator[pa.RecordBatch] = iter(())
        self._held: pa.RecordBatch | None = None
        self._position = 0  # of the first row that is held

    def windows(self, segments: Iterable[Segment], rows: int) -> Iterator[Window]:
        batches: list[pa.RecordBatch] = []
        origins: list[tuple[str, int]] = []
        count = size = 0
        for segment, read in self._opened(segments):
            for batch in read:
                row_bytes = max(1, batch.nbytes // batch.num_rows)
                while batch.num_rows:
                    taken = min(batch.num_rows, rows - count, max(1, (_MOST_WINDOW_BYTES - size) // row_bytes))
                    batches.append(batch.slice(0, taken))
                    origins.append((segment.file.stamp.path, taken))
                    batch, count, size = batch.slice(taken), count + taken, size + taken * row_bytes
                    if count == rows or size >= _MOST_WINDOW_BYTES:
                        yield Window(pa.Table.from_batches(batches, self._schema), tuple(origins))
                        batches, origins, count, size = [], [], 0, 0
        if batches:
            yield Window(pa.Table.from_batches(batches, self._schema), tuple(origins))

    def _opened(self, segments: Iterable[Segment]) -> Iterator[tuple[Segment, Iterable[pa.RecordBatch]]]:
        for is_small, run in groupby(
            segments, lambda segment: segment.file.nbytes < _SMALL_FILE_BYTES and segment.is_whole
        ):
            if is_small:
                yield from ahead(lambda segment: (segment, list(Reader(self._schema)._read(segment))), run)
            else:
                yield from ((segment, self._read(segment)) for segment in run)

    def _read(self, segment: Segment) -> Iterator[pa.RecordBatch]:
        file = segment.file
        try:
            require_unchanged(file.stamp)
            self._seek(file, segment.start)
            while self._position < segment.stop:
                batch = self._held if self._held is not None else next(self._batches, None)
                if batch is None:
                    raise JobFailed(f"{file.stamp.path} holds fewer rows than it says")
                skipped, end = (
                    max(0, segment.start - self._position),
                    min(batch.num_rows, segment.stop - self._position),
                )
                self._held = batch.slice(end) if end < batch.num_rows else None
                self._position += end
                if skipped < end:
                    yield self._conformed(batch.slice(skipped, end - skipped), file)
            require_unchanged(file.stamp)
        except (OSError, pa.ArrowException) as error:
            self._stamp = None
            raise JobFailed(f"cannot read {file.stamp.path}: {one_line(error)}") from None

    def _seek(self, file: InputFile, row: int) -> None:
        starts = [0, *accumulate(file.blocks)]
        block = bisect.bisect_right(starts, row) - 1
        if file.stamp != self._stamp or not starts[block] <= self._position <= row:
            self._batches = FORMATS[file.format].read(file.stamp.path, block, self._schema.names)
            self._stamp, self._held, self._position = file.stamp, None, starts[block]

    def _conformed(self, batch: pa.RecordBatch, file: InputFile) -> pa.RecordBatch:
        if batch.schema.equals(self._schema):
            return batch
        present, columns = set(batch.schema.names), []
        for field in self._schema:
            if field.name in present:
                column = batch.column(field.name)
            elif (key := file.keys.get(field.name)) is not None:
                column = pa.repeat(key, batch.num_rows)
            else:
                column = pa.nulls(batch.num_rows, field.type)
            columns.append(column if column.type == field.type else column.cast(field.type))
        return pa.record_batch(columns, self._schema)


def require_unchanged(stamp: Stamp) -> None:
    if Stamp.of(stamp.path) != stamp:
        raise JobFailed(f"{stamp.path} changed while the job ran; submit again to score it as it is now")
