"""Deadlines. NCCL may never report a dead peer, so the driver decides by its own clock when a replica is lost."""

import math

PATIENCE_WHILE_STARTING = 10  # loading a large model can keep a process from answering
LONGEST_START = 60  # deadlines; engines can take long to build
_PAUSE_MARGIN = 10


class Deadlines:
    """One for a job. A slow job must not be taken for a stuck one, so the wait for progress adapts."""

    def __init__(self, seconds: float) -> None:
        self.answer = self._usual = seconds
        self._slack = 1

    @property
    def progress(self) -> float:
        return self._usual * self._slack

    def allow_for(self, pause: float) -> None:
        self._usual = max(self._usual, _PAUSE_MARGIN * pause)

    def relax(self) -> None:
        self._slack *= 4

    def tighten(self) -> None:
        """Once a shard that had stalled is through, its pauses are known."""
        self._slack = 1


class Watch:
    """One for a replica, from when it is placed. Each method that judges returns why the replica is lost, or None."""

    def __init__(self, deadlines: Deadlines, now: float) -> None:
        self._deadlines, self._placed, self._moved = deadlines, now, now
        self.asked = math.inf  # when the pulse that is not yet answered was sent
        self.ready = False
        self.rows_run = 0

    def overdue(self, now: float) -> str | None:
        if now - self.asked > self._deadlines.answer * (1 if self.ready else PATIENCE_WHILE_STARTING):
            return f"a rank did not answer for {now - self.asked:.0f} s"
        if not self.ready and now - self._placed > self._deadlines.answer * LONGEST_START:
            return f"it was not ready after {now - self._placed:.0f} s; raise parallel.deadline if it needs longer"
        return None

    def answered(self, rows_run: int, has_work: bool, now: float) -> str | None:
        self.asked, pause = math.inf, now - self._moved
        if rows_run != self.rows_run:
            self._deadlines.allow_for(pause)
        elif has_work and pause > self._deadlines.progress:
            self._deadlines.relax()
            return f"it scored no row for {pause:.0f} s"
        elif has_work:
            return None
        self.rows_run, self._moved = rows_run, now
        return None
