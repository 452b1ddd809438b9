"""Times a command as a whole process, and watches the memory of all that it starts."""

import compileall
import fcntl
import os
import re
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[1]
_WATCHING_SHARE = 0.01  # of one core, since reading a large process's memory map is slow
_GLANCE_SECONDS = 0.1
_SET_FLAGS, _UP_AND_RUNNING = 0x8914, 0x41
_CUT_OFF = "DISTINFER_BENCH_CUT_OFF"


@dataclass(frozen=True)
class Run:
    seconds: float
    peak_bytes: int
    output: str


def go_offline(module: str) -> None:
    """Starts this program again with loopback as its only network, since the peers call home."""
    if _CUT_OFF not in os.environ:
        quiet = {_CUT_OFF: "1", "HF_HUB_OFFLINE": "1", "DO_NOT_TRACK": "true", "AWS_EC2_METADATA_DISABLED": "true"}
        line = ["unshare", "--net", *["--map-root-user"] * bool(os.geteuid()), sys.executable, "-m", module]
        os.execvpe(line[0], line + sys.argv[1:], os.environ | quiet)
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP_AND_RUNNING))


def compile_sources() -> None:
    """As installing does for every other package."""
    for folder in ("distinfer", "benchmarks"):
        compileall.compile_dir(ROOT / folder, quiet=1)


def run(*line: object, timeout: float | None = None) -> Run:
    """The peak counts a page that several processes share once."""
    os.sync()
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        started = time.perf_counter()
        process = psutil.Popen(list(map(str, line)), cwd=ROOT, stdout=output, stderr=errors)
        watch = _Watch(process, timeout)
        watch.start()
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)  # psutil's own wait would poll
        seconds = time.perf_counter() - started
        watch.finish()
        output.seek(0), errors.seek(0)
        if process.wait():
            cause = f"no end in {timeout:g} s" if timeout and seconds >= timeout else errors.read()[-3000:]
            raise subprocess.SubprocessError(f"{' '.join(map(str, line))}: {cause}")
        return Run(seconds, watch.peak, output.read())


class _Watch(threading.Thread):
    def __init__(self, process: psutil.Process, timeout: float | None) -> None:
        super().__init__(daemon=True)
        self._process, self._ended, self._seen, self.peak = process, threading.Event(), {process}, 0
        self._deadline = time.monotonic() + (timeout or float("inf"))

    def run(self) -> None:
        next_sum = 0.0
        while not self._ended.wait(_GLANCE_SECONDS) and time.monotonic() < self._deadline:
            if time.monotonic() >= next_sum:
                started = time.thread_time()
                with suppress(psutil.Error):
                    self._seen.update(self._process.children(recursive=True))
                self.peak = max(self.peak, sum(_size(own, "smaps_rollup", "Pss") for own in self._seen))
                next_sum = time.monotonic() + (time.thread_time() - started) / _WATCHING_SHARE
            # The kernel keeps each process's own peak, which a sum may miss.
            self.peak = max(self.peak, *(_size(own, "status", "VmHWM") for own in self._seen))
        for left in self._seen:  # or they would slow the next run down
            with suppress(psutil.Error):
                left.kill()

    def finish(self) -> None:
        self._ended.set()
        self.join()


def _size(process: psutil.Process, file: str, key: str) -> int:
    with suppress(OSError):
        if found := re.search(rf"^{key}:\s+(\d+) kB", Path(f"/proc/{process.pid}/{file}").read_text(), re.MULTILINE):
            return int(found[1]) << 10
    return 0
