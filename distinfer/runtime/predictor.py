"""One rank's plan, loaded and ready to run. It is also the engine inside `distinfer.Predictor`."""

from __future__ import annotations

import copy
import functools
import queue
import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Protocol

from distinfer.backends.base import Backend, BackendRefusal, Kernel, Loaded
from distinfer.comm.communicator import Communicator
from distinfer.program.plan import Collective, Partition, RankPlan
from distinfer.program.schedule import schedule
from distinfer.runtime.executor import Exchange, Executor, Pending, Watcher, is_on_gpu
from distinfer.runtime.machine import Machine
from distinfer.runtime.tally import Clock
from distinfer.runtime.variant import Variant

if TYPE_CHECKING:
    from distinfer.backends.cuda import Stream


class Model(Protocol):
    """Arrays in, arrays out, on one rank or several. Up to `lanes` threads run at once; others wait their turn."""

    lanes: int
    clock: Clock  # to which a split model adds the time of each rank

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
        lanes: int | None = None,
        stream: Any = None,
    ) -> None:
        """`stream` is a caller's, for a single lane."""
        self.lanes = lanes or (machine.lanes(plan.weight_bytes, plan.on_gpu) if communicators is None else 1)
        self.clock = Clock()
        self.notes: list[str] = []
        self.artefacts: list[str] = []
        self.blamed_nodes: list[str] = []
        self._machine, self._communicators, self._callers_stream = machine, communicators, stream
        self._has_streams = plan.needs_stream or variant.on_gpu
        backends = {backend.name: backend for backend in machine.backends(variant, self.lanes)}
        streams = self._new_streams()
        opened = [self._load(step, backends, streams) for step in plan.steps]
        self.plan = replace(plan, steps=tuple(step for step, _, _ in opened))
        self.loaded = [loaded for _, loaded, _ in opened]
        self._schedule = functools.cache(functools.partial(schedule, self.plan))
        self._fill(streams, [by_lane for _, _, by_lane in opened])
        rescoring = machine.for_rescoring(plan.weight_bytes)
        self._lock, exact = threading.Lock(), Variant(on_gpu=self._has_streams)
        self._open_plain = functools.cache(
            functools.partial(Predictor, plan.plain(), rescoring, exact, communicators, lanes)
        )

    def _new_streams(self) -> list[Stream | None]:
        return [
            self._machine.new_stream(self._callers_stream) if self._has_streams else None for _ in range(self.lanes)
        ]

    def _fill(self, streams: Sequence[Stream | None], steps: Sequence[Sequence[Kernel | Exchange]]) -> None:
        self._idle: queue.SimpleQueue[Executor] = queue.SimpleQueue()
        for lane, stream in enumerate(streams):
            self._idle.put(Executor([by_lane[lane] for by_lane in steps], stream))

    def _load(
        self, step: Partition | Collective, backends: Mapping[str, Backend], streams: Sequence[Stream | None]
    ) -> tuple[Partition | Collective, Loaded | None, Sequence[Kernel | Exchange]]:
        if isinstance(step, Collective):
            return step, None, [Exchange(step, (self._communicators or {})[step.ring])]
        try:
            loaded = backends[step.backend].load(step)
            kernels = [loaded.open(stream) for stream in streams]
        except BackendRefusal as refusal:
            self.notes.append(f"{step.backend} refuses {sum(step.operators.values())} nodes: {refusal}")
            self.blamed_nodes += refusal.nodes
            return self._load(step.plain(), backends, streams)
        self.artefacts += [*step.entries, *loaded.artefacts]
        return step, loaded, kernels

    def with_lanes(self, lanes: int, stream: Any = None) -> Predictor:
        """Another on the same weights, with fresh lanes. Not for a rank of several."""
        twin = copy.copy(self)
        twin.lanes, twin._callers_stream = lanes, stream
        streams = twin._new_streams()
        twin._fill(streams, [[loaded.open(own) for own in streams] for loaded in self.loaded if loaded])
        return twin

    def shrink(self) -> None:
        for loaded in filter(None, self.loaded):
            loaded.shrink()
        self._open_plain.cache_clear()

    def run(
        self,
        inputs: Mapping[str, Any],
        outputs: tuple[str, ...] | None = None,
        plain: bool = False,
        leave_on_gpu: bool = False,
        watcher: Watcher | None = None,
    ) -> dict[str, Any]:
        if plain:
            return self._plain().run(inputs, outputs, leave_on_gpu=leave_on_gpu)
        on_gpu = tuple(name for name, array in inputs.items() if is_on_gpu(array)) if self._has_streams else ()
        steps = self._schedule(self.plan.outputs if outputs is None else outputs, on_gpu, leave_on_gpu)
        executor = self._idle.get()
        try:
            return executor.start(steps, inputs, watcher)()
        finally:
            self._idle.put(executor)

    def start(
        self, inputs: Mapping[str, Any], outputs: tuple[str, ...], plain: bool = False, watcher: Watcher | None = None
    ) -> Pending:
        """Gives the lane back before a GPU has finished."""
        if plain:
            return self._plain().start(inputs, outputs)
        executor = self._idle.get()
        try:
            return executor.start(self._schedule(outputs), inputs, watcher)
        finally:
            self._idle.put(executor)

    def _plain(self) -> Predictor:
        with self._lock:
            return self._open_plain()
