"""Measures how fast a loaded model scores typical rows, and which size of batch it likes best."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np

from distinfer.runtime.batching import BatchRules, cut_batches, token_counts
from distinfer.runtime.rows import Index, RowSet

Score = Callable[[RowSet, Index], object]
_FEWEST_BATCHES = 64  # a shorter job is over before a measurement could pay
_SHARE_FOR_EACH = 0.005  # of the job's time, for one measurement
_SHORTEST_SECONDS, _LONGEST_SECONDS = 0.03, 0.4
_CLEAR_GAIN = 1.07  # less may be noise
_MOST_STEPS = 3


@dataclass(frozen=True)
class Timing:
    rules: BatchRules | None  # where the size of batches is ours to choose
    rows_per_second: float


@dataclass(frozen=True)
class Tuner:
    """`rows` are some of the job's own. Called without `most_rows`, it leaves the size of batches as it is."""

    rows: RowSet
    job_rows: int
    lanes: int
    scorer_for: Callable[[BatchRules], Score]
    warm_runs: int = 1

    def __call__(self, rules: BatchRules, most_rows: int | None, may_grow: bool) -> Timing | None:
        typical, length, share = self._typical(rules)
        if self.job_rows < _FEWEST_BATCHES * rules.rows_at(length):
            return None

        def timed(own: BatchRules, seconds: float) -> Timing:
            return Timing(own, self._rate(own, typical, own.rows_at(length), seconds) * share)

        best = timed(rules, 0)
        if (
            seconds := min(_LONGEST_SECONDS, _SHARE_FOR_EACH * self.job_rows / best.rows_per_second)
        ) < _SHORTEST_SECONDS:
            return best
        best, chosen = timed(rules, seconds), rules
        for factor in (2.0, 0.5)[not may_grow :] if most_rows else ():
            for _ in range(_MOST_STEPS):
                other = _scaled(chosen, factor)
                if other.rows_at(length) == chosen.rows_at(length) or other.rows_at(length) > (most_rows or 0):
                    break
                if (timing := timed(other, seconds)).rows_per_second < _CLEAR_GAIN * best.rows_per_second:
                    break
                best, chosen = timing, other
            if chosen != rules:
                break
        return best

    def _typical(self, rules: BatchRules) -> tuple[Index, int, float]:
        """Rows that can share a batch, around the middle token; their length; and how many mean rows one is worth."""
        tokens = np.maximum(token_counts(self.rows, rules.sequences), 1)
        groups = list(cut_batches(self.rows, replace(rules, most_rows=self.rows.count, tokens=None, buckets=())))
        totals = np.cumsum([tokens[group].sum() for group in groups])
        typical = groups[int(np.searchsorted(totals, totals[-1] / 2))]
        return typical, int(tokens[typical].max()), float(tokens[typical].mean() / tokens[self.rows.good()].mean())

    def _rate(self, rules: BatchRules, typical: Index, size: int, seconds: float) -> float:
        score, pool = self.scorer_for(rules), self.rows.take(np.resize(typical, size))
        batch = np.arange(size)

        def keep_busy(seconds: float, fewest: int) -> float:
            started, done = time.perf_counter(), 0
            while done < fewest or time.perf_counter() - started < seconds:
                score(pool, batch)
                done += 1
            return done * size / (time.perf_counter() - started)

        with ThreadPoolExecutor(self.lanes, "tune") as threads:
            list(threads.map(keep_busy, [0] * self.lanes, [self.warm_runs] * self.lanes))
            return sum(threads.map(keep_busy, [seconds] * self.lanes, [1] * self.lanes))


def _scaled(rules: BatchRules, factor: float) -> BatchRules:
    if rules.tokens:
        return replace(rules, tokens=int(rules.tokens * factor))
    return replace(rules, most_rows=max(rules.fewest_rows, int(rules.most_rows * factor)))
