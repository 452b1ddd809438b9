"""A rank's plan as a flat list of instructions over numbered slots, with its copies and frees."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from distinfer.program.plan import Partition, RankPlan


@dataclass(frozen=True)
class Instruction:
    action: Literal["upload", "download", "run"]
    reads: tuple[int, ...]
    writes: tuple[int, ...]
    step: int | None = None  # of the plan, for "run"
    frees: tuple[int, ...] = ()  # slots that nothing reads after this


@dataclass(frozen=True)
class Schedule:
    slots: tuple[str, ...]  # the tensor in each; one that is on both the host and the GPU has two
    inputs: dict[str, int]
    outputs: dict[str, int]
    alarms: tuple[int, ...]
    instructions: tuple[Instruction, ...]


def schedule(
    plan: RankPlan, outputs: Sequence[str], given_on_gpu: Collection[str] = (), leave_on_gpu: bool = False
) -> Schedule:
    """Unless said otherwise, inputs and `outputs` are on the host. A tensor crosses to the other side at most once."""
    slots: dict[tuple[str, bool], int] = {}
    instructions: list[Instruction] = []

    def new_slot(name: str, on_gpu: bool) -> int:
        return slots.setdefault((name, on_gpu), len(slots))

    def bring(names: Sequence[str], on_gpu: bool) -> tuple[int, ...]:
        if absent := [name for name in names if (name, on_gpu) not in slots]:
            sources = tuple(slots[name, not on_gpu] for name in absent)
            targets = tuple(new_slot(name, on_gpu) for name in absent)
            instructions.append(Instruction("upload" if on_gpu else "download", sources, targets))
        return tuple(slots[name, on_gpu] for name in names)

    inputs = {name: new_slot(name, name in given_on_gpu) for name in plan.inputs}
    for number, step in enumerate(plan.steps):
        on_gpu = step.on_gpu if isinstance(step, Partition) else plan.collectives_on_gpu
        reads = bring(step.inputs, on_gpu)
        made = step.results if isinstance(step, Partition) else step.outputs
        instructions.append(Instruction("run", reads, tuple(new_slot(name, on_gpu) for name in made), number))
    alarms = [partition.alarm for partition in plan.partitions if partition.alarm]
    ends = (*bring(outputs, True), *bring(alarms, False)) if leave_on_gpu else bring([*outputs, *alarms], False)
    results = dict(zip(outputs, ends, strict=False))

    needed_later = set(ends)
    for position, instruction in reversed(list(enumerate(instructions))):
        touched = {*instruction.reads, *instruction.writes}
        instructions[position] = replace(instruction, frees=tuple(sorted(touched - needed_later)))
        needed_later |= touched
    return Schedule(tuple(name for name, _ in slots), inputs, results, ends[len(outputs) :], tuple(instructions))
