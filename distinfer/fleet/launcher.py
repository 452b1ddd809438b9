"""What the driver needs from a way of starting workers, and the way that needs no Ray."""

from collections.abc import Hashable, Sequence
from concurrent.futures import Future
from typing import Any, Protocol

from distinfer.fleet.worker import Worker


class Lost(Exception):
    """A worker's process or node is gone. No row is to blame."""


class Replica(Protocol):
    def call(self, method: str, *arguments: Any) -> Future[Any]:
        """Calls the worker, once it has been placed. The future fails with Lost if it dies."""

    def kill(self) -> None: ...


class Launcher(Protocol):
    @property
    def on_gpu(self) -> bool: ...

    @property
    def description(self) -> str: ...

    def slots(self) -> Sequence[Hashable]:
        """The places for replicas that exist now."""

    def launch(self, slot: Hashable) -> Replica: ...


class InProcess:
    """One rank inside this process, since starting and stopping Ray takes longer than a small job."""

    def __init__(self, cores: int, on_gpu: bool, replicas: int = 1, description: str = "in this process") -> None:
        """The last two are for planning a job that will run elsewhere."""
        self._cores, self.on_gpu, self._replicas, self.description = cores, on_gpu, replicas, description

    def slots(self) -> Sequence[Hashable]:
        return range(self._replicas)

    def launch(self, slot: Hashable) -> Replica:
        return _LocalReplica(Worker(self._cores))


class _LocalReplica:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        return self._worker.serve(method, *arguments)

    def kill(self) -> None:
        self._worker.close()
