"""Runs a schedule: one lane's kernels and collectives over numbered slots."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from distinfer.backends.base import Kernel
from distinfer.comm.communicator import Communicator
from distinfer.errors import Alarm, RowFault, TooLarge, one_line
from distinfer.program.plan import Collective
from distinfer.program.schedule import Instruction, Schedule

if TYPE_CHECKING:
    from distinfer.backends.cuda import Stream

# Waits for a batch that has been started, and gives its outputs. Any thread may call it.
Pending = Callable[[], dict[str, Any]]


# Stands around each instruction, and gets what that reads.
Watcher = Callable[[Instruction, Sequence[Any], "Stream | None"], AbstractContextManager[object]]
_UNWATCHED = nullcontext()


def is_on_gpu(array: Any) -> bool:
    return not isinstance(array, np.ndarray | list | dict)


@dataclass(frozen=True)
class Exchange:
    step: Collective
    communicator: Communicator


class Executor:
    """Serves one thread at a time. `steps` are those of the plan, in order."""

    def __init__(self, steps: Sequence[Kernel | Exchange], stream: Stream | None) -> None:
        self._steps, self._stream = steps, stream
        self._scope: AbstractContextManager[None] = stream or nullcontext()

    def start(self, schedule: Schedule, inputs: Mapping[str, Any], watcher: Watcher | None = None) -> Pending:
        """On a GPU this returns once the work is queued, so that the next batch can be queued behind it."""
        slots: list[Any] = [None] * len(schedule.slots)
        remaining = iter(schedule.instructions)
        with self._scope:
            for name, slot in schedule.inputs.items():
                given = inputs[name]
                slots[slot] = self._stream.adopt(given) if self._stream and is_on_gpu(given) else given
            try:
                for instruction in remaining:
                    is_last = instruction is schedule.instructions[-1]
                    arrays = [slots[slot] for slot in instruction.reads]
                    with watcher(instruction, arrays, self._stream) if watcher else _UNWATCHED:
                        results = self._do(instruction, arrays, is_last)
                    for slot, result in zip(instruction.writes, results, strict=True):
                        slots[slot] = result
                    for slot in instruction.frees:
                        slots[slot] = None
            except (RowFault, MemoryError) as error:
                steps = [self._steps[later.step] for later in remaining if later.step is not None]
                exchanges = [step for step in steps if isinstance(step, Exchange)]
                if isinstance(error, MemoryError) and not self._all_will_hear(instruction, exchanges):
                    raise
                fault = error if isinstance(error, RowFault) else TooLarge(one_line(error))
                for exchange in exchanges:
                    exchange.communicator.abstain(exchange.step, fault)
                raise fault from error.__cause__
        done = self._stream.mark() if self._stream else None

        def outputs() -> dict[str, Any]:
            if done:
                done()
            if schedule.alarms and not all(slots[slot] <= 1 for slot in schedule.alarms):
                raise Alarm("a value lies beyond the range that this form of the model holds")
            return {name: slots[slot] for name, slot in schedule.outputs.items()}

        return outputs

    def _all_will_hear(self, failed: Instruction, exchanges: Sequence[Exchange]) -> bool:
        """Partners that are inside a collective, or enter it without a message, could only be ended."""
        is_inside = failed.step is not None and isinstance(self._steps[failed.step], Exchange)
        return not is_inside and all(own.step.is_pairwise or own.communicator.confirms for own in exchanges)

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
