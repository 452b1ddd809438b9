"""Scores batches on a fast form of the model, and gives the plain one every row that the fast one may get wrong."""

import math
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import numpy as np

from distinfer.errors import Alarm, JobFailed, RowFault, TooLarge
from distinfer.program.edits import Edits
from distinfer.runtime.batching import BatchRules, token_counts
from distinfer.runtime.check import Comparison, compare
from distinfer.runtime.guards import Limits, beyond, finite_rows, require_meaningful
from distinfer.runtime.predictor import Model
from distinfer.runtime.rows import Array, Index, RowSet
from distinfer.runtime.scoring import Layout, Outcome, isolate, run_batch, split_rows
from distinfer.runtime.tally import Tally

T = TypeVar("T")
Outputs = dict[str, Array]
_SPOT_SHARE = 0.02  # of one lane's time
_FIRST_SPOT_SECONDS = 0.25  # where a row takes longer than this, the first spot check waits its turn too
_SPOT_MARGIN = 2.0  # times the tolerance: more ends the trust in a precision


@dataclass(frozen=True)
class Safeguards:
    """For a plan that is not the plain model."""

    precision: str
    limits: Limits
    tolerances: dict[str, float]
    scales: dict[str, float]  # the RMS norm of each fetch in the sample
    row_seconds: float  # that the plain model takes
    expects_finite: bool  # or else infinities are among the model's usual results
    on_gpu: bool
    may_give_up: bool  # whether the rest of the job may run in fp32


class BatchScorer:
    """Several threads may call it at once. Whether a row fails is the plain model's to say."""

    def __init__(
        self,
        model: Model,
        rules: BatchRules,
        edits: Edits,
        layouts: dict[str, Layout],
        safeguards: Safeguards | None,
        spot_checks: bool = False,
    ) -> None:
        self._model, self._rules, self._edits, self._layouts, self._guards = model, rules, edits, layouts, safeguards
        self._downloaded, self._lock, self._tally = edits.downloaded, threading.Lock(), Tally()
        self._most_cost = math.inf  # in rows times tokens; halves when memory runs out
        self._has_given_up, self._next_spot = False, math.inf
        if spot_checks and safeguards:
            wait = safeguards.row_seconds / _SPOT_SHARE if safeguards.row_seconds > _FIRST_SPOT_SECONDS else 0
            self._next_spot, self._random = time.monotonic() + wait, np.random.default_rng(0)

    def take_tally(self) -> Tally:
        with self._lock:
            tally, self._tally = self._tally, Tally()
        return tally

    def _count(self, tally: Tally) -> None:
        with self._lock:
            self._tally.add(tally)

    def __call__(self, rows: RowSet, index: Index) -> Outcome[Outputs]:
        if self._guards is None:
            return self._isolate(partial(self._plainly, rows), rows, index)
        doubtful = np.full(len(index), True) if self._has_given_up else beyond(rows, index, self._guards.limits)
        outcome = Outcome[Outputs]()
        quick = self._isolate(partial(self._quickly, rows), rows, index[~doubtful])
        outcome.pieces = [trusted for _, trusted in quick.pieces if len(trusted[0])]
        if len(rest := np.setdiff1d(index, np.concatenate([index[:0], *(own for own, _ in outcome.pieces)]))):
            again = self._isolate(partial(self._plainly, rows), rows, rest)
            outcome = Outcome(outcome.pieces + again.pieces, again.errors)
            self._count(Tally(rescored=len(rest) - len(again.errors)))
        return outcome

    def _isolate(self, work: Callable[[Index], T], rows: RowSet, index: Index) -> Outcome[T]:
        def within_memory(own: Index) -> T:
            if len(own) > 1 and self._most_cost < math.inf and cost_of(own) > self._most_cost:
                raise TooLarge
            try:
                return work(own)
            except (TooLarge, MemoryError) as error:
                if len(own) <= self._rules.fewest_rows:
                    raise JobFailed(f"out of memory even for the smallest batch: {error}") from None
                self._most_cost = min(self._most_cost, cost_of(own) // 2 + cost_of(own[:1]))
                self._count(Tally(notes=("a batch did not fit in memory, so batches were made smaller",)))
                raise TooLarge from None

        def cost_of(own: Index) -> int:
            return len(own) * max(1, int(token_counts(rows, self._rules.sequences)[own].max()))

        return isolate(within_memory, index)

    def _plainly(self, rows: RowSet, index: Index, outputs: tuple[str, ...] | None = None) -> Outputs:
        run = partial(self._model.run, outputs=outputs or self._downloaded, plain=self._guards is not None)
        results = run_batch(run, rows, index, replace(self._rules, buckets=()) if self._guards else self._rules)
        require_meaningful(results, self._edits.tails)
        return results

    def _quickly(self, rows: RowSet, index: Index) -> tuple[Index, Outputs]:
        """The rows whose results can be trusted, and those results."""
        assert self._guards is not None
        with self._lock:
            if is_spot := time.monotonic() >= self._next_spot:
                self._next_spot = math.inf
        wanted, pause = tuple(self._layouts) if is_spot else self._downloaded, 0.0
        try:
            outputs = run_batch(partial(self._model.run, outputs=wanted), rows, index, self._rules)
            good = finite_rows(outputs, self._edits.tails) if self._guards.expects_finite else None
            index, outputs = (index, outputs) if good is None else _kept(index, outputs, good)
            require_meaningful(outputs, self._edits.tails)
            if is_spot and len(index):
                started = time.monotonic()
                is_right = self._spot_check(rows, index, outputs)
                pause = max(time.monotonic() - started, 0.01) / _SPOT_SHARE
                return (index, outputs) if is_right else (index[:0], {})
            return index, outputs
        except Alarm:
            if self._guards.on_gpu:  # where halving is much cheaper than the CPU
                raise
            return index[:0], {}
        finally:
            if is_spot:
                self._next_spot = time.monotonic() + pause

    def _spot_check(self, rows: RowSet, index: Index, outputs: Outputs) -> bool:
        assert self._guards is not None
        guards, place = self._guards, self._random.integers(len(index), size=1)
        one, first = rows.take(index[place]), np.zeros(1, np.int64)
        try:
            plain = self._plainly(one, first, tuple(self._layouts))
        except RowFault:
            return False
        pair = (_kept(index, outputs, place)[1], plain)
        actual, expected = (split_rows([(first, found)], self._layouts, one) for found in pair)
        comparisons = compare(actual, expected, self._edits.tails, guards.tolerances, guards.scales)
        self._count(Tally(spot_checks=1, worst_spot_error=max(comparison.error for comparison in comparisons)))
        if missed := [comparison for comparison in comparisons if not comparison.passed]:
            self._on_miss(missed)
        return not missed

    def _on_miss(self, missed: Sequence[Comparison]) -> None:
        assert self._guards is not None
        found = f"a spot check of {self._guards.precision} found {'; '.join(map(str, missed))}"
        if all(comparison.error <= _SPOT_MARGIN * comparison.tolerance for comparison in missed):
            self._count(
                Tally(notes=("a spot check found a row just past the tolerance; its batch was scored in fp32",))
            )
        elif self._guards.may_give_up:
            self._has_given_up = True
            self._count(Tally(notes=(f"{found}; rows before it may be off as much, and the rest is scored in fp32",)))
        else:
            raise JobFailed(
                f"{found}. Rows that are written may be off as much: raise 'tolerance' and submit again to go on, "
                "or start afresh with --overwrite and another precision or backend"
            )


def _kept(index: Index, outputs: Outputs, which: Array) -> tuple[Index, Outputs]:
    return index[which], {name: array[which] for name, array in outputs.items()}
