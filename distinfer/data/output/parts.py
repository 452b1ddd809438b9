"""Reads parts back, to find their failed rows and to put new results in their place."""

import io
import json
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.ipc
import pyarrow.parquet as pq

from distinfer.data.binding import ERROR_COLUMN
from distinfer.data.output.writers import LINE_COLUMN, open_part
from distinfer.data.storage import Store
from distinfer.errors import JobFailed, one_line
from distinfer.job.storage import Output

_PIECE_BYTES = 8 << 20
_GOOD_ENDING = f'"{ERROR_COLUMN}":null}}'.encode()


def failed_rows(store: Store, path: str) -> list[int]:
    """Their places in the part."""
    errors = chain.from_iterable(
        table[ERROR_COLUMN].to_pylist() for table in _tables(store, path, path, [ERROR_COLUMN])
    )
    return [place for place, error in enumerate(errors) if error is not None]


def merge(store: Store, earlier: str, patch: str, places: Sequence[int], target: str, output: Output) -> int:
    """Writes `earlier` with the rows of `patch` at `places`, and returns how many rows that makes."""
    old = _tables(store, earlier, output.suffix)
    first = next(old)
    old_rows, new_rows, written = _Rows(chain([first], old)), _Rows(_tables(store, patch, output.suffix)), 0
    with open_part(target, output, first.schema, store) as write:
        for start, stop in runs(places):
            for table in chain(old_rows.take(start - written), new_rows.take(stop - start)):
                write(table)
            written = start + sum(map(len, old_rows.take(stop - start)))
        for table in old_rows.take(np.iinfo(np.int64).max):
            write(table)
            written += len(table)
    return written


def runs(places: Sequence[int]) -> list[tuple[int, int]]:
    """The start and end of each run of consecutive numbers."""
    groups = np.split(places, np.flatnonzero(np.diff(places) != 1) + 1) if len(places) else []
    return [(int(group[0]), int(group[-1]) + 1) for group in groups]


class _Rows:
    def __init__(self, tables: Iterator[pa.Table]) -> None:
        self._tables, self._held = tables, pa.table({})

    def take(self, count: int) -> Iterator[pa.Table]:
        while count and (held := self._held or next(self._tables, None)) is not None:
            taken, self._held = held.slice(0, min(count, len(held))), held.slice(min(count, len(held)))
            count -= len(taken)
            yield taken


def _tables(store: Store, path: str, ending: str, columns: list[str] | None = None) -> Iterator[pa.Table]:
    last = ending.rpartition(".")[2]
    readers: dict[str, Callable[..., Any]] = {"parquet": partial(_parquet, columns=columns), "arrow": _arrow}
    with store.open(path) as file:
        try:
            for batch in readers[last](file) if last in readers else _jsonl(file, last):
                yield pa.Table.from_batches([batch])
        except (pa.ArrowInvalid, ValueError, KeyError) as error:
            raise JobFailed(f"the part {path} is damaged ({one_line(error)}); delete it and submit again") from None


def _parquet(file: pa.NativeFile, columns: list[str] | None) -> Iterator[pa.RecordBatch]:
    part = pq.ParquetFile(file)
    for group in range(part.num_row_groups):  # which the writer keeps small
        yield from part.read_row_group(group, columns).to_batches()


def _arrow(file: pa.NativeFile) -> Iterator[pa.RecordBatch]:
    part = pa.ipc.open_file(file)
    return map(part.get_batch, range(part.num_record_batches))


def _jsonl(file: pa.NativeFile, ending: str) -> Iterator[pa.RecordBatch]:
    """The lines stay text, since JSON does not give back every value as it was."""
    codec = {"gz": "gzip", "zst": "zstd"}.get(ending)
    stream = io.BufferedReader(pa.input_stream(file, compression=codec), _PIECE_BYTES)
    while lines := [line.removesuffix(b"\n") for line in stream.readlines(_PIECE_BYTES)]:
        errors = [None if line.endswith(_GOOD_ENDING) else json.loads(line)[ERROR_COLUMN] for line in lines]
        yield pa.record_batch({LINE_COLUMN: pa.array(lines, pa.binary()), ERROR_COLUMN: pa.array(errors, pa.string())})
