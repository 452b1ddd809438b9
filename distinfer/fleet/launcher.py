"""What the driver needs from a way of starting workers, and the way that needs no Ray."""

from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, Protocol

from distinfer.errors import Lost
from distinfer.fleet.futures import OpenCalls, gathered, in_thread
from distinfer.fleet.placement import Slot
from distinfer.fleet.supervisor import Guard
from distinfer.fleet.watch import PATIENCE_WHILE_STARTING
from distinfer.fleet.worker import Worker

_MOST_CLOSING_SECONDS = 10.0


class NodeLost(Lost):
    """The worker went with its machine, which says nothing about its rows."""


class Replica(Protocol):
    ranks: int

    def call(self, rank: int, method: str, *arguments: Any) -> Future[Any]:
        """Calls a worker, once it has been placed. The future fails with Lost if it dies or is killed."""

    def kill(self) -> None:
        """Ends all its ranks."""


def call_all(replica: Replica, method: str, *arguments: Any) -> Future[list[Any]]:
    return gathered([replica.call(rank, method, *arguments) for rank in range(replica.ranks)])


class Launcher(Protocol):
    on_gpu: bool
    description: str

    def slots(self) -> Sequence[Slot]:
        """The places for replicas that exist now."""

    def launch(self, slot: Slot, ranks: int | None = None) -> Replica:
        """`ranks` limits it to its first ones, which is enough to plan."""

    def shrunk(self, replica: Replica) -> Slot | None:
        """For a replica that waits for cores which others hold: its slot with those that are free."""


class InProcess:
    """One rank inside this process, since starting and stopping Ray takes longer than a small job.

    Once a worker has been lost, the next ones run in a child process.
    """

    def __init__(self, slots: Sequence[Slot], cores: int, on_gpu: bool, description: str) -> None:
        """There is one slot, unless the job is only planned here and will run elsewhere."""
        self._slots, self._cores, self.on_gpu, self.description = slots, cores, on_gpu, description
        self.keeps_apart = False

    def slots(self) -> Sequence[Slot]:
        return self._slots

    def launch(self, slot: Slot, ranks: int | None = None) -> Replica:
        if self.keeps_apart:
            from distinfer.fleet.child import ChildReplica

            return ChildReplica(self._cores)
        self.keeps_apart = True
        return _LocalReplica(Worker(self._cores))

    def shrunk(self, replica: Replica) -> Slot | None:
        return None


class _LocalReplica:
    ranks = 1

    def __init__(self, worker: Worker) -> None:
        self._worker, self._guard, self._open_calls = worker, Guard(), OpenCalls()
        self._deadline = _MOST_CLOSING_SECONDS

    def call(self, rank: int, method: str, *arguments: Any) -> Future[Any]:
        if method == "open":
            self._deadline = arguments[0].job.parallel.deadline
            self._guard.allow(self._deadline * PATIENCE_WHILE_STARTING)
        elif method == "start":
            self._guard.allow(self._deadline)
        return self._open_calls.add(self._worker.serve(method, *arguments))

    def kill(self) -> None:
        """A thread cannot be killed, so one that is stuck is left behind."""
        self._open_calls.fail(Lost("the replica was ended"))
        try:
            with suppress(TimeoutError):
                in_thread(self._worker.close).result(min(self._deadline, _MOST_CLOSING_SECONDS))
        finally:
            self._guard.drop()
