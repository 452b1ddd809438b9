"""The flow of micro-batches through a replica's ranks.

Only the leader decides. It numbers each micro-batch and sends every rank a header, with the inputs that the rank reads,
the outputs that it is to return, and whether to run the plain model. Every rank answers, and the last answer frees the
micro-batch's credit.
"""

import itertools
import threading
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

from distinfer.comm.post import Post
from distinfer.comm.rings import Communicators
from distinfer.errors import Lost, RowFault
from distinfer.fleet.futures import in_thread
from distinfer.program.plan import Partition, Plan
from distinfer.program.rings import Rings
from distinfer.program.schedule import Instruction
from distinfer.runtime.executor import Pending
from distinfer.runtime.machine import Machine
from distinfer.runtime.predictor import Predictor
from distinfer.runtime.tally import Clock
from distinfer.runtime.variant import Variant

LEADER = 0
_PARTITIONS = "partitions"


class Rank:
    """One thread runs this rank's micro-batches, in the leader's order, and so issues all its collectives.

    On the leader, `run` makes all ranks look like one model, whose `lanes` are the credits.
    """

    def __init__(self, post: Post, rings: Rings, credits: int) -> None:
        self._post, self.number, self.lanes = post, post.rank, credits
        self._communicators = Communicators(rings, post)
        self._credits, self._numbers = threading.Semaphore(credits), itertools.count()
        self.clock, self._computing = Clock(), Clock()
        self._answering = ThreadPoolExecutor(1, "answer")
        self._predictor: Predictor | None = None
        self.error: BaseException | None = None  # one that no row explains; the driver restarts the replica
        in_thread(self._guarded, self._loop)

    def load(self, plan: Plan, machine: Machine, variant: Variant) -> Predictor:
        """All ranks load together, while nothing is in flight."""
        self._plan, self._predictor = plan, None
        own = plan.ranks[self.number]
        self._open = self._communicators.open(own.collectives_on_gpu)
        # Engines fail no row, and our own shards agree in shape.
        self._may_fail_alone = plan.ready_made or not all(partition.on_gpu for partition in plan.partitions)
        self._predictor = Predictor(own, machine, variant, self._open)
        return self._predictor

    def run(
        self, inputs: Mapping[str, Any], outputs: tuple[str, ...] | None = None, plain: bool = False
    ) -> dict[str, Any]:
        with self._credits:
            number = next(self._numbers)
            for rank, plan in enumerate(self._plan.ranks):
                wanted = tuple(name for name in plan.outputs if outputs is None or name in outputs)
                given = {name: inputs[name] for name in plan.inputs}
                self._post.send(rank, ("header", number), (given, wanted, plain))
            answers = [self._post.receive(("answer", number, rank)) for rank in range(len(self._plan.ranks))]
        if fault := next((answer for answer in answers if isinstance(answer, RowFault)), None):
            raise fault
        for rank, (_, seconds) in enumerate(answers):
            if seconds:
                self.clock.add(f"rank {rank}", seconds)
        return {name: array for arrays, _ in answers for name, array in arrays.items()}

    def _guarded(self, work: Callable[..., None], *arguments: Any) -> None:
        try:
            with suppress(Lost):
                work(*arguments)
        except BaseException as error:
            self.error = error

    def _loop(self) -> None:
        for number in itertools.count():
            inputs, outputs, plain = self._post.receive(("header", number))
            for communicator in self._open.values():
                communicator.confirms = plain or self._may_fail_alone
            assert self._predictor is not None
            key = ("answer", number, self._post.rank)
            try:
                pending = self._predictor.start(inputs, outputs, plain, self._watch)
                self._answering.submit(self._guarded, self._answer, key, pending)
            except RowFault as fault:
                self._post.send(LEADER, key, fault)

    def _watch(self, instruction: Instruction, *_: object) -> AbstractContextManager[None]:
        """Times its partitions on the CPU. Work for a GPU is only queued here."""
        assert self._predictor is not None
        step = None if instruction.step is None else self._predictor.plan.steps[instruction.step]
        return self._computing(_PARTITIONS) if isinstance(step, Partition) and not step.on_gpu else nullcontext()

    def _answer(self, key: Hashable, pending: Pending) -> None:
        try:
            self._post.send(LEADER, key, (pending(), self._computing.take()[_PARTITIONS]))
        except RowFault as alarm:
            self._post.send(LEADER, key, alarm)
