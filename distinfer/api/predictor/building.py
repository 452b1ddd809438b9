"""Analyses a program for a predictor, and checks what is not the plain model against it on the caller's batches."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from distinfer.analysis.calibration import calibrate, find_sensitive
from distinfer.analysis.observer import Arrays, Batch
from distinfer.analysis.passes import Analysis
from distinfer.analysis.shape_ranges import Envelope, Workload, envelope_of
from distinfer.api.predictor.offsets import packed_by_offsets, with_even_offsets
from distinfer.api.predictor.tensors import arrays_in
from distinfer.backends import devices
from distinfer.errors import Alarm, Refused, RowFault, one_line
from distinfer.fleet.candidates import Candidate, candidates
from distinfer.fleet.chooser import choose, require_own_work
from distinfer.fleet.order import Host, Tried, Verdict
from distinfer.job.settings import FP32_TOLERANCE, LOW_PRECISION_TOLERANCE, Settings
from distinfer.models.shape_ranges import given_ranges
from distinfer.program.graph import Program, has_low_precision, name_of, quantities
from distinfer.program.lowering import QUANTISED, Lowering
from distinfer.program.plan import Plan
from distinfer.runtime.check import Comparison, worst_error
from distinfer.runtime.guards import input_limits
from distinfer.runtime.machine import Machine
from distinfer.runtime.planning import analysis_for
from distinfer.runtime.predictor import Predictor
from distinfer.runtime.tuning import Timing
from distinfer.runtime.variant import Variant

_TIMED_RUNS = 6
_ENDLESS = 10**12  # runs: a caller who asks for `auto` has time for every rival


@dataclass(frozen=True)
class Outcome:
    """What analysis and the check have settled, as plain data."""

    variant: Variant
    plan: Plan
    limits: dict[str, tuple[float, float]]
    tried: tuple[Tried, ...] = ()

    @property
    def entries(self) -> list[str]:
        """Of the cache."""
        return [key for part in self.plan.partitions for key in part.entries]


def offered(machine: Machine, on_gpu: bool) -> list[Candidate]:
    host = Host(machine.gpu or "CPU", "this machine", devices.installed_backends(on_gpu), machine.precisions(on_gpu))
    return candidates(machine.settings, host, on_gpu)


def needs_sample(machine: Machine, on_gpu: bool) -> bool:
    is_plain = offered(machine, on_gpu)[0].variant == Variant()
    return not is_plain or machine.settings.precision == "auto" or bool(machine.extensions.passes)


def is_telling(batch: Arrays, settings: Settings) -> bool:
    """An empty batch checks nothing, and the constant one of a warm-up would calibrate for no real batch."""
    arrays = arrays_in(list(batch.values()))
    most = max((array.size for array in arrays), default=1)
    if most <= 1 or settings.precision not in (*QUANTISED, "auto"):
        return most > 0
    return any((array != array.flat[0]).any() for array in arrays if array.size == most)


def build(
    program: Program, machine: Machine, on_gpu: bool, sample: Sequence[Arrays], stream: Any
) -> tuple[Outcome, Predictor]:
    """Without a sample, there is only the plain model on the CPU."""
    names, settings, latest = [name_of(value) for value in program.graph.inputs], machine.settings, dict[Any, Any]()
    sample = [{name: batch[name] for name in names} for batch in sample]
    if lists := [name for batch in sample for name in names if isinstance(batch[name], list)]:
        raise Refused(f"the input '{lists[0]}' is a sequence, which needs device='cpu', fp32, and no sample or passes")
    by_size = [Batch(batch) for batch in sorted(sample, key=lambda batch: sum(a.size for a in batch.values()))] or [
        Batch({})
    ]
    envelope = Envelope(by_size[0], by_size[len(by_size) // 2], by_size[-1])
    if sample and (ranges := given_ranges(settings.shapes)):
        packed, corners = packed_by_offsets(program), envelope_of(ranges, sample[0]).corners
        envelope = Envelope(*(Batch(with_even_offsets(corner.row, packed)) for corner in corners))
    workload = Workload([envelope], envelope.typical, envelope.high)

    def load(variant: Variant) -> tuple[Plan, Predictor]:
        if str(variant) not in latest:
            latest.clear()
            analysis = analysis_for(machine, variant, None, workload)
            plan = replace(analysis, lowering=_lowering(variant, analysis, program, sample, machine)).plan([program])
            latest[str(variant)] = plan, Predictor(plan.ranks[0], machine, variant, lanes=1, stream=stream)
        return latest[str(variant)]  # type: ignore[no-any-return]

    if not sample:
        plan, engine = load(Variant())
        return Outcome(Variant(), plan, {}), engine
    expected = list(map(machine.cpu_backend().evaluate(program), sample))

    def judge(variant: Variant) -> Verdict:
        _, engine = load(variant)
        require_own_work(settings, variant, engine.plan.partitions, engine.notes)
        try:
            actual = [engine.run(batch) for batch in sample]
        except (Alarm, RowFault) as fault:
            raise Refused(f"{variant} fails on a batch that the plain model takes: {fault}") from None
        comparisons = _compared(actual, expected, _tolerance(settings, variant, program))
        return Verdict(
            comparisons, _timing(engine, envelope.typical.batch(1)) if settings.precision == "auto" else None, 0
        )

    try:
        choice = choose(settings, _ENDLESS, offered(machine, on_gpu), judge)
    except Refused:
        _blame_added_pass(program, machine, sample, expected)
        raise
    plan, engine = load(choice.variant)
    limits = input_limits(sample, quantities(program), choice.variant.precision != "fp32", plan.narrows_integers)
    return Outcome(choice.variant, plan, limits, choice.tried), engine


def _lowering(
    variant: Variant, analysis: Analysis, program: Program, sample: Sequence[Arrays], machine: Machine
) -> Lowering:
    lists = machine.settings.low_precision
    ranges = calibrate(analysis.prepared(program), sample, analysis.evaluate) if variant.precision in QUANTISED else {}
    sensitive = (
        find_sensitive(analysis.prepared(program), sample, analysis.evaluate)
        if variant.is_measured(any(quantities(program)))
        else []
    )
    return Lowering(variant.precision, lists.allow, lists.deny, ranges, sensitive)


def _blame_added_pass(program: Program, machine: Machine, sample: Sequence[Arrays], expected: Sequence[Arrays]) -> None:
    """Raises for the first of the caller's passes after which the plain model gives other results."""
    changed, tolerance = program.clone(), _tolerance(machine.settings, Variant(), program)
    for name, step in machine.extensions.passes.items():
        try:
            step(changed)
            actual = list(map(machine.cpu_backend().evaluate(changed), sample))
            cause = "; ".join(str(own) for own in _compared(actual, expected, tolerance) if not own.passed)
        except Exception as error:  # the caller's code may raise anything
            cause = one_line(error) or type(error).__name__
        if cause:
            raise Refused(f"the pass '{name}' failed the check: {cause}", ("passes", "add")) from None


def _tolerance(settings: Settings, variant: Variant, program: Program) -> float:
    is_low = variant.precision != "fp32" or has_low_precision(program)
    return settings.tolerance or (LOW_PRECISION_TOLERANCE if is_low else FP32_TOLERANCE)


def _compared(actual: Sequence[Arrays], expected: Sequence[Arrays], tolerance: float) -> tuple[Comparison, ...]:
    pairs = list(zip(actual, expected, strict=True))
    return tuple(Comparison(name, max(_error(a[name], e[name]) for a, e in pairs), tolerance, 0) for name in actual[0])


def _error(actual: Any, expected: Any) -> float:
    if not isinstance(expected, np.ndarray):  # a sequence or a map, whose items count as rows
        got, wanted = arrays_in(actual), arrays_in(expected)
        return np.inf if len(got) != len(wanted) else worst_error(got, wanted) if wanted else 0.0
    if actual.shape != expected.shape or not expected.size:
        return 0.0 if actual.shape == expected.shape else np.inf
    return worst_error(list(np.atleast_1d(actual)[:, None]), list(np.atleast_1d(expected)[:, None]))


def _timing(engine: Predictor, batch: Arrays) -> Timing:
    def seconds() -> float:
        started = time.perf_counter()
        engine.run(batch)
        return time.perf_counter() - started

    return Timing(None, 1 / min(seconds() for _ in range(_TIMED_RUNS)))
