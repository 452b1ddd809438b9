"""Refuses results that would be written as plausible values and are none."""

from collections.abc import Mapping, Sequence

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
            to_float = cast is not None and cast.startswith("float")
            if not to_float and np.isnan(total).any():
                raise RowFault(f"the scores of '{tail.name}' hold a NaN")
            if cast not in (None, "bool"):
                limits = np.finfo(cast) if to_float else np.iinfo(cast)
                beyond = (least < float(limits.min), greatest > float(limits.max))
                # An infinity is a float like any other.
                if any(
                    (over & (np.isfinite(end) | (not to_float))).any()
                    for over, end in zip(beyond, (least, greatest), strict=True)
                ):
                    raise RowFault(f"'{tail.name}' has a value that {cast} cannot hold")
