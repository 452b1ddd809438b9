"""Runs a schedule: one lane's kernels over numbered slots."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

from distinfer.backends.base import Kernel
from distinfer.program.schedule import Instruction, Schedule

if TYPE_CHECKING:
    from distinfer.backends.cuda import Stream


class Executor:
    """Serves one thread at a time. `kernels` are those of the plan's partitions, in order."""

    def __init__(self, kernels: Sequence[Kernel], stream: Stream | None) -> None:
        self._kernels, self._stream = kernels, stream
        self._scope: AbstractContextManager[None] = stream or nullcontext()

    def run(self, schedule: Schedule, inputs: Mapping[str, Any]) -> dict[str, Any]:
        slots: list[Any] = [None] * len(schedule.slots)
        for name, slot in schedule.inputs.items():
            slots[slot] = inputs[name]
        with self._scope:
            for instruction in schedule.instructions:
                results = self._kernel(instruction)([slots[slot] for slot in instruction.reads])
                for slot, result in zip(instruction.writes, results, strict=True):
                    slots[slot] = result
                for slot in instruction.frees:
                    slots[slot] = None
        return {name: slots[slot] for name, slot in schedule.outputs.items()}

    def _kernel(self, instruction: Instruction) -> Kernel:
        if instruction.partition is not None:
            return self._kernels[instruction.partition]
        assert self._stream is not None
        return self._stream.upload if instruction.action == "upload" else self._stream.download
