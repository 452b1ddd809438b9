"""Keeps chosen rows away from the feeds and the model, since they may take the worker down."""

from collections.abc import Callable
from itertools import groupby

from distinfer.data.reader import Window
from distinfer.data.shards import Place
from distinfer.runtime.rows import RowSet

Screen = Callable[[Place], str | None]  # the reason for which a row fails untried, if it does


def encode_screened(encode: Callable[[Window], RowSet], window: Window, screen: Screen | None) -> RowSet:
    """Another row stands in for each that is kept away, so all keep their numbers."""
    reasons = list(map(screen, window.places())) if screen else []
    if not any(reasons):
        return encode(window)
    if all(reasons):
        rows = RowSet(window.count)
    else:
        stand_in, pieces, start = window.slice(reasons.index(None), 1), [], 0
        for is_kept_away, run in groupby(reasons, bool):
            count = len(list(run))
            pieces += [stand_in] * count if is_kept_away else [window.slice(start, count)]
            start += count
        rows = encode(Window.joined(pieces))
    rows.errors |= {number: reason for number, reason in enumerate(reasons) if reason}
    return rows
