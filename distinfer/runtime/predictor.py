"""One rank's plan, loaded and ready to run."""

import functools
import queue
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Protocol

from distinfer.backends.base import Backend, BackendRefusal, Kernel
from distinfer.comm.communicator import Communicator
from distinfer.program.plan import Collective, Partition, RankPlan
from distinfer.program.schedule import Schedule, schedule
from distinfer.runtime.executor import Exchange, Executor, Pending, is_on_gpu
from distinfer.runtime.machine import Machine
from distinfer.runtime.variant import Variant


class Model(Protocol):
    """Arrays in, arrays out, on one rank or several. Up to `lanes` threads run at once; others wait their turn."""

    lanes: int

    def run(
        self, inputs: Mapping[str, Any], outputs: tuple[str, ...] | None = None, plain: bool = False
    ) -> dict[str, Any]:
        """Only `outputs` are copied back from a GPU. Raises RowFault where some row is to blame.

        `plain` asks for the model in fp32 on the CPU.
        """


class Predictor:
    """Lanes share the weights. A rank with `communicators` has one lane, which keeps its collectives in order.

    A partition that its backend cannot build or load here runs on the CPU: `plan` and `notes` tell.
    """

    def __init__(
        self,
        plan: RankPlan,
        machine: Machine,
        variant: Variant,
        communicators: Mapping[int, Communicator] | None = None,
        has_streams: bool = False,
    ) -> None:
        self.lanes = machine.lanes(plan.weight_bytes, plan.on_gpu) if communicators is None else 1
        self.notes: list[str] = []
        self.artefacts: list[str] = []
        self.blamed_nodes: list[str] = []
        self._streams = [machine.new_stream() if has_streams or plan.needs_stream else None for _ in range(self.lanes)]
        backends = {backend.name: backend for backend in machine.backends(variant, self.lanes)}
        loaded = [
            (step, [Exchange(step, (communicators or {})[step.ring])])
            if isinstance(step, Collective)
            else self._load(step, backends)
            for step in plan.steps
        ]
        self.plan = replace(plan, steps=tuple(step for step, _ in loaded))
        self._schedule = functools.cache(functools.partial(schedule, self.plan))
        self._lock = threading.Lock()
        self._open_plain = functools.cache(
            functools.partial(
                Predictor,
                plan.plain(),
                machine.for_rescoring(plan.weight_bytes),
                Variant(),
                communicators,
                plan.needs_stream,
            )
        )
        self._idle: queue.LifoQueue[Executor] = queue.LifoQueue()
        for lane, stream in enumerate(self._streams):
            self._idle.put(Executor([by_lane[lane] for _, by_lane in loaded], stream))

    def _load(
        self, partition: Partition, backends: Mapping[str, Backend]
    ) -> tuple[Partition | Collective, Sequence[Kernel | Exchange]]:
        try:
            loaded = backends[partition.backend].load(partition)
            kernels = [loaded.open(stream) for stream in self._streams]
        except BackendRefusal as refusal:
            self.notes.append(f"{partition.backend} refuses {sum(partition.operators.values())} nodes: {refusal}")
            self.blamed_nodes += refusal.nodes
            return self._load(partition.plain(), backends)
        self.artefacts += [*partition.entries, *loaded.artefacts]
        return partition, kernels

    def run(
        self, inputs: Mapping[str, Any], outputs: tuple[str, ...] | None = None, plain: bool = False
    ) -> dict[str, Any]:
        if plain:
            return self._plain().run(inputs, outputs)
        with self._lane() as executor:
            return executor.start(self._schedule_for(inputs, outputs), inputs)()

    def start(self, inputs: Mapping[str, Any], outputs: tuple[str, ...], plain: bool = False) -> Pending:
        """Gives the lane back before a GPU has finished."""
        if plain:
            return self._plain().start(inputs, outputs)
        with self._lane() as executor:
            return executor.start(self._schedule_for(inputs, outputs), inputs)

    def _schedule_for(self, inputs: Mapping[str, Any], outputs: tuple[str, ...] | None) -> Schedule:
        on_gpu = tuple(name for name, array in inputs.items() if is_on_gpu(array)) if self._streams[0] else ()
        return self._schedule(self.plan.outputs if outputs is None else outputs, on_gpu)

    def _plain(self) -> "Predictor":
        with self._lock:
            return self._open_plain()

    @contextmanager
    def _lane(self) -> Iterator[Executor]:
        executor = self._idle.get()
        try:
            yield executor
        finally:
            self._idle.put(executor)
