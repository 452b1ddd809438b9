"""One rank's plan, loaded and ready to run."""

import functools
import queue
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Protocol

from distinfer.backends.base import Backend, BackendRefusal, Kernel
from distinfer.comm.communicator import Communicator
from distinfer.job.schema import TensorRT
from distinfer.program.plan import Collective, Partition, RankPlan
from distinfer.program.schedule import schedule
from distinfer.runtime.executor import Exchange, Executor, Pending
from distinfer.runtime.machine import Machine


class Model(Protocol):
    """Arrays in, arrays out, on one rank or several. Up to `lanes` threads run at once; others wait their turn."""

    lanes: int

    def run(self, inputs: Mapping[str, Any], outputs: tuple[str, ...] | None = None) -> dict[str, Any]:
        """Only `outputs` are copied back from a GPU. Raises RowFault where some row is to blame."""


class Predictor:
    """Lanes share the weights. A rank with `communicators` has one lane, which keeps its collectives in order.

    A partition that its backend cannot build or load here goes to the next one: `plan` and `notes` tell.
    """

    def __init__(
        self,
        plan: RankPlan,
        machine: Machine,
        options: TensorRT,
        communicators: Mapping[int, Communicator] | None = None,
    ) -> None:
        self.lanes = machine.lanes(plan.weight_bytes, plan.on_gpu) if communicators is None else 1
        self.notes: list[str] = []
        self.artefacts: list[str] = []
        self.blamed_nodes: list[str] = []
        self._streams = [machine.new_stream() if plan.needs_stream else None for _ in range(self.lanes)]
        backends = machine.backends(options, self.lanes)
        loaded = [
            (step, [Exchange(step, (communicators or {})[step.ring])])
            if isinstance(step, Collective)
            else self._load(step, backends)
            for step in plan.steps
        ]
        self.plan = replace(plan, steps=tuple(step for step, _ in loaded))
        self._schedule = functools.cache(functools.partial(schedule, self.plan))
        self._idle: queue.LifoQueue[Executor] = queue.LifoQueue()
        for lane, stream in enumerate(self._streams):
            self._idle.put(Executor([by_lane[lane] for _, by_lane in loaded], stream))

    def _load(
        self, partition: Partition, backends: Sequence[Backend]
    ) -> tuple[Partition | Collective, Sequence[Kernel | Exchange]]:
        first = [backend.name for backend in backends].index(partition.backend)
        for backend in backends[first:]:
            try:
                loaded = backend.load(partition)
                kernels = [loaded.open(stream) for stream in self._streams]
            except BackendRefusal as refusal:
                self.notes.append(f"{backend.name} refuses {sum(partition.operators.values())} nodes: {refusal}")
                self.blamed_nodes += refusal.nodes
                continue
            self.artefacts += [partition.graph, *loaded.artefacts]
            return replace(partition, backend=backend.name, on_gpu=backend.on_gpu), kernels
        raise AssertionError("the last backend refuses nothing")

    def run(self, inputs: Mapping[str, Any], outputs: tuple[str, ...] | None = None) -> dict[str, Any]:
        with self._lane() as executor:
            return executor.start(self._schedule(self.plan.outputs if outputs is None else outputs), inputs)()

    def start(self, inputs: Mapping[str, Any], outputs: tuple[str, ...]) -> Pending:
        """Gives the lane back before a GPU has finished."""
        with self._lane() as executor:
            return executor.start(self._schedule(outputs), inputs)

    @contextmanager
    def _lane(self) -> Iterator[Executor]:
        executor = self._idle.get()
        try:
            yield executor
        finally:
            self._idle.put(executor)
