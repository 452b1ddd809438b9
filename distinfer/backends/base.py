"""The life of a partition in any backend: load it once, then open one kernel for each lane that runs it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from distinfer.program.plan import Partition
from distinfer.program.support import Support

if TYPE_CHECKING:
    from distinfer.backends.cuda import Stream

# From a partition's inputs to its outputs, on the backend's device. Outputs are new arrays that the caller owns.
# A kernel serves one thread at a time, and raises RowFault where the rows' own values are to blame.
Kernel = Callable[[Sequence[Any]], Sequence[Any]]


class BackendRefusal(Exception):
    """The backend cannot build or load this partition here, so the next backend gets it."""

    def __init__(self, reason: str, nodes: Sequence[str] = ()) -> None:
        """`nodes` are those that it blames. A plan without them may do better."""
        super().__init__(reason)
        self.nodes = nodes


@dataclass(frozen=True)
class OperatorTime:
    name: str
    operator: str
    seconds: float


class Loaded(ABC):
    artefacts: tuple[str, ...] = ()  # cache entries that save another node the build

    @abstractmethod
    def open(self, stream: Stream | None) -> Kernel:
        """Kernels share the weights. Those on a GPU queue their work on `stream`."""

    def shrink(self) -> None:  # noqa: B027
        """Gives back what memory it holds beside the weights and the kernels' own."""

    def time_operators(self, arrays: Sequence[Any], stream: Stream | None) -> list[OperatorTime]:
        """In the order in which they run, where the backend tells."""
        return []

    def layers(self) -> Any:
        """What a compiled form holds, where the backend tells."""
        return None


class Backend(Support, Protocol):
    @property
    def identity(self) -> str:
        """All that decides what it builds, besides the partition: versions, settings, the kind of GPU."""

    def load(self, partition: Partition) -> Loaded: ...
