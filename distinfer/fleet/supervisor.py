"""Outlives a command whose own process a row takes down, and runs it again. It loads no library."""

import faulthandler
import functools
import mmap
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress

_STOPS = (signal.SIGINT, signal.SIGTERM)
_ECHO_SECONDS = 1.0  # a signal to the whole group comes twice: once directly, and once passed on
_PR_SET_PDEATHSIG = 1
_HAS_WORKER, _HAS_BEGUN = range(2)
_flags: mmap.mmap | None = None  # shared with the parent


def supervise() -> None:
    """Call it before any thread starts. It returns only in a child, in which SIGTERM acts as Ctrl-C does."""
    global _flags
    if _flags is not None:
        return
    _flags, parent = mmap.mmap(-1, 2), os.getpid()
    for is_last in (False, True):
        _flags[_HAS_WORKER] = False
        signal.pthread_sigmask(signal.SIG_BLOCK, _STOPS)  # until each side has its handlers
        if not (child := os.fork()):
            end_with(parent)
            _on_stops(_interrupt_once())
            return
        status, was_stopped = _wait_for(child)
        if is_last or was_stopped or not _flags[_HAS_WORKER]:
            break
        print(f"note: the job is taken up again, since {ending(status)} while it held the worker", file=sys.stderr)
    if status < 0:
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(parent, -status)
    os._exit(status)


def _wait_for(child: int) -> tuple[int, bool]:
    stops = []

    def pass_on(number: int, _: object) -> None:
        stops.append(time.monotonic())
        # Asked again, it ends at once: a step that holds the interpreter lets no handler run.
        with suppress(ProcessLookupError):
            os.kill(child, number if stops[-1] - stops[0] < _ECHO_SECONDS else signal.SIGKILL)

    _on_stops(pass_on)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), bool(stops)


def _interrupt_once() -> Callable[[int, object], None]:
    latest = -_ECHO_SECONDS

    def interrupt(number: int, _: object) -> None:
        nonlocal latest
        if time.monotonic() - latest >= _ECHO_SECONDS:
            latest = time.monotonic()
            raise KeyboardInterrupt

    return interrupt


def _on_stops(handler: Callable[[int, object], None]) -> None:
    for number in _STOPS:
        if signal.getsignal(number) != signal.SIG_IGN:  # as for a job that a script has put in the background
            signal.signal(number, handler)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOPS)


def end_with(parent: int) -> None:
    """Has this process killed when its parent ends, however that ends."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.1)
        os._exit(1)

    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if sys.platform != "linux" or os.getppid() != parent:
        threading.Thread(target=watch, daemon=True).start()


def ending(status: int) -> str:
    """From a negative signal's number, or an exit status."""
    if status >= 0:
        return f"its process exited with status {status}"
    return f"its process died of signal {-status} ({signal.strsignal(-status)})"


class Guard:
    """While it is up, a death of this process is the parent's to mend. So is an interpreter that a step holds."""

    def __init__(self) -> None:
        self._patience: float | None = None
        self._lock = threading.Lock()

    def allow(self, seconds: float) -> None:
        """Puts it up. The process exits once no Python thread has run for that long."""
        if _flags is not None:
            is_new, self._patience, _flags[_HAS_WORKER] = self._patience is None, seconds, True
            self._wind()
            if is_new:
                threading.Thread(target=self._keep_winding, name="watchdog", daemon=True).start()

    def _wind(self) -> float | None:
        with self._lock:
            if self._patience is not None:
                faulthandler.dump_traceback_later(
                    self._patience, exit=True, file=_nowhere()
                )  # its timer needs no interpreter
            return self._patience

    def _keep_winding(self) -> None:
        while patience := self._wind():
            time.sleep(min(1.0, patience / 10))

    def drop(self) -> None:
        if _flags is not None:
            with self._lock:
                self._patience, _flags[_HAS_WORKER] = None, False
                faulthandler.cancel_dump_traceback_later()


@functools.cache
def _nowhere() -> int:
    return os.open(os.devnull, os.O_WRONLY)


def note_begun() -> None:
    if _flags is not None:
        _flags[_HAS_BEGUN] = True


def has_begun() -> bool:
    """Whether this command has stored its state already, in a process that then died."""
    return _flags is not None and bool(_flags[_HAS_BEGUN])
