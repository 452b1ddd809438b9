"""One rank's plan, loaded and ready to run."""

import functools
import queue
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from distinfer.backends.base import Backend, BackendRefusal, Kernel
from distinfer.job.schema import TensorRT
from distinfer.program.plan import Partition, RankPlan
from distinfer.program.schedule import schedule
from distinfer.runtime.executor import Executor
from distinfer.runtime.machine import Machine


class Predictor:
    """Arrays in, arrays out. Up to `lanes` threads run at once, on shared weights; others wait their turn.

    A partition that its backend cannot build or load here goes to the next one: `plan` and `notes` tell.
    """

    def __init__(self, plan: RankPlan, machine: Machine, options: TensorRT) -> None:
        self.lanes = machine.lanes(plan.weight_bytes, plan.on_gpu)
        self.notes: list[str] = []
        self.artefacts: list[str] = []
        self.blamed_nodes: list[str] = []
        self._streams = [machine.new_stream() if plan.on_gpu else None for _ in range(self.lanes)]
        backends = machine.backends(options, self.lanes)
        loaded = [self._load(partition, backends) for partition in plan.partitions]
        self.plan = replace(plan, partitions=tuple(partition for partition, _ in loaded))
        self._schedule = functools.cache(functools.partial(schedule, self.plan))
        self._idle: queue.LifoQueue[Executor] = queue.LifoQueue()
        for lane, stream in enumerate(self._streams):
            self._idle.put(Executor([kernels[lane] for _, kernels in loaded], stream))

    def _load(self, partition: Partition, backends: Sequence[Backend]) -> tuple[Partition, list[Kernel]]:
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
        """Only `outputs` are copied back from a GPU."""
        executor = self._idle.get()
        try:
            return executor.run(self._schedule(outputs or self.plan.outputs), inputs)
        finally:
            self._idle.put(executor)
