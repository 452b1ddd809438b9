"""Studies the plain model on a sample of the job's rows, and drafts a plan for each variant."""

import functools
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import numpy as np

from distinfer.analysis.calibration import calibrate, find_sensitive
from distinfer.analysis.job_steps import add_job_steps
from distinfer.analysis.observer import Example
from distinfer.analysis.passes import Analysis
from distinfer.analysis.shape_ranges import Envelope, Workload, envelope_of
from distinfer.analysis.simplify import remove_unused
from distinfer.cache import digest
from distinfer.data.binding import MOST_DEFAULT_ROW_BYTES
from distinfer.data.sampling import Drawn
from distinfer.errors import Refused, RowFault, byte_size
from distinfer.fleet.order import Draft, RowSizes, WorkOrder
from distinfer.job.settings import FP32_TOLERANCE, LOW_PRECISION_TOLERANCE
from distinfer.memo import remembered
from distinfer.models.loading import load_programs
from distinfer.models.shape_ranges import given_ranges
from distinfer.program.graph import Program, has_low_precision, quantities
from distinfer.program.lowering import QUANTISED, Lowering, Ranges
from distinfer.program.plan import Plan, Profile, Range, TensorRange
from distinfer.runtime import sizing
from distinfer.runtime.batch_scorer import Safeguards
from distinfer.runtime.batching import token_counts
from distinfer.runtime.check import rms_norm
from distinfer.runtime.guards import input_limits
from distinfer.runtime.machine import Machine
from distinfer.runtime.planning import analysis_for
from distinfer.runtime.reference import Reference
from distinfer.runtime.rows import Array, Row, RowSet
from distinfer.runtime.variant import Variant

T = TypeVar("T")
_CALIBRATION_ROWS = (32, 512)  # the fewest and the most
_CALIBRATION_SECONDS = 1.0


class Study:
    def __init__(self, order: WorkOrder, machine: Machine, drawn: Drawn, key: str, memory: float) -> None:
        """`key` stands for the model and the sample, and `memory` is the limit for a rank."""
        self._order, self._machine, self._binding, self._drawn = order, machine, order.binding, drawn
        self._job_key, self._memory, self.reference_seconds = key, memory, 0.0

    @functools.cached_property
    def _files(self) -> dict[str, Path]:
        return self._order.model.require(self._machine.cache)

    @functools.cached_property
    def _programs(self) -> tuple[Program, list[Program]]:
        return load_programs(self._files, self._order.topology)

    def _vouched(self, result: T) -> T:
        """Weights are read from the model's files at each use, so what is made of them holds only if those stayed."""
        self._order.model.require_unchanged(self._files)
        return result

    @functools.cached_property
    def _quantities(self) -> set[str]:
        return quantities(self._programs[0]) - self._binding.edits.constants.keys()

    @functools.cached_property
    def reference(self) -> Reference:
        started, binding, plain = time.perf_counter(), self._binding, self._programs[0].clone()
        sample, tails = self._drawn.sample, binding.edits.tails
        sources = [tail.source for tail in tails] if any(map(sample.is_fixed, sample.padding)) else []
        add_job_steps(plain, replace(binding.edits, tails=(*tails, *sources)))
        remove_unused(plain)
        run = self._vouched(self._machine.cpu_backend().evaluate(plain))
        # Rows may not affect each other by more than fp32 allows, whatever the precision.
        reference = Reference(run, sample, tails, self._tolerances(FP32_TOLERANCE), binding.fixed_rows)
        self.reference_seconds = time.perf_counter() - started
        return reference

    def _tolerances(self, default: float) -> dict[str, float]:
        return {name: tolerance or default for name, tolerance in self._binding.tolerances.items()}

    def tolerances(self, variant: Variant) -> dict[str, float]:
        """Backends round a model that comes quantised or in halves differently, whatever the job's precision."""
        is_low = variant.precision != "fp32" or has_low_precision(self._programs[0])
        return self._tolerances(LOW_PRECISION_TOLERANCE if is_low else FP32_TOLERANCE)

    def draft(self, key: str, variant: Variant) -> Draft:
        job, reference, binding = self._order.job, self.reference, self._binding
        if job.fetch is None and (size := sizing.mean_bytes(reference.expected)) > MOST_DEFAULT_ROW_BYTES:
            raise Refused(f"the model's outputs take {byte_size(size)} a row; say what to fetch", ("fetch",))
        ranks, sequences = self._order.topology.ranks, self._drawn.sequences
        rules = sizing.batch_rules(job.batch, reference, sequences, self._order.weight_bytes, variant, ranks)
        if variant.on_gpu and variant.backend == "native":
            rules = replace(rules, buckets=sizing.buckets(reference, binding.longest_text))
        workload = sizing.workload(reference, rules, binding.longest_text)
        if ranges := given_ranges(job.shapes):
            workload = replace(workload, envelopes=[self._envelope(ranges, workload)])
        analysis = analysis_for(
            self._machine,
            variant,
            binding.edits,
            workload,
            topology=self._order.topology,
            cuts=job.parallel.cuts,
            memory=self._memory,
            measure=self._order.plan_only,
        )
        try:
            lowering = self._lowering(variant, analysis)
            plan = self._vouched(replace(analysis, lowering=lowering).plan(self._programs[1]))
        except RowFault as fault:
            raise Refused(f"collecting the shapes of inner tensors failed: {fault}", ("model",)) from None
        window_rows = sizing.window_rows(reference, rules, variant.on_gpu, self._machine.cores, binding.has_python)
        safeguards, rows = self._safeguards(variant, plan), len(reference.sample.rows)
        return Draft(
            key,
            variant,
            plan,
            rules,
            reference.layouts,
            window_rows,
            rows,
            self._row_sizes(plan, workload),
            safeguards,
            lowering.ranges or None,
        )

    def _row_sizes(self, plan: Plan, workload: Workload) -> RowSizes:
        windows, written = self._drawn.windows, self._binding.edits.written
        count, sequences = sum(window.count for window, _ in windows), self._drawn.sequences
        read, kept = (
            sum(w.table.select(names).nbytes for w, _ in windows)
            for names in (self._binding.schema.names, self._binding.keep)
        )
        fetched = sizing.mean_bytes([{name: row[name] for name in written} for row in self.reference.expected])
        # The work is taken to grow with the tokens.
        tokens = sum(np.maximum(token_counts(rows, sequences), 1).sum() for _, rows in windows) / count
        typical = workload.typical.rows * max([1, *(len(workload.typical.row[name]) for name in sequences)])
        fed = sizing.mean_bytes(self.reference.sample.rows)
        return RowSizes(read / count, fed, kept / count + fetched, float(plan.operations / typical * tokens))

    def _envelope(self, ranges: Profile, workload: Workload) -> Envelope:
        """The user's ranges are of the model's own inputs, but images reach the graph with their channels last."""

        def turned(own: Range) -> Range:
            return Range(*((*s[:1], *s[2:], *s[1:2]) for s in (own.low, own.typical, own.high)))

        images = {name for name, pixels in self._binding.edits.pixels.items() if pixels.channels_first}
        ranges = {name: TensorRange(turned(own.shape)) if name in images else own for name, own in ranges.items()}
        corners = envelope_of(ranges, workload.typical.batch(1)).corners
        rows = [max(len(array) for array in corner.row.values()) for corner in corners]
        firsts = ({name: array[0, ...] for name, array in corner.row.items()} for corner in corners)
        return Envelope(*map(Example, firsts, rows))

    def _lowering(self, variant: Variant, analysis: Analysis) -> Lowering:
        def calibrated() -> Ranges:
            program = analysis.prepared(self._programs[0])
            return self._vouched(calibrate(program, self._calibration_rows(), analysis.evaluate))

        binding, lists, sample = self._binding, self._order.job.low_precision, self.reference.sample
        ranges, sensitive, probes = variant.ranges or {}, list[str](), list[dict[str, Array]]()
        if variant.precision in QUANTISED and not ranges:
            ranges = remembered(self._machine.cache, digest("calibration", self._job_key), Ranges, calibrated)
        if variant.is_measured(any(self._quantities - {*binding.masks, *binding.edits.pixels})):
            rows = RowSet.of(sample.filled, sample.padding)
            sensitive = find_sensitive(
                analysis.prepared(self._programs[0]), self._one_by_one(rows, rows.good()), analysis.evaluate
            )
        # A mask that comes from a column of the user's may have holes.
        masks = [name for name in binding.masks if name in sample.padding and sample.padding[name].beside]
        if any(backend.name == "native" for backend in analysis.backends):
            probes = sizing.mask_probes(self.reference, masks, binding.longest_text)
        ids = tuple(binding.table_rows)
        return Lowering(variant.precision, lists.allow, lists.deny, ranges, sensitive, ids, masks, probes)

    def _calibration_rows(self) -> Iterator[dict[str, Array]]:
        """As many as take about a second, whatever the machine, and from all places that were sampled."""
        windows = [rows for _, rows in self._drawn.windows]
        tokens = np.mean(
            [sum(len(row[name]) for name in self._drawn.sequences[:1]) for row in self.reference.sample.rows]
        )
        affordable = _CALIBRATION_SECONDS * 1e11 / (1 + self._order.weight_bytes / 4 * max(float(tokens), 1))
        for rows in windows:
            good = rows.good()
            count = int(np.clip(affordable, *_CALIBRATION_ROWS)) // len(windows) + 1
            yield from self._one_by_one(rows, good[:: max(1, len(good) // count)])

    def _one_by_one(self, rows: RowSet, index: Array) -> Iterator[dict[str, Array]]:
        """Padding would add values that no row has."""
        return (rows.batch(np.full(self.reference.fewest_rows, row)) for row in index)

    def _safeguards(self, variant: Variant, plan: Plan) -> Safeguards | None:
        if all(partition == partition.plain() for partition in plan.partitions):
            return None
        reference, tails = self.reference, self._binding.edits.tails
        return Safeguards(
            precision=variant.precision,
            limits=input_limits(
                reference.sample.rows, self._quantities, variant.precision != "fp32", plan.narrows_integers
            ),
            tolerances=self.tolerances(variant),
            scales={tail.name: rms_norm([row[tail.checked] for row in reference.expected]) for tail in tails},
            row_seconds=self.reference_seconds / (2 * len(reference.expected)),
            expects_finite=variant.precision != "fp32" or all(map(_is_finite, reference.expected)),
            on_gpu=variant.on_gpu,
            may_give_up=not variant.on_gpu and self._order.job.precision in ("auto", "fp32"),
        )


def _is_finite(row: Row) -> bool:
    return all(np.isfinite(array).all() for array in row.values() if array.dtype.kind == "f")
