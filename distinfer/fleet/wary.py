"""Gets a worker through the sample, though some row in it may crash or hang a feed, a fetch or the model."""

import math
import os
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa

from distinfer.data.codec import RowDecoder, RowEncoder
from distinfer.data.reader import Window
from distinfer.data.screening import Screen, encode_screened
from distinfer.runtime.rows import RowSet

# After each loss in turn, the sample takes only the rows whose number leaves this remainder by this divisor.
_THINNINGS = ((0, 1), (0, 1), (0, 2), (1, 2), (2, 8), (5, 8), (11, 37), (20, 37))
MOST_SETBACKS = len(_THINNINGS)


def sample_screen(setbacks: int) -> Screen | None:
    """A row that is left out here is scored like any other later, and is then found if it is to blame."""
    remainder, divisor = _THINNINGS[setbacks]
    if divisor == 1:
        return None
    reason = f"a worker was lost {setbacks} times while it tried them"
    return lambda place: None if (zlib.crc32(os.fsencode(place[0])) + place[1]) % divisor == remainder else reason


class _Timed:
    _began, longest_seconds = math.inf, 0.0

    @property
    def busy_seconds(self) -> float:
        return time.monotonic() - self._began

    @contextmanager
    def _timing(self) -> Iterator[None]:
        self._began = time.monotonic()
        try:
            yield
        finally:
            self._began, self.longest_seconds = math.inf, max(self.longest_seconds, self.busy_seconds)


class WaryEncoder(RowEncoder, _Timed):
    screen: Screen | None = None

    def __call__(self, window: Window) -> RowSet:
        with self._timing():
            return encode_screened(super().__call__, window, self.screen)


class WaryDecoder(RowDecoder, _Timed):
    def __call__(self, *arguments: Any, **options: Any) -> pa.Table:
        with self._timing():
            return super().__call__(*arguments, **options)
