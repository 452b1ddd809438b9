"""Carries messages between the ranks of a replica that share a machine, in a fraction of the time of a Ray call."""

import hashlib
import os
import pickle
import sys
import threading
from collections.abc import Callable, Hashable
from contextlib import suppress
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Connection, Listener
from typing import Any, BinaryIO, Literal

_MOST_WAITING = 64


class Neighbours:
    """Over Unix sockets that have no file, and that answer only to the replica's `secret`. Only Linux has those."""

    def __init__(self, rank: int, secret: bytes, deliver: Callable[[Hashable, Any], None]) -> None:
        self._secret, self._deliver = secret, deliver
        self._lines: dict[int, BinaryIO | None] = {}
        self._lock = threading.Lock()
        if sys.platform == "linux":
            _in_background(self._accept, Listener(self.address(rank), "AF_UNIX", _MOST_WAITING, secret))

    def address(self, rank: int) -> str:
        return f"\0distinfer-{hashlib.sha256(self._secret).hexdigest()[:32]}-{rank}"

    def send(self, rank: int, key: Hashable, message: Any) -> bool:
        """False for a rank on another machine. One that has died is the driver's to notice."""
        with self._lock:
            if rank not in self._lines:
                self._lines[rank] = None
                with suppress(OSError, EOFError, AuthenticationError):
                    self._lines[rank] = _as_file(Client(self.address(rank), "AF_UNIX", self._secret), "wb")
            if (line := self._lines[rank]) is None:
                return False
            with suppress(ConnectionError):
                pickle.dump((key, message), line, pickle.HIGHEST_PROTOCOL)
                line.flush()
            return True

    def _accept(self, listener: Listener) -> None:
        while True:
            with suppress(ConnectionError, EOFError, AuthenticationError):
                _in_background(self._receive, _as_file(listener.accept(), "rb"))

    def _receive(self, line: BinaryIO) -> None:
        with line, suppress(OSError, EOFError, pickle.UnpicklingError):  # cut short by its sender's death
            while True:
                self._deliver(*pickle.load(line))


def _as_file(connection: "Connection[Any, Any]", mode: Literal["rb", "wb"]) -> BinaryIO:
    """Pickle moves a tensor between a file and its array without the copies that a connection makes."""
    with connection:
        return open(os.dup(connection.fileno()), mode)


def _in_background(work: Callable[[Any], None], argument: Any) -> None:
    threading.Thread(target=work, args=(argument,), name="neighbours", daemon=True).start()
