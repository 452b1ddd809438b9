"""Runs a schedule: one lane's kernels and collectives over numbered slots."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from distinfer.backends.base import Kernel
from distinfer.comm.communicator import Communicator
from distinfer.errors import RowFault
from distinfer.program.plan import Collective
from distinfer.program.schedule import Instruction, Schedule

if TYPE_CHECKING:
    from distinfer.backends.cuda import Stream

# Waits for a batch that has been started, and gives its outputs. Any thread may call it.
Pending = Callable[[], dict[str, Any]]


@dataclass(frozen=True)
class Exchange:
    step: Collective
    communicator: Communicator


class Executor:
    """Serves one thread at a time. `steps` are those of the plan, in order."""

    def __init__(self, steps: Sequence[Kernel | Exchange], stream: Stream | None) -> None:
        self._steps, self._stream = steps, stream
        self._scope: AbstractContextManager[None] = stream or nullcontext()

    def start(self, schedule: Schedule, inputs: Mapping[str, Any]) -> Pending:
        """On a GPU this returns once the work is queued, so that the next batch can be queued behind it."""
        slots: list[Any] = [None] * len(schedule.slots)
        for name, slot in schedule.inputs.items():
            slots[slot] = inputs[name]
        remaining = iter(schedule.instructions)
        with self._scope:
            try:
                for instruction in remaining:
                    is_last = instruction is schedule.instructions[-1]
                    results = self._do(instruction, [slots[slot] for slot in instruction.reads], is_last)
                    for slot, result in zip(instruction.writes, results, strict=True):
                        slots[slot] = result
                    for slot in instruction.frees:
                        slots[slot] = None
            except RowFault as fault:
                for step in (self._steps[later.step] for later in remaining if later.step is not None):
                    if isinstance(step, Exchange):
                        step.communicator.abstain(step.step, fault)
                raise
        done = self._stream.mark() if self._stream else None

        def outputs() -> dict[str, Any]:
            if done:
                done()
            return {name: slots[slot] for name, slot in schedule.outputs.items()}

        return outputs

    def _do(self, instruction: Instruction, arrays: list[Any], is_last: bool) -> Sequence[Any]:
        if instruction.step is not None:
            step = self._steps[instruction.step]
            return (
                step.communicator.run(step.step, arrays, self._stream) if isinstance(step, Exchange) else step(arrays)
            )
        assert self._stream is not None
        if instruction.action == "upload":
            return self._stream.upload(arrays)
        return self._stream.download(arrays, wait=not is_last)
