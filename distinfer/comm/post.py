"""Messages between the ranks of a replica, which the launcher carries."""

import threading
from collections.abc import Callable, Hashable
from typing import Any

from distinfer.errors import Lost


class Post:
    """A message is found by its key, so the order of arrival does not matter.

    A wait has no deadline of its own: the driver watches every rank, and ends all of them if one is lost or stuck.
    """

    def __init__(self, rank: int, carry: Callable[[int, Hashable, Any], None]) -> None:
        self.rank, self._carry = rank, carry
        self._messages: dict[Hashable, Any] = {}
        self._changed = threading.Condition()
        self._closed = False

    def send(self, rank: int, key: Hashable, message: Any) -> None:
        """Does not wait for the rank to ask for it."""
        if rank == self.rank:
            self.deliver(key, message)
        else:
            self._carry(rank, key, message)

    def deliver(self, key: Hashable, message: Any) -> None:
        with self._changed:
            self._messages[key] = message
            self._changed.notify_all()

    def receive(self, key: Hashable) -> Any:
        with self._changed:
            self._changed.wait_for(lambda: key in self._messages or self._closed)
            if self._closed:
                raise Lost("the replica was ended")
            return self._messages.pop(key)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
