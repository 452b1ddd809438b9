"""Fits values to a model input's type and shape. A row that does not fit fails; nothing wraps or is cut."""

import math
from typing import Any

import numpy as np

from distinfer.program.signature import TensorSpec
from distinfer.runtime.rows import Array, Padding, Ragged, RowSet


def converted(values: Array, dtype: str | None) -> tuple[Array, Array | None]:
    """Returns the values in that type, and which of them it cannot hold. Rounding a float is no loss."""
    target = np.dtype(dtype or values.dtype)
    if values.dtype == target or target.kind == "O":
        return values.astype(target, copy=False), None
    if values.dtype.kind == "O" and target.kind in "iu":  # decimals, which a float would round
        limits = np.iinfo(target)
        lost = np.array([not limits.min <= value <= limits.max or value != int(value) for value in values], bool)
        return np.where(lost, 0, values).astype(target), lost
    values = values.astype(np.float64) if values.dtype.kind == "O" else values
    with np.errstate(over="ignore", invalid="ignore"):
        result = values.astype(target)
    if target.kind in "iub":
        lost = (result != values) | ((result < 0) != (values < 0))
    else:
        lost = ~np.isfinite(result) & np.isfinite(values)
    return result, lost if lost.any() else None


def rows_holding(ragged: Ragged, marked: Array) -> Array:
    """The rows to which the marked values belong."""
    return np.unique(np.searchsorted(ragged.starts + ragged.sizes, np.flatnonzero(marked), side="right"))


def padding_for(spec: TensorSpec, value: Any) -> Padding:
    return Padding(value, spec.row_shape[0] if spec.row_shape else None)


def add_mask(mask: TensorSpec, padded: str, rows: RowSet) -> None:
    lengths = rows.lengths(padded)
    rows.tensors[mask.name] = Ragged(np.ones(lengths.sum(), mask.dtype), lengths[:, np.newaxis])
    rows.padding[mask.name] = Padding(0, rows.padding[padded].length, padded)


def typed_values(ragged: Ragged, spec: TensorSpec, rows: RowSet, source: str) -> Array:
    values, lost = converted(ragged.values, spec.dtype)
    if lost is not None:
        rows.fail(rows_holding(ragged, lost), f"{source} has a value that {spec.dtype} cannot hold")
    return values


def conform(ragged: Ragged, spec: TensorSpec, rows: RowSet, source: str) -> None:
    """Adds the input to `rows`, as a plain array where the model leaves a row no choice of shape."""
    values = typed_values(ragged, spec, rows, source)
    wanted, padding = spec.row_shape, rows.padding.get(spec.name)
    if wanted is None:
        rows.tensors[spec.name] = Ragged(values, ragged.shapes, ragged.starts)
        return

    free = (None, *wanted[1:]) if padding else wanted
    shapes, fits = _reshaped(ragged, free)
    if padding and padding.length:
        fits &= shapes[:, 0] <= padding.length
    for row in np.flatnonzero(~fits).tolist():
        rows.fail(
            [row], f"{source} has the shape {ragged.shapes[row].tolist()}, but '{spec.name}' is {spec}, rows first"
        )
    if None in free:
        rows.tensors[spec.name] = Ragged(values, shapes * fits[:, np.newaxis], ragged.starts)
    elif fits.all():
        rows.tensors[spec.name] = values.reshape(len(ragged), *shapes[0])
    else:
        dense = rows.tensors[spec.name] = np.zeros((len(ragged), *shapes[0]), values.dtype)
        dense[fits] = Ragged(values, shapes, ragged.starts).select(np.flatnonzero(fits)).values.reshape(-1, *shapes[0])


def _reshaped(ragged: Ragged, wanted: tuple[int | None, ...]) -> tuple[Array, Array]:
    """Each row's shape as the model takes it, and whether the row fits."""
    given, count = ragged.shapes, len(ragged)
    shapes = np.tile(np.array([size or 1 for size in wanted], np.int64), (count, 1))
    free = [axis for axis, size in enumerate(wanted) if size is None]
    # The model may have axes of size 1 that the column does not, such as one channel.
    axes = [axis for axis, size in enumerate(wanted) if size != 1 or given.shape[1] == len(wanted)]
    if given.shape[1] == len(axes) and axes:
        shapes[:, free] = given[:, [axes.index(axis) for axis in free]]
        # An empty list says nothing of what it would hold.
        return shapes, (shapes[:, axes] == given).all(axis=1) | ((given[:, 0] == 0) & (shapes[:, axes[0]] == 0))
    if given.shape[1] <= 1 and len(free) <= 1:  # a flat list fills the shape in row-major order
        shapes[:, free] = (ragged.sizes // math.prod(size or 1 for size in wanted))[:, np.newaxis]
        return shapes, shapes.prod(axis=1) == ragged.sizes
    return shapes, np.zeros(count, bool)
