"""Finds rows whose results would be written as plausible values and may be none."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from distinfer.errors import RowFault
from distinfer.program.edits import Tail
from distinfer.runtime.rows import Array, Index, Ragged, Row, RowSet

_MOST_TIMES = 4  # the largest value in the sample
_TINY, _LARGEST_HALF = 1e-3, 65504.0
Limits = dict[str, tuple[float, float]]  # by input: for the largest magnitude in a row


def input_limits(sample: Sequence[Row], quantities: Collection[str], is_low: bool, narrows_integers: bool) -> Limits:
    """The check vouches only for rows like the sample's. Even in fp32, some backends take a NaN for zero."""
    limits: Limits = {}
    for name, first in sample[0].items():
        least, most = 0.0, float("inf")
        if is_low and name in quantities and first.dtype.itemsize > 1:
            seen = [float(size) for row in sample if 0 < (size := _magnitudes(row[name]).max(initial=0)) < np.inf] or [
                1
            ]
            least, most = min(min(seen) / _MOST_TIMES, _TINY), _MOST_TIMES * max(seen)
            most = most if max(seen) > _LARGEST_HALF else min(most, _LARGEST_HALF)
        if narrows_integers and first.dtype == np.int64:
            most = min(most, np.iinfo(np.int32).max)
        if most < np.inf or first.dtype.kind == "f":
            limits[name] = float(least), min(most, float(np.finfo(np.float32).max))
    return limits


def _magnitudes(values: Any) -> Any:
    return abs(values if values.dtype == np.float32 else values.astype(np.float64))


def _outside(largest: Any, least: float, most: float) -> Any:
    """Zeros alone are within any limits, and a NaN within none."""
    return ~((largest == 0) | ((least <= largest) & (largest <= most)))


def beyond(rows: RowSet, index: Index, limits: Limits) -> Array:
    outside = np.zeros(len(index), bool)
    for name, bounds in limits.items():
        tensors = rows.tensors[name]
        own = tensors.select(index) if isinstance(tensors, Ragged) else Ragged.of_dense(tensors[index])
        if (filled := own.sizes > 0).any():
            outside[filled] |= _outside(np.maximum.reduceat(_magnitudes(own.values), own.starts[filled]), *bounds)
    return outside


def any_beyond(batch: Mapping[str, Any], limits: Limits) -> bool:
    """For a whole batch, on any device."""
    rows = {name: batch[name].reshape(*batch[name].shape[:1] or (1,), -1) for name in limits if batch[name].size}
    return any(_outside(_magnitudes(own).max(1), *limits[name]).any().item() for name, own in rows.items())


def finite_rows(outputs: Mapping[str, Array], tails: Sequence[Tail]) -> Array | None:
    """None where all are."""
    shown = [outputs[next(iter(tail.guards))][:, 0] if tail.guards else outputs[tail.value] for tail in tails]
    finite = [np.isfinite(array) for array in shown if array.dtype.kind == "f"]
    if all(array.all() for array in finite):
        return None
    return np.asarray(np.all([array.reshape(len(array), -1).all(axis=1) for array in finite], axis=0))


def require_meaningful(outputs: Mapping[str, Array], tails: Sequence[Tail]) -> None:
    for tail in tails:
        for name, cast in tail.guards.items():
            total, least, greatest = outputs[name].astype(np.float64).T
            if not (cast or "").startswith("float") and np.isnan(total).any():
                raise RowFault(f"the scores of '{tail.name}' hold a NaN")
            if cast and not _holds(np.dtype(cast), least, greatest):
                raise RowFault(f"'{tail.name}' has a value that {cast} cannot hold")


def _holds(kind: np.dtype[Any], least: Array, greatest: Array) -> bool:
    if kind.kind == "f":  # to which an infinity is a value like any other
        ends = np.concatenate([least, greatest])
        return not (np.abs(ends[np.isfinite(ends)]) > float(np.finfo(kind).max)).any()
    return kind.kind == "b" or not ((least < np.iinfo(kind).min) | (greatest > np.iinfo(kind).max)).any()
