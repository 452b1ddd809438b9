"""Finds the rows of a shard that take a worker down, by trying ever fewer of them at a time."""

from collections.abc import Generator
from dataclasses import replace

from distinfer.data.shards import Shard

_PIECES = 1024  # a piece that passes costs two calls, and one that does not a new worker
# Yields rows to try, and is sent why the worker was lost on them, or None. Returns whether it found a guilty row.
_Search = Generator[Shard, str | None, bool]


class Inquest:
    """A row is guilty if it takes down two workers in turn when it is tried alone, and a good row then does not."""

    def __init__(self, shard: Shard, good: Shard | None) -> None:
        """`good` holds rows that a worker has come through, if any has."""
        self.shard, self._good = shard, good  # the shard gains the rows that are found guilty
        self._search = self._sweep(0, shard.rows)
        self.trial: Shard | None = next(self._search)  # None once it is over

    def record(self, loss: str | None) -> None:
        try:
            self.trial = self._search.send(loss)
        except StopIteration:
            self.trial = None

    def _sweep(self, start: int, stop: int) -> _Search:
        step, found = -(-(stop - start) // _PIECES), False
        for first in range(start, stop, step):
            last = min(first + step, stop)
            piece = replace(self.shard, segments=tuple(self.shard.within([(first, last)])))
            if (yield piece) is None:
                self._good = piece
            elif (yield from self._confirm(piece) if piece.rows == 1 else self._sweep(first, last)):
                found = True
            else:
                break  # the loss was no row's doing
        return found

    def _confirm(self, row: Shard) -> _Search:
        if (loss := (yield row)) is None or (self._good and (yield self._good) is not None):
            return False
        (segment,) = row.segments
        verdict = (segment.file.stamp.path, segment.start), f"this row takes down its worker: {loss}"
        self.shard = replace(self.shard, condemned=(*self.shard.condemned, verdict))
        return True
