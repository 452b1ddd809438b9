"""Many rows' tensors in flat buffers, and how some of them are stacked into a batch."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

_LONG_ROW = 100  # from here on, copying row by row beats indexing each value
Array = NDArray[Any]
Index = NDArray[np.int64]
Row = dict[str, Array]  # one row's tensors, without the batch axis


@dataclass(frozen=True)
class Padding:
    """How an input is filled up along its first axis after the rows: to the batch's longest, or to `length`."""

    value: bool | int | float | str
    length: int | None = None
    beside: str | None = None  # the input that it is always as long as


def bucket_of(length: int, buckets: Sequence[int]) -> int:
    return next((bucket for bucket in buckets if bucket >= length > 0), length)


def _dense(rows: Any) -> Any:
    return np.ascontiguousarray(rows) if isinstance(rows, np.ndarray) else rows  # else they are on the GPU


class Ragged:
    """One tensor a row, of equal rank and any shape. `values` holds them back to back, unless `starts` says where."""

    def __init__(self, values: Array, shapes: Index, starts: Index | None = None) -> None:
        self.values, self.shapes = values, shapes
        self.sizes: Index = shapes.prod(axis=1)
        self.starts: Index = np.cumsum(self.sizes) - self.sizes if starts is None else starts

    @classmethod
    def of(cls, arrays: Sequence[Array]) -> "Ragged":
        shapes = np.array([array.shape for array in arrays], np.int64).reshape(len(arrays), -1)
        return cls(np.concatenate([array.ravel() for array in arrays]), shapes)

    @classmethod
    def of_dense(cls, array: Array) -> "Ragged":
        return cls(array.ravel(), np.tile(np.array(array.shape[1:], np.int64), (len(array), 1)))

    def __len__(self) -> int:
        return len(self.shapes)

    def __getitem__(self, row: int) -> Array:
        return self.values[self.starts[row] : self.starts[row] + self.sizes[row]].reshape(self.shapes[row])

    @property
    def nbytes(self) -> int:
        return self.values.nbytes

    def select(self, index: Index) -> "Ragged":
        """Those rows, back to back."""
        sizes, starts = self.sizes[index], self.starts[index]
        if sizes.sum() > _LONG_ROW * len(index):
            rows = [
                self.values[start : start + size] for start, size in zip(starts.tolist(), sizes.tolist(), strict=True)
            ]
            return Ragged(np.concatenate(rows), self.shapes[index])
        positions = np.repeat(starts - (np.cumsum(sizes) - sizes), sizes) + np.arange(sizes.sum())
        return Ragged(self.values[positions], self.shapes[index])

    def stack(self, index: Index, padding: Padding | None, buckets: Sequence[int] = ()) -> Array:
        """The rows must agree in shape, except along a padded axis."""
        shape = self.shapes[index].max(axis=0).tolist()
        if padding:
            shape[0] = padding.length or bucket_of(shape[0], buckets)
        width, sizes = math.prod(shape), self.sizes[index]
        if width and (sizes == width).all():
            batch = sliding_window_view(self.values, width)[self.starts[index]]
        else:
            batch = np.full((len(index), width), padding.value if padding else 0, self.values.dtype)
            batch[np.arange(width) < sizes[:, np.newaxis]] = self.select(index).values
        return batch.reshape(len(index), *shape)


# A plain array, with the rows along its first axis, where all rows have one shape.
Tensors = Array | Ragged


@dataclass
class RowSet:
    """The model's inputs for `count` rows. A row in `errors` holds a placeholder and is never run."""

    count: int
    tensors: dict[str, Tensors] = field(default_factory=dict)
    padding: dict[str, Padding] = field(default_factory=dict)
    errors: dict[int, str] = field(default_factory=dict)
    truncated: int = 0

    @classmethod
    def of(cls, rows: Sequence[Row], padding: Mapping[str, Padding]) -> "RowSet":
        return cls(len(rows), {name: Ragged.of([row[name] for row in rows]) for name in rows[0]}, dict(padding))

    def fail(self, rows: Array | Sequence[int], reason: str) -> None:
        """A row keeps the first reason that it is given."""
        for row in rows:
            self.errors.setdefault(int(row), reason)

    def good(self) -> Index:
        every = np.arange(self.count)
        return np.delete(every, list(self.errors)) if self.errors else every

    def row(self, number: int) -> Row:
        rows = {name: t[number] if isinstance(t, Ragged) else t[number, ...] for name, t in self.tensors.items()}
        return {name: array.copy() for name, array in rows.items()}

    def lengths(self, name: str) -> Index:
        """The size of an input's first axis in each row."""
        tensors = self.tensors[name]
        return tensors.shapes[:, 0] if isinstance(tensors, Ragged) else np.full(self.count, tensors.shape[1])

    def take(self, index: Index) -> "RowSet":
        tensors = {name: t.select(index) if isinstance(t, Ragged) else t[index] for name, t in self.tensors.items()}
        return RowSet(len(index), tensors, self.padding)

    def batch(self, index: Index, buckets: Sequence[int] = ()) -> dict[str, Array]:
        """Padded inputs are as long as the first of `buckets` that holds them."""
        is_a_run = index[-1] - index[0] == len(index) - 1 and (np.diff(index) == 1).all()
        rows = slice(index[0], index[-1] + 1) if is_a_run else index
        return {
            name: t.stack(index, self.padding.get(name), buckets) if isinstance(t, Ragged) else _dense(t[rows])
            for name, t in self.tensors.items()
        }
