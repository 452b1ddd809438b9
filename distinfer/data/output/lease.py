"""Lets one run at a time change an output. docs/failures.md says what each kind of lease promises."""

import fcntl
import os
import socket
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Protocol

from distinfer.data.storage import Store
from distinfer.errors import TryLater

LEASE_SECONDS = 30.0
_RENEWALS = 6  # in that time
_TRUSTED_SHARE = 2 / 3  # the rest allows for the store's coarse times


class Lease(Protocol):
    crashed: bool  # whether the run before this one ended without cleaning up

    def take(self) -> None:
        """Also makes this run's staging folder, and removes those of earlier runs."""

    def require(self) -> None:
        """Raises TryLater if another run has taken over."""

    def release(self, leave_nothing: bool) -> None:
        """Call it even if `take` has failed."""


def _busy(own: str) -> TryLater:
    return TryLater(f"another distinfer is writing to {os.path.dirname(own)}; try again when it has ended")


def _try_lock(file: IO[str]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


class FileLease:
    """A lock that the system drops when its process ends, however it ends."""

    def __init__(self, store: Store, own: str, staging: str) -> None:
        self._store, self._own, self._staging = store, own, staging
        self._lock: IO[str] | None = None
        self._is_held = self.crashed = False

    def take(self) -> None:
        self._store.make_folder(self._own)
        self._lock = lock = open(f"{self._own}/lease", "w")  # noqa: SIM115
        with suppress(FileNotFoundError):
            # A refused run removes the file, and a lock on a removed file excludes no one.
            self._is_held = _try_lock(lock) and os.path.samestat(os.fstat(lock.fileno()), os.stat(lock.name))
        if not self._is_held:
            raise _busy(self._own)
        self.crashed = bool(self._store.names(stagings := os.path.dirname(self._staging)))
        self._store.remove_folder(stagings)
        self._store.make_folder(self._staging)

    def require(self) -> None:
        """The lock lasts as long as this process."""

    def release(self, leave_nothing: bool) -> None:
        if self._is_held:
            self._store.remove_folder(self._own if leave_nothing else os.path.dirname(self._staging))
        if self._lock:
            self._lock.close()


class StoreLease:
    """Needs no conditional write, only a store whose listings show what it has acknowledged.

    Each run writes its beat before it looks for others', so of two runs at least one sees the other. Its claim lies in
    its staging folder and is written only once: a run that finds it gone has been taken over.
    """

    def __init__(self, store: Store, own: str, staging: str, status: Callable[[str], None]) -> None:
        self._store, self._own, self._staging, self._status = store, own, staging, status
        self._stagings, self._run = os.path.split(staging)
        self._beats = f"{own}/leases"
        self._trusted_until, self._renewing, self._ended = 0.0, threading.Lock(), threading.Event()
        self._witness: IO[str] | None = None
        self._has_begun = self._is_held = self.crashed = False

    def take(self) -> None:
        with suppress(OSError):
            self._witness = open(_witness_of(self._run), "x")  # noqa: SIM115
            _try_lock(self._witness)
        self._store.put(claim_in(self._staging))
        self._has_begun = True
        earlier = self._store.names(self._stagings) - {self._run}
        expired = self._await_others()
        for run in earlier | expired.keys():
            self._store.remove_folder(f"{self._stagings}/{run}")
        # One that renewed just before its claim went still trusts its lease.
        if expired and any(at != expired.get(run, at) for run, at in self._read_beats().items()):
            raise _busy(self._own)
        for run in expired:
            self._store.remove(f"{self._beats}/{run}")
            with suppress(OSError):
                os.unlink(_witness_of(run))
        self._is_held, self.crashed = True, bool(expired)
        threading.Thread(target=self._keep_renewing, name="lease", daemon=True).start()

    def _await_others(self) -> dict[str, int]:
        """Returns the last beats of runs that have ended. All times are the store's, so clocks need not agree."""
        first: dict[str, int] | None = None
        while True:
            self._renew()
            beats = self._read_beats()
            if (now := beats.pop(self._run, None)) is None:
                raise _busy(self._own)
            first = beats if first is None else first
            alive = {run: _lives_here(run) for run in beats}
            if any(alive[run] or at != first.get(run) for run, at in beats.items()):
                raise _busy(self._own)
            left = max((LEASE_SECONDS - (now - at) / 1e9 for run, at in beats.items() if alive[run] is None), default=0)
            if left <= 0:
                return beats
            self._status(f"waiting up to {left:.0f} s for the lease of a run on another machine")
            time.sleep(LEASE_SECONDS / 30)

    def _read_beats(self) -> dict[str, int]:
        return {os.path.basename(stamp.path): stamp.modified_ns for stamp in self._store.find(self._beats).files}

    def _renew(self) -> None:
        started = time.time()  # unlike the monotonic clock, it runs on while a laptop sleeps
        self._store.put(f"{self._beats}/{self._run}")
        if not self._store.exists(claim_in(self._staging)):
            self._is_held, self._trusted_until = False, 0
            raise TryLater(f"another distinfer has taken over {os.path.dirname(self._own)}")
        self._trusted_until = started + LEASE_SECONDS * _TRUSTED_SHARE

    def _keep_renewing(self) -> None:
        while self._is_held and not self._ended.wait(LEASE_SECONDS / _RENEWALS):
            with self._renewing, suppress(OSError, TryLater):  # `require` meets the same
                if not self._ended.is_set():
                    self._renew()

    def require(self) -> None:
        if time.time() >= self._trusted_until:
            self._renew()

    def release(self, leave_nothing: bool) -> None:
        self._ended.set()
        # What a fault leaves behind expires.
        with self._renewing, suppress(OSError):
            if self._has_begun:
                is_sure = self._is_held and time.time() < self._trusted_until
                self._store.remove_folder(self._own if leave_nothing and is_sure else self._staging)
                self._store.remove(f"{self._beats}/{self._run}")
            if self._witness:
                os.unlink(self._witness.name)
        if self._witness:
            self._witness.close()


def claim_in(staging: str) -> str:
    return f"{staging}/claim"


def _witness_of(run: str) -> str:
    """A file that a run keeps locked on its own machine, so that the next one there need not wait for its lease."""
    return os.path.join(tempfile.gettempdir(), f"distinfer-{socket.gethostname()}-{run}.lock")


def _lives_here(run: str) -> bool | None:
    """None for a run on another machine."""
    try:
        with open(_witness_of(run)) as witness:
            return not _try_lock(witness)
    except OSError:
        return None
