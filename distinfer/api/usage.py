"""Where a run's time went, and what would help."""

from collections import Counter
from collections.abc import Iterable

from distinfer.job.feed import ImageFeed, PythonFeed, TextFeed
from distinfer.job.schema import Job
from distinfer.runtime.tally import ELAPSED

STEPS = ("read", "encode", "run", "decode", "write")
_BUSY_ENOUGH = 0.75
_SHORT_SECONDS = 2.0  # a run that scores for less tells nothing
_ENCODING = {
    ImageFeed: ("decoding images", "more cores or smaller images would help"),
    TextFeed: ("tokenising", "more cores would help"),
    PythonFeed: ("your feed step", "a faster step, or more replicas, would help"),
}
_WAITS = {
    "read": ("reading", "fewer columns in 'keep', or larger Parquet files, would help"),
    "encode": ("preparing batches", "more replicas would help"),
    "decode": ("turning results into columns", "fetching less, or a faster fetch step, would help"),
    "write": ("writing", "fewer columns in 'keep', or {cast: float16}, would help"),
}


def shares(replicas: Iterable[Counter[str]]) -> dict[str, float]:
    """Of their time, for each step and rank. They overlap, so they may add up to more than 1."""
    total = sum(replicas, Counter[str]())
    names = [*(step for step in STEPS if step in total), *sorted(total.keys() - {*STEPS, ELAPSED}, key=_naturally)]
    return {name: min(1.0, total[name] / total[ELAPSED]) for name in names}


def _naturally(name: str) -> tuple[int, str]:
    return len(name), name


def advice(job: Job, busy: dict[str, float], on_gpu: bool, seconds: float, scoring_seconds: float) -> str | None:
    if scoring_seconds < max(_SHORT_SECONDS, seconds / 2):
        share = 1 - scoring_seconds / seconds
        remedy = "that cost is fixed, so score more rows in one job"
        return f"starting took {share:.0%} of the time; {remedy}" if share > 0.5 and seconds > 5 else None
    if (running := busy.get("run", 0.0)) < _BUSY_ENOUGH:
        slowest = max(_WAITS, key=lambda step: busy.get(step, 0.0))
        kinds = (_ENCODING[type(entry)] for entry in job.feed if type(entry) in _ENCODING and slowest == "encode")
        cause, remedy = next(kinds, _WAITS[slowest])
        return f"the {'GPU' if on_gpu else 'model'} waited {1 - running:.0%} of the time, mostly for {cause}; {remedy}"
    remedy = (
        "'precision: auto' may be faster"
        if job.precision == "fp32"
        else f"{'more GPUs' if on_gpu else 'a GPU'} would help"
    )
    return f"the model was busy {running:.0%} of the time; {remedy}"
