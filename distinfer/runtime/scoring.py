"""Runs batches, finds the rows that make one fail, and puts results back in order without their padding."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import numpy as np

from distinfer.errors import JobFailed, RowFault
from distinfer.runtime.batching import BatchRules
from distinfer.runtime.rows import Array, Index, Ragged, Row, RowSet, Tensors

T = TypeVar("T")
Run = Callable[[dict[str, Array]], dict[str, Array]]


@dataclass(frozen=True)
class Layout:
    """One row of an output. None is a size that varies; `follows` names the padded input that an axis is as long as."""

    dtype: str
    shape: tuple[int | None, ...]
    follows: dict[int, str] = field(default_factory=dict)
    length: str | None = None  # the output that says how much of the first axis is real

    @property
    def has_free_axis(self) -> bool:
        """Whether a size varies that neither an input nor an output tells."""
        return self.shape.count(None) > len(self.follows) + bool(self.length)


@dataclass
class ChunkedRows(RowSet):
    """Each entry is a chunk of the row in `owners`. A row's first chunk has its place, and further ones follow all."""

    owners: Index = field(default_factory=lambda: np.zeros(0, np.int64))

    def add_chunks(self, counts: Index) -> None:
        """Repeats each row's tensors, so that it has `counts` entries."""
        every = np.arange(self.count)
        self.owners = np.concatenate([every, np.repeat(every, counts - 1)])
        self.count, self.tensors = len(self.owners), self.take(self.owners).tensors

    def whole_rows(self) -> RowSet:
        """A row fails with any of its chunks. From here on, `errors` holds rows and is shared with the result."""
        count = int(self.owners.max()) + 1
        for chunk in sorted(number for number in self.errors if number >= count):
            self.fail([self.owners[chunk]], self.errors.pop(chunk))
        return RowSet(count, errors=self.errors)


@dataclass
class Outcome(Generic[T]):
    pieces: list[tuple[Index, T]] = field(default_factory=list)
    errors: dict[int, str] = field(default_factory=dict)


def isolate(work: Callable[[Index], T], index: Index) -> Outcome[T]:
    """Does `work` on all rows, or else on halves, until each row that raises RowFault stands alone."""
    outcome: Outcome[T] = Outcome()
    waiting = [index] if len(index) else []
    while waiting:
        rows = waiting.pop()
        try:
            outcome.pieces.append((rows, work(rows)))
        except RowFault as fault:
            if len(rows) == 1:
                outcome.errors[int(rows[0])] = str(fault)
            else:
                waiting += [rows[len(rows) // 2 :], rows[: len(rows) // 2]]
    return outcome


def _shown(output: str) -> str:
    return output.removeprefix("fetch/").rpartition("/")[0]


def run_batch(run: Run, rows: RowSet, index: Index, rules: BatchRules) -> dict[str, Array]:
    filled = rules.filled(rows, index)
    outputs = run(rows.batch(filled, rules.lengths))
    for name, array in outputs.items():
        if array.shape[:1] != (len(filled),):
            raise RowFault(
                f"'{_shown(name)}' has the shape {list(array.shape)}, not one entry for each of {len(filled)} rows"
            )
    return {name: array[: len(index)] for name, array in outputs.items()}


def in_row_order(
    pieces: Sequence[tuple[Index, Mapping[str, Array]]], name: str, layout: Layout, rows: RowSet
) -> Tensors:
    """One output for all of `rows`. Those that no piece covers are zero or empty."""
    if None not in layout.shape and not sum(_differs(outputs[name], name, layout) for _, outputs in pieces):
        result = np.zeros((rows.count, *(size or 0 for size in layout.shape)), layout.dtype)
        for index, outputs in pieces:
            result[index] = outputs[name]
        return result

    shapes = np.zeros((rows.count, len(layout.shape)), np.int64)
    for index, outputs in pieces:
        shapes[index] = outputs[name].shape[1:]
        for axis, source in layout.follows.items():
            shapes[index, axis] = np.minimum(shapes[index, axis], rows.lengths(source)[index])
        if layout.length:
            lengths = outputs[layout.length]
            misfit = (lengths < 0) | (lengths > shapes[index, 0])
            rows.fail(index[misfit], f"the counts for '{_shown(name)}' do not match its entries")
            shapes[index, 0] = np.where(misfit, 0, lengths)
    # Each batch's values stay together, and `starts` puts the rows in order.
    starts, values, filled = np.zeros(rows.count, np.int64), [np.empty(0, layout.dtype)], 0
    for index, outputs in pieces:
        batch, real = outputs[name], np.ones((len(index), *[1] * len(layout.shape)), bool)
        for axis in {*layout.follows, *([0] if layout.length else [])}:
            places = np.arange(batch.shape[axis + 1]).reshape(-1, *[1] * (len(layout.shape) - axis - 1))
            real = real & (places < shapes[index, axis].reshape(-1, *[1] * len(layout.shape)))
        values.append(batch.ravel() if real.all() else batch[np.broadcast_to(real, batch.shape)])
        sizes = shapes[index].prod(axis=1)
        starts[index], filled = filled + np.cumsum(sizes) - sizes, filled + len(values[-1])
    return Ragged(np.concatenate(values), shapes, starts)


def _differs(batch: Array, name: str, layout: Layout) -> bool:
    """A length that depends on the values may not have varied in the sample."""
    if batch.shape[1:] == layout.shape:
        return False
    found = f"'{_shown(name)}' has the shape {list(batch.shape[1:])} in one row and {list(layout.shape)} in the sample"
    if batch.ndim != len(layout.shape) + 1:
        raise JobFailed(f"{found}, so it has no column type")
    if len(batch) > 1:  # it may be as long as the batch's longest
        raise JobFailed(f"{found}; name the tensor with each row's length in 'length', or set batch.rows=1")
    return True


def split_rows(
    pieces: Sequence[tuple[Index, Mapping[str, Array]]], layouts: Mapping[str, Layout], rows: RowSet
) -> list[Row]:
    outputs = RowSet(rows.count, {name: in_row_order(pieces, name, layout, rows) for name, layout in layouts.items()})
    return [outputs.row(number) for number in range(rows.count)]
