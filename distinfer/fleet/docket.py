"""The shards that wait for a replica, and what is held against each."""

from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import replace

from distinfer.data.shards import Shard
from distinfer.errors import JobFailed
from distinfer.fleet.inquest import Inquest
from distinfer.fleet.watch import Deadlines

MOST_LOSSES = 4
_CRASHES_BEFORE_AN_INQUEST = 2


class Docket:
    def __init__(self, shards: Sequence[Shard], deadlines: Deadlines, may_fail: int) -> None:
        self.waiting, self._deadlines, self._may_fail = deque(shards), deadlines, may_fail
        self._losses: Counter[str] = Counter()  # by shard, since a row of it was last found guilty
        self._crashes: Counter[str] = Counter()  # those of them that a row may have caused
        self._inquests: dict[str, Inquest] = {}
        self._latest_good: Shard | None = None
        self._condemned = 0

    def is_suspect(self, key: str) -> bool:
        return key in self._losses

    def trial(self, key: str) -> Shard | None:
        """The rows to try next, if the shard is under an inquest."""
        return self._inquests[key].trial if key in self._inquests else None

    def passed(self, shard: Shard) -> None:
        if self.is_suspect(shard.key):
            self._deadlines.tighten()
        if not (shard.earlier or shard.condemned):
            self._latest_good = shard

    def lost(self, shard: Shard, cause: str, may_be_a_row: bool) -> None:
        self._losses[shard.key] += 1
        if self._losses[shard.key] >= MOST_LOSSES:
            first = shard.segments[0]
            rows = f"the {shard.rows:,} rows from row {first.start:,} of {first.file.stamp.path}"
            raise JobFailed(f"a worker was lost {MOST_LOSSES} times on {rows}, and no row is to blame; last: {cause}")
        if may_be_a_row and shard.key not in self._inquests:
            self._crashes[shard.key] += 1
            if self._crashes[shard.key] == _CRASHES_BEFORE_AN_INQUEST:
                good = self._latest_good and replace(self._latest_good, segments=(*self._latest_good.within([(0, 1)]),))
                self._inquests[shard.key] = Inquest(shard, good)
                self._deadlines.tighten()

    def tried(self, shard: Shard, loss: str | None) -> Shard:
        """Takes the outcome of its trial, and returns the shard with the rows that are found guilty."""
        inquest, key = self._inquests[shard.key], shard.key
        inquest.record(loss)
        self._deadlines.tighten()  # a row alone gets no more time than usual
        if len(inquest.shard.condemned) > len(shard.condemned):
            self._losses[key] = self._crashes[key] = 1
            self._condemned += 1
            if self._condemned > self._may_fail:  # each costs new workers, so the commit is too long to wait for
                (path, row), reason = inquest.shard.condemned[-1]
                raise JobFailed(
                    f"row {row:,} of {path} failed, and max_failed allows {self._may_fail:,}: {reason}. "
                    "Mend the input or raise max_failed, and submit again"
                )
        if inquest.trial is None:
            del self._inquests[key]
            for _ in range(self._losses[key]):  # the shard may only be slow
                self._deadlines.relax()
        return inquest.shard
