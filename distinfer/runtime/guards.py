"""Finds rows whose results would be written as plausible values and may be none."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from distinfer.errors import RowFault
from distinfer.program.edits import Tail
from distinfer.runtime.rows import Array, Index, Ragged, Row, RowSet

_MOST_TIMES = 4  # the largest value in the sample
_TINY, _HUGE = 1e-3, 3e4  # towards the ends of what fp16 holds


def input_limits(sample: Sequence[Row], for_floats: bool, for_integers: bool) -> dict[str, tuple[float, float]]:
    """The check vouches only for rows like the sample's, and some backends compute int64 in 32 bits."""
    limits: dict[str, tuple[float, float]] = {}
    for name, first in sample[0].items():
        if for_integers and first.dtype == np.int64:
            limits[name] = 0, np.iinfo(np.int32).max
        elif for_floats and first.dtype.kind == "f":
            seen = [size for row in sample if 0 < (size := float(np.abs(row[name]).max(initial=0))) < np.inf] or [1]
            most = _MOST_TIMES * max(seen)
            limits[name] = min(min(seen) / _MOST_TIMES, _TINY), most if max(seen) > _HUGE else min(most, _HUGE)
    return limits


def beyond(rows: RowSet, index: Index, limits: Mapping[str, tuple[float, float]]) -> Array:
    """Which of the rows have a largest magnitude outside its limits. Zeros alone are within any."""
    outside = np.zeros(len(index), bool)
    for name, (least, most) in limits.items():
        tensors = rows.tensors[name]
        own = tensors.select(index) if isinstance(tensors, Ragged) else Ragged.of_dense(tensors[index])
        if (filled := own.sizes > 0).any():
            largest = np.maximum.reduceat(np.abs(own.values), own.starts[filled])
            outside[filled] |= ~((largest == 0) | ((least <= largest) & (largest <= most)))
    return outside


def batch_is_beyond(batch: Mapping[str, Any], limits: Mapping[str, tuple[float, float]]) -> bool:
    """The same for a whole batch, on any device."""
    sizes = {name: abs(batch[name]).max().item() for name in limits if batch[name].size}
    return any(size and not limits[name][0] <= size <= limits[name][1] for name, size in sizes.items())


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
