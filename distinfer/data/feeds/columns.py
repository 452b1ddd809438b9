"""Feeds numbers, strings, lists and Arrow tensors as they are."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distinfer.data.arrays import is_list, is_text, nulls_of, plain, values_of
from distinfer.data.feeds.base import Encoder, Feed, Workshop
from distinfer.data.feeds.conform import add_mask, conform, converted, padding_for, rows_holding, typed_values
from distinfer.data.reader import Window
from distinfer.program.signature import TensorSpec
from distinfer.runtime.rows import Array, Ragged, RowSet


@dataclass(frozen=True)
class OneColumn(Feed):
    to: TensorSpec
    fill: Any = None
    pad: Any = None
    masks: tuple[TensorSpec, ...] = ()

    def open(self, workshop: Workshop) -> Encoder:
        return self._encode

    def _encode(self, window: Window, rows: RowSet) -> None:
        name, source = self.to.name, f"the column '{self.columns[0]}'"
        if self.pad is not None:
            rows.padding[name] = padding_for(self.to, self.pad)
        conform(read_tensors(window.column(self.columns[0]), self.to, self.fill, rows, source), self.to, rows, source)
        for mask in self.masks:
            add_mask(mask, name, rows)


def read_tensors(column: pa.Array, spec: TensorSpec, fill: Any, rows: RowSet, source: str) -> Ragged:
    """Fails the rows that are null or not rectangular."""
    kind, array, count = column.type, plain(column), len(column)
    null_rows = nulls_of(array) if is_list(array.type) else np.zeros(count, bool)
    counts = np.ones(count, np.int64)  # how many entries each row has at this depth
    axes: list[Array] = []
    while is_list(array.type):
        owners = np.repeat(np.arange(count), counts)
        lengths = values_of(pc.list_value_length(array)).astype(np.int64)
        if axes and array.null_count:
            rows.fail(owners[nulls_of(array)], f"{source} holds a null list")
        axes.append(size := np.zeros(count, np.int64))
        size[owners] = lengths
        rows.fail(owners[lengths != size[owners]], f"{source} holds lists of unequal length")
        counts, array = np.bincount(owners, lengths, count).astype(np.int64), plain(array.flatten())

    shapes = np.stack(axes, axis=1) if axes else np.zeros((count, 0), np.int64)
    flat = Ragged(values_of(array), counts[:, np.newaxis])
    values, starts = typed_values(flat, spec, rows, source), flat.starts
    if is_text(array.type):
        rows.fail(rows_holding(flat, np.array([isinstance(v, bytes) for v in values])), f"{source} is not valid UTF-8")
    if array.null_count and fill is None:
        rows.fail(rows_holding(flat, nulls_of(array)), f"{source} {'holds a null' if axes else 'is null'}")
    elif array.null_count:
        values = np.where(nulls_of(array), np.array(fill, spec.dtype), values)
    shapes[shapes.prod(axis=1) != counts] = 0
    ragged = Ragged(values, shapes, starts)
    if isinstance(kind, pa.FixedShapeTensorType):
        ragged = _in_logical_order(ragged, kind, ~null_rows)
    if null_rows.any() and fill is not None and spec.row_shape and None not in spec.row_shape:
        return _with_filled_rows(ragged, null_rows, fill, spec)
    rows.fail(np.flatnonzero(null_rows), f"{source} is null")
    return ragged if (ragged.sizes == counts).all() else ragged.select(np.arange(count))


def _in_logical_order(ragged: Ragged, kind: pa.FixedShapeTensorType, present: Array) -> Ragged:
    order = [0, *(axis + 1 for axis in kind.permutation or range(len(kind.shape)))]
    tensors = ragged.values.reshape(-1, *kind.shape).transpose(order)
    return Ragged(tensors.ravel(), present[:, np.newaxis] * np.array(tensors.shape[1:], np.int64))


def _with_filled_rows(ragged: Ragged, null_rows: Array, fill: Any, spec: TensorSpec) -> Ragged:
    wanted, depth = [size or 0 for size in spec.row_shape or ()], ragged.shapes.shape[1]
    forms = (wanted, [size for size in wanted if size != 1], [1] * (depth - 1) + [math.prod(wanted)])
    values = np.concatenate([ragged.values, np.full(math.prod(wanted), fill, spec.dtype)])
    shapes, starts = ragged.shapes.copy(), np.where(null_rows, len(ragged.values), ragged.starts)
    shapes[null_rows] = next(form for form in forms if len(form) == depth)
    return Ragged(values, shapes, starts).select(np.arange(len(ragged)))


@dataclass(frozen=True)
class SideBySide(Feed):
    to: TensorSpec
    fill: Any = None

    def open(self, workshop: Workshop) -> Encoder:
        return self._encode

    def _encode(self, window: Window, rows: RowSet) -> None:
        # Filled column by column, and turned round one batch at a time, while that is in the cache.
        # The odd stride keeps the columns from competing for the same cache lines.
        matrix = np.empty((len(self.columns), rows.count + 48), self.to.dtype)[:, : rows.count]
        for target, name in zip(matrix, self.columns, strict=True):
            for start, piece in window.pieces(name):
                self._copy(name, plain(piece), target[start : start + len(piece)], start, rows)
        rows.tensors[self.to.name] = matrix.T.reshape(rows.count, *(size or -1 for size in self.to.row_shape or [None]))

    def _copy(self, name: str, array: pa.Array, target: Array, start: int, rows: RowSet) -> None:
        target[:], lost = converted(values_of(array), self.to.dtype)
        if lost is not None:
            rows.fail(start + np.flatnonzero(lost), f"the column '{name}' has a value that {self.to.dtype} cannot hold")
        if array.null_count and self.fill is None:
            rows.fail(start + np.flatnonzero(nulls_of(array)), f"the column '{name}' is null")
        elif array.null_count:
            target[nulls_of(array)] = self.fill
