"""Runs the command line inside the test's process, which is much quicker than starting one."""

import gc
import io
import signal
from contextlib import redirect_stderr, redirect_stdout
from subprocess import CompletedProcess

from distinfer.cli.main import main


def command(*arguments):
    """`main` sets the process up for itself, which must not reach other tests."""
    handlers, thresholds = (
        {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGPIPE)},
        gc.get_threshold(),
    )
    streams = [io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in range(2)]
    try:
        with redirect_stdout(streams[0]), redirect_stderr(streams[1]):
            status = main(list(map(str, arguments)))
    finally:
        gc.set_threshold(*thresholds)
        for number, handler in handlers.items():
            signal.signal(number, handler)
    return CompletedProcess(arguments, status, *(stream.buffer.getvalue().decode() for stream in streams))
