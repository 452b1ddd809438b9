"""Takes the fastest variant that passes the check, and spends little on finding it."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from distinfer.errors import DistinferError, JobFailed, NeedsStages, Refused
from distinfer.fleet.candidates import Candidate
from distinfer.fleet.order import Tried, Verdict
from distinfer.job.settings import Settings
from distinfer.program.plan import LAST_RESORT, Partition
from distinfer.runtime.tuning import CLEAR_GAIN
from distinfer.runtime.variant import Variant

# Of the job's time, for trying rivals. Another precision may gain much; another backend, mostly on a GPU.
_SHARE_FOR_PRECISIONS, _SHARE_FOR_BACKENDS = 0.25, {True: 0.1, False: 0.02}
_LEAST_SECONDS = 0.5  # that a rival takes, with its libraries


@dataclass(frozen=True)
class Choice:
    variant: Variant
    verdict: Verdict
    tried: tuple[Tried, ...]
    notes: tuple[str, ...]


def choose(job: Settings, rows: int, candidates: Sequence[Candidate], judge: Callable[[Variant], Verdict]) -> Choice:
    """`judge` builds, checks and times a variant, or remembers having done so. It raises for one that cannot run."""
    waiting, tried, notes = deque(candidates), list[Tried](), list[str]()
    best: tuple[Variant, Verdict] | None = None
    errors: list[DistinferError] = []
    spent = 0.0
    while waiting:
        candidate = waiting.popleft()
        variant = candidate.variant
        if not (candidate.is_rival if best else candidate.is_fallback):
            continue
        is_alike = best and variant.precision == best[0].precision == job.precision.replace("auto", "fp32")
        share = _SHARE_FOR_BACKENDS[variant.on_gpu] if is_alike else _SHARE_FOR_PRECISIONS
        if best and spent + max(best[1].seconds, _LEAST_SECONDS) > share * _job_seconds(best[1], rows):
            tried.append(Tried(str(variant), "not tried, since the job is too short to gain"))
            continue
        try:
            verdict = judge(variant)
        except (Refused, JobFailed) as error:
            if isinstance(error, NeedsStages) and not best:
                raise
            errors.append(error)
            tried.append(Tried(str(variant), f"cannot run: {error}"))
            notes += [] if best else [f"{variant} cannot run: {error}"]
            continue
        spent += verdict.seconds if best else 0
        worst = max(comparison.error for comparison in verdict.comparisons)
        rate = verdict.timing.rows_per_second if verdict.timing else None
        if missed := "; ".join(str(comparison) for comparison in verdict.comparisons if not comparison.passed):
            tried.append(Tried(str(variant), "failed the check", worst))
            advice = "raise 'tolerance' if that error will do" + ", or use fp32" * (variant.precision != "fp32")
            errors.insert(0, Refused(f"{variant} failed the check: {missed}; {advice}", ("precision",)))
            notes += [] if best else [f"{variant} failed the check: {missed}"]
            if variant.precision in ("fp16", "bf16") and not variant.careful and variant.backend != "openvino":
                waiting.appendleft(replace(candidate, variant=replace(variant, careful=True)))
            continue
        tried.append(Tried(str(variant), "slower", worst, rate))
        if not best or (_job_seconds(verdict, rows) * CLEAR_GAIN < _job_seconds(best[1], rows) and rate):
            best = variant, verdict
    if not best:
        raise errors[0]
    marked = (replace(entry, outcome="chosen") if entry.variant == str(best[0]) else entry for entry in tried)
    return Choice(*best, tuple(marked), tuple(notes))


def _job_seconds(verdict: Verdict, rows: int) -> float:
    return rows / verdict.timing.rows_per_second if verdict.timing else 0.0


def require_own_work(job: Settings, variant: Variant, partitions: Sequence[Partition], notes: Sequence[str]) -> None:
    """A variant that leaves all to the last resort must not be taken for what it is named."""
    may_leave_all = not variant.on_gpu and job.backend != "auto" and variant.precision == "fp32"
    if variant.backend != LAST_RESORT and not may_leave_all and all(own.backend == LAST_RESORT for own in partitions):
        place, key = ("the GPU", "device") if variant.on_gpu else (f"'{variant.backend}'", "backend")
        raise Refused(f"no part of the model runs on {place}: {'; '.join(notes[-2:]) or 'it takes none'}", (key,))
