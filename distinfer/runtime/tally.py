"""What a replica counts and times while it scores. It travels to the driver with each part."""

import re
import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

ELAPSED = "elapsed"
_MOST_REASONS = 50
_OTHER_REASONS = "other reasons"


@dataclass
class Tally:
    rescored: int = 0
    spot_checks: int = 0
    worst_spot_error: float = 0.0
    notes: tuple[str, ...] = ()
    reasons: dict[str, tuple[int, str]] = field(default_factory=dict)  # by kind: failed rows, and one's own words
    seconds: dict[str, Counter[str]] = field(default_factory=dict)  # by replica, then by step or rank

    def add(self, other: "Tally") -> None:
        self.rescored += other.rescored
        self.spot_checks += other.spot_checks
        self.worst_spot_error = max(self.worst_spot_error, other.worst_spot_error)
        self.notes = tuple(dict.fromkeys([*self.notes, *other.notes]))
        for kind, (count, example) in other.reasons.items():
            self._count(kind, count, example)
        for replica, seconds in other.seconds.items():
            self.seconds.setdefault(replica, Counter()).update(seconds)

    def add_failures(self, reasons: Iterable[str]) -> None:
        """Reasons that differ only in numbers or a path are of one kind."""
        for reason, count in Counter(reasons).items():
            self._count(re.sub(r"\S*/\S*|\d+", "", reason)[:100], count, reason)

    def _count(self, kind: str, count: int, example: str) -> None:
        if kind not in self.reasons and len(self.reasons) >= _MOST_REASONS:
            kind = example = _OTHER_REASONS
        before, example = self.reasons.get(kind, (0, example))
        self.reasons[kind] = before + count, example


class Clock:
    """Several threads may add to it."""

    def __init__(self) -> None:
        self._lock, self._seconds, self._since = threading.Lock(), Counter[str](), time.perf_counter()

    @contextmanager
    def __call__(self, name: str, among: int = 1) -> Iterator[None]:
        """For work that `among` threads share, so that all of them busy make one second a second."""
        started = time.perf_counter()
        try:
            yield
        finally:
            self.add(name, (time.perf_counter() - started) / among)

    def add(self, name: str, seconds: float) -> None:
        with self._lock:
            self._seconds[name] += seconds  # type: ignore[assignment]

    def take(self) -> Counter[str]:
        """All since the last time."""
        self.add(ELAPSED, (now := time.perf_counter()) - self._since)
        with self._lock:
            taken, self._seconds, self._since = self._seconds, Counter(), now
        return taken
