"""What the driver needs from a way of starting workers, and the way that needs no Ray."""

from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, Protocol

from distinfer.fleet.futures import gathered
from distinfer.fleet.placement import Slot
from distinfer.fleet.worker import Worker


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
    can_kill: bool  # whether a worker that is stuck can be ended

    def slots(self) -> Sequence[Slot]:
        """The places for replicas that exist now."""

    def launch(self, slot: Slot, ranks: int | None = None) -> Replica:
        """`ranks` limits it to its first ones, which is enough to plan."""

    def shrunk(self, replica: Replica) -> Slot | None:
        """For a replica that waits for cores which others hold: its slot with those that are free."""


class InProcess:
    """One rank inside this process, since starting and stopping Ray takes longer than a small job."""

    can_kill = False

    def __init__(self, slots: Sequence[Slot], cores: int, on_gpu: bool, description: str) -> None:
        """There is one slot, unless the job is only planned here and will run elsewhere."""
        self._slots, self._cores, self.on_gpu, self.description = slots, cores, on_gpu, description

    def slots(self) -> Sequence[Slot]:
        return self._slots

    def launch(self, slot: Slot, ranks: int | None = None) -> Replica:
        return _LocalReplica(Worker(self._cores))

    def shrunk(self, replica: Replica) -> Slot | None:
        return None


class _LocalReplica:
    ranks = 1

    def __init__(self, worker: Worker) -> None:
        self._worker = worker

    def call(self, rank: int, method: str, *arguments: Any) -> Future[Any]:
        return self._worker.serve(method, *arguments)

    def kill(self) -> None:
        self._worker.close()
