"""One rank's end of a ring: the interface that NCCL and the CPU's transport share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from distinfer.comm.post import Post
from distinfer.errors import RowFault
from distinfer.program.plan import Collective

if TYPE_CHECKING:
    from distinfer.backends.cuda import Stream


class Communicator(ABC):
    """One thread uses it, and all members issue the same collectives in the same order.

    A rank whose batch has failed keeps that order by abstaining, which fails the batch for its partners too.
    """

    def __init__(self, ring: int, members: Sequence[int], post: Post) -> None:
        self._name, self._members, self._post = (type(self).__name__, ring), members, post
        self.position, self.size = members.index(post.rank), len(members)
        # Whether a reduction that needs no message has one all the same, so that a lone fault cannot hang it.
        self.confirms = True
        self._turns: Counter[int] = Counter()  # collectives so far with each other member

    @abstractmethod
    def run(self, step: Collective, arrays: Sequence[Any], stream: Stream | None) -> Sequence[Any]:
        """From the step's inputs to its outputs. Raises RowFault where a partner has abstained."""

    def abstain(self, step: Collective, fault: RowFault) -> None:
        self._messages(step, fault)

    def exchange(self, step: Collective, message: Any) -> list[Any]:
        """Gives each partner that expects one a message. Returns those for this rank, with its own in its place."""
        heard = self._messages(step, message)
        if fault := next((other for other in heard if isinstance(other, RowFault)), None):
            raise fault
        return heard

    def share_of(self, length: int) -> slice:
        """This rank's part of a reduce-scatter. The last ranks get less where the length does not divide."""
        share = -(-length // self.size)
        return slice(share * self.position, share * (self.position + 1))

    def take_turn(self, step: Collective) -> list[int]:
        """Counts a collective, even one that needs no message, so that no message is ever taken for another's."""
        partners = [step.peer] if step.is_pairwise else list(range(self.size))
        self._turns.update(partners)
        return partners

    def _messages(self, step: Collective, message: Any) -> list[Any]:
        partners = self.take_turn(step)
        for other in partners if step.kind != "receive" else ():
            self._post.send(self._members[other], (self._name, self.position, self._turns[other]), message)
        senders = partners if step.kind != "send" else ()
        return [self._post.receive((self._name, other, self._turns[other])) for other in senders]


def require_one_shape(shapes: Sequence[tuple[int, ...]]) -> None:
    if len(set(shapes)) > 1:
        raise RowFault(f"the ranks reduce tensors of the shapes {[list(shape) for shape in shapes]}")
