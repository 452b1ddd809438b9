"""The work that one worker does for all of its kind: check a plan on a sample of the rows, and time it."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa

from distinfer.backends import devices
from distinfer.cache import digest
from distinfer.data.binding import ERROR_COLUMN
from distinfer.data.codec import RowDecoder, RowEncoder
from distinfer.data.dataset import InputFile
from distinfer.data.output.writers import open_part
from distinfer.data.sampling import draw_sample
from distinfer.errors import Alarm, Refused, RowFault, TooLarge, one_line
from distinfer.fleet.drafter import Drafter
from distinfer.fleet.order import Draft, LoadReport, Verdict, WorkOrder
from distinfer.memo import recall, remembered
from distinfer.runtime.batch_scorer import BatchScorer, Outputs
from distinfer.runtime.batching import BatchRules, Mode, cut_batches
from distinfer.runtime.check import Comparison, compare
from distinfer.runtime.machine import Machine
from distinfer.runtime.predictor import Model
from distinfer.runtime.rows import Index, Row, RowSet
from distinfer.runtime.scoring import isolate, run_batch, split_rows
from distinfer.runtime.tuning import Timing, Tuner
from distinfer.runtime.variant import Variant

_TRIAL_ROWS = 4
_TRIAL_ROWS_FOR_PYTHON = 64  # the step's own results decide the column's type


class Examiner:
    """Drafts and verdicts are cached, so a job that has run before scores no reference and loads no rival."""

    def __init__(self, order: WorkOrder, machine: Machine, encode: RowEncoder, files: Sequence[InputFile]) -> None:
        self._order, self._machine, self._binding, self._encode = order, machine, order.binding, encode
        self._rows = sum(file.rows for file in files)
        self._drawn = draw_sample(order.binding, files, encode, order.job.max_failed.allowed(self._rows))
        self._drafter = Drafter(order, machine, self._drawn)
        self.draft = self._drafter.draft
        self._started = 0.0

    def _verdict_key(self, variant: Variant) -> str:
        """A job four times as long may spend more on its timing."""
        machine = [devices.cpu_kind(), self._machine.cores]
        return digest("verdict", self._drafter.key(variant), machine, self._rows.bit_length() // 2)

    def recall(self, variant: Variant) -> Verdict | None:
        """Also starts the clock for `judge`."""
        self._started = time.perf_counter() - self._drafter.reference_seconds
        return recall(self._machine.cache, self._verdict_key(variant), Verdict)

    def judge(self, variant: Variant, draft: Draft, loaded: Sequence[LoadReport], model: Model) -> Verdict:
        def find() -> Verdict:
            comparisons = self._check(draft, loaded, model)
            timing = self._time(draft, model) if _passed(comparisons) else None
            return Verdict(comparisons, timing, time.perf_counter() - self._drafter.reference_seconds - self._started)

        def will_hold(verdict: Verdict) -> bool:
            """A build may fail for want of memory, and a precision that the user names is given another chance."""
            is_as_planned = not any(report.notes for report in loaded)
            return is_as_planned and (_passed(verdict.comparisons) or self._order.job.precision == "auto")

        return remembered(self._machine.cache, self._verdict_key(variant), Verdict, find, will_hold)

    def require_pass(self, draft: Draft, loaded: Sequence[LoadReport], model: Model) -> None:
        """A remembered verdict does not vouch for partitions that went to other backends this time."""
        if not _passed(comparisons := self._check(draft, loaded, model)):
            raise Refused(f"{draft.variant} failed the check: {'; '.join(map(str, comparisons))}", ("precision",))

    def _check(self, draft: Draft, loaded: Sequence[LoadReport], model: Model) -> tuple[Comparison, ...]:
        """Scores the sample as the job will, and compares. Only a pass is remembered."""

        def check() -> tuple[Comparison, ...]:
            reference = self._drafter.study.reference
            actual = self._scored(RowSet.of(reference.sample.rows, self._drawn.sample.padding), draft, model)
            return self._compare(actual, reference.expected, draft)

        backends = [[part.backend for part in report.plan.partitions] for report in loaded]
        key = digest("check", draft.key, backends, devices.cpu_kind())
        return remembered(self._machine.cache, key, tuple[Comparison, ...], check, _passed)

    def _compare(self, actual: Sequence[Row], expected: Sequence[Row], draft: Draft) -> tuple[Comparison, ...]:
        guards = draft.safeguards
        tolerances = guards.tolerances if guards else self._drafter.study.tolerances(draft.variant)
        return tuple(compare(actual, expected, self._binding.edits.tails, tolerances))

    def _scored(self, rows: RowSet, draft: Draft, model: Model) -> list[Row]:
        """A row that sounds the alarm goes to the plain model, as it will in the job. No other is rescued."""
        alarmed = []

        def run(index: Index) -> Outputs:
            try:
                return run_batch(model.run, rows, index, draft.rules)
            except Alarm:
                if len(index) > 1:
                    raise
                alarmed.append(index)
                return run_batch(lambda inputs: model.run(inputs, plain=True), rows, index, draft.rules)
            except TooLarge as error:
                raise error if len(index) > 1 else MemoryError(str(error)) from None
            except RowFault as fault:
                cause = f"the optimised model fails on rows that the plain one scores: {fault}"
                raise Refused(cause, ("model",)) from None

        with ThreadPoolExecutor(model.lanes, "check") as lanes:
            outcomes = lanes.map(partial(isolate, run), cut_batches(rows, draft.rules))
            pieces = [piece for outcome in outcomes for piece in outcome.pieces]
        if len(alarmed) > rows.count / 2:
            raise Refused(f"most of the sampled rows lie beyond the range that {draft.variant} holds", ("precision",))
        return split_rows(pieces, draft.layouts, rows)

    def _scorer(self, draft: Draft, model: Model, rules: BatchRules) -> BatchScorer:
        return BatchScorer(model, rules, self._binding.edits, draft.layouts, draft.safeguards)

    def _time(self, draft: Draft, model: Model) -> Timing | None:
        rules, wish, variant = draft.rules, self._order.job.batch, draft.variant
        rows = max((rows for _, rows in self._drawn.windows), key=lambda rows: len(rows.good()))
        is_free = not (wish.rows or wish.tokens or self._binding.fixed_rows or rules.mode is Mode.SINGLE)
        # An engine holds no more than its profile, and a stage was cut for batches of this size.
        may_grow = variant.backend != "tensorrt" and len(draft.plan.ranks) == 1 and not self._order.job.parallel.memory
        warm_runs = 3 if variant.on_gpu else 1  # to trace, capture and replay
        tuner = Tuner(rows, self._rows, model.lanes, lambda own: self._scorer(draft, model, own), warm_runs)
        return tuner(rules, draft.window_rows if is_free else None, may_grow)

    def objection_to(self, open_encoder: Callable[[], RowEncoder], draft: Draft, model: Model) -> str | None:
        """Another way to encode the rows must also keep the results within the tolerance of the plain model's."""

        def check() -> tuple[Comparison, ...]:
            (window, rows), plain = self._drawn.windows[0], replace(draft.rules, buckets=())
            others, good = open_encoder()(window), rows.good()
            if others.errors.keys() != rows.errors.keys():
                raise RowFault("the GPU's decoder takes other images than the CPU's")
            rows = rows.take(good)
            run = lambda inputs: model.run(inputs, plain=True)  # noqa: E731
            pieces = [(index, run_batch(run, rows, index, plain)) for index in np.arange(len(good)).reshape(-1, 1)]
            actual = self._scored(others.take(good), draft, model)
            return self._compare(actual, split_rows(pieces, draft.layouts, rows), draft)

        try:
            found = remembered(self._machine.cache, digest("decoding", draft.key), tuple[Comparison, ...], check)
        except Exception as error:  # the decoder's own, such as for a library that does not load
            return one_line(error)
        return None if _passed(found) else f"the GPU's decoder changes the results: {'; '.join(map(str, found))}"

    def trial(self, draft: Draft, model: Model, decode: RowDecoder) -> pa.Schema:
        """Takes a few rows all the way into a scratch file, and returns the output's schema."""
        count = _TRIAL_ROWS_FOR_PYTHON if any(fetch.files for fetch in self._binding.fetches) else _TRIAL_ROWS
        starts = ((window, start) for window, rows in self._drawn.windows for start in rows.good()[::count].tolist())
        turns = [(window, start) for window, start in starts if start < window.count]  # further entries are chunks
        score, reason = self._scorer(draft, model, draft.rules), ""
        for whole, start in turns:
            rows = self._encode(window := whole.slice(start, count))
            outcomes = [score(rows, index) for index in cut_batches(rows, draft.rules)]
            table = decode(window, rows, outcomes, None)
            if table[ERROR_COLUMN].null_count:
                self._write(table)
                return table.schema
            reason = rows.errors[0]
        raise Refused(f"none of the sampled rows can be scored: {reason}", ("fetch",))

    def _write(self, table: pa.Table) -> None:
        output = self._order.job.output
        try:
            with self._machine.cache.scratch() as folder, open_part(folder / "part", output, table.schema) as write:
                write(table)
        except (pa.ArrowException, ValueError) as error:
            raise Refused(f"{output.format} cannot hold these columns: {one_line(error)}", ("output",)) from None


def _passed(comparisons: Sequence[Comparison]) -> bool:
    return all(comparison.passed for comparison in comparisons)
