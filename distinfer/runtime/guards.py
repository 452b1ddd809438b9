"""Refuses results that would be written as plausible values and are none."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from distinfer.errors import RowFault
from distinfer.program.edits import Tail
from distinfer.runtime.rows import Array


def require_meaningful(outputs: Mapping[str, Array], tails: Sequence[Tail], precision: str) -> None:
    for tail in tails:
        first = outputs[next(iter(tail.guards))][:, 0] if tail.guards else outputs[tail.value]
        if precision != "fp32" and first.dtype.kind == "f" and not np.isfinite(first).all():
            raise RowFault(f"the result is not finite in {precision}; fp32 may hold it")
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
