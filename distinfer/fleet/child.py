"""One rank in a child of this process, where it can die or be killed alone. Starts much faster than Ray."""

import itertools
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import traceback
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

from distinfer.errors import DistinferError, Lost
from distinfer.fleet.futures import OpenCalls, Threads, in_thread
from distinfer.fleet.supervisor import end_with, ending
from distinfer.fleet.worker import Worker


class ChildReplica:
    ranks = 1

    def __init__(self, cores: int) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, *map(str, (theirs.fileno(), cores, os.getpid()))],
                env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                stdin=subprocess.DEVNULL,
                stdout=2,  # a step may print, and stdout is for the result
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is the driver's, and what a step starts ends with it
            )
        self._connection, self._sending = Connection(ours.detach()), Threads(1, "send")
        self._numbers, self._open_calls = itertools.count(), OpenCalls()
        self._by_number: dict[int, Future[Any]] = {}
        in_thread(self._receive)
        # Not by the connection's end, since a process that a step has forked may keep that open.
        in_thread(lambda: self._open_calls.fail(Lost(ending(self._process.wait()))))

    def call(self, rank: int, method: str, *arguments: Any) -> Future[Any]:
        future = self._by_number[number := next(self._numbers)] = self._open_calls.add(Future[Any]())
        if not future.done():
            self._sending.submit(self._connection.send_bytes, pickle.dumps((number, method, arguments)))
        return future

    def _receive(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                number, result, error = self._connection.recv()
                with suppress(InvalidStateError):
                    future = self._by_number.pop(number)
                    future.set_exception(error) if error else future.set_result(result)

    def kill(self) -> None:
        self._open_calls.fail(Lost("the replica was ended"))
        self._sending.close()
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


def _serve(descriptor: int, cores: int, parent: int) -> None:
    end_with(parent)
    connection, worker, sending = Connection(descriptor), Worker(cores), threading.Lock()

    def answer(number: int, done: Future[Any]) -> None:
        if (error := done.exception()) and not isinstance(error, DistinferError | Lost):
            error = RuntimeError("".join(traceback.format_exception(error)))  # which pickle would drop
        with sending:
            connection.send((number, None if error else done.result(), error))

    with suppress(EOFError, ConnectionError):
        while True:
            number, method, arguments = connection.recv()
            worker.serve(method, *arguments).add_done_callback(partial(answer, number))


if __name__ == "__main__":
    _serve(*map(int, sys.argv[1:]))
