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
from distinfer.backends import devices
from distinfer.errors import Alarm, Refused, RowFault
from distinfer.fleet.candidates import Candidate, candidates
from distinfer.fleet.chooser import choose
from distinfer.fleet.order import Host, Tried, Verdict
from distinfer.job.settings import FP32_TOLERANCE, LOW_PRECISION_TOLERANCE
from distinfer.models.shape_ranges import given_ranges
from distinfer.program.graph import Program, has_low_precision, name_of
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


def offered(machine: Machine, on_gpu: bool) -> list[Candidate]:
    host = Host(machine.gpu or "CPU", "this machine", devices.installed_backends(on_gpu), machine.precisions(on_gpu))
    return candidates(machine.settings, host, on_gpu)


def needs_sample(machine: Machine, on_gpu: bool) -> bool:
    is_plain = offered(machine, on_gpu)[0].variant == Variant()
    return not is_plain or machine.settings.precision == "auto" or bool(machine.extensions.passes)


def build(
    program: Program, machine: Machine, on_gpu: bool, sample: Sequence[Arrays], stream: Any
) -> tuple[Outcome, Predictor]:
    """Without a sample, there is only the plain model on the CPU."""
    names, settings, latest = [name_of(value) for value in program.graph.inputs], machine.settings, dict[Any, Any]()
    sample = [{name: batch[name] for name in names} for batch in sample]
    by_size = [Batch(batch) for batch in sorted(sample, key=lambda batch: sum(a.size for a in batch.values()))] or [
        Batch({})
    ]
    envelope = Envelope(by_size[0], by_size[len(by_size) // 2], by_size[-1])
    if sample and (ranges := given_ranges(settings.shapes)):
        envelope = envelope_of(ranges, sample[0])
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
        if variant.on_gpu and not engine.plan.on_gpu:
            raise Refused(f"no part of the model runs on the GPU: {'; '.join(engine.notes) or 'it takes none'}")
        is_low = variant.precision != "fp32" or has_low_precision(program)
        tolerance = settings.tolerance or (LOW_PRECISION_TOLERANCE if is_low else FP32_TOLERANCE)
        try:
            actual = [engine.run(batch) for batch in sample]
        except (Alarm, RowFault) as fault:
            raise Refused(f"{variant} fails on a batch that the plain model takes: {fault}") from None
        errors = {
            name: max(_error(a[name], e[name]) for a, e in zip(actual, expected, strict=True)) for name in actual[0]
        }
        comparisons = tuple(Comparison(name, error, tolerance, 0) for name, error in errors.items())
        return Verdict(
            comparisons, _timing(engine, envelope.typical.batch(1)) if settings.precision == "auto" else None, 0
        )

    choice = choose(settings, _ENDLESS, offered(machine, on_gpu), judge)
    plan, engine = load(choice.variant)
    limits = input_limits(sample, choice.variant.precision != "fp32", plan.narrows_integers)
    return Outcome(choice.variant, plan, limits, choice.tried), engine


def _lowering(
    variant: Variant, analysis: Analysis, program: Program, sample: Sequence[Arrays], machine: Machine
) -> Lowering:
    lists = machine.settings.low_precision
    ranges = calibrate(analysis.prepared(program), sample, analysis.evaluate) if variant.precision in QUANTISED else {}
    sensitive = find_sensitive(analysis.prepared(program), sample, analysis.evaluate) if variant.careful else []
    return Lowering(variant.precision, lists.allow, lists.deny, ranges, sensitive)


def _error(actual: Any, expected: Any) -> float:
    if not isinstance(expected, np.ndarray):  # a sequence or a map, which only the CPU makes
        return 0.0
    if actual.shape != expected.shape or not expected.size:
        return 0.0 if actual.shape == expected.shape else np.inf
    return worst_error(list(np.atleast_1d(actual)[:, None]), list(np.atleast_1d(expected)[:, None]))


def _timing(engine: Predictor, batch: Arrays) -> Timing:
    def seconds() -> float:
        started = time.perf_counter()
        engine.run(batch)
        return time.perf_counter() - started

    return Timing(None, 1 / min(seconds() for _ in range(_TIMED_RUNS)))
