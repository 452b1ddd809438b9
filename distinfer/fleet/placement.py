"""Decides where replicas go and what each gets, from the nodes' resources alone."""

from collections.abc import Sequence
from dataclasses import dataclass

from distinfer.errors import Refused

_AT = ("parallel", "replicas")


@dataclass(frozen=True)
class Node:
    id: str
    cpus: int
    gpus: int


@dataclass(frozen=True)
class Slot:
    """The place of one replica. Without `node`, Ray chooses one."""

    number: int
    cpus: int
    gpus: int
    node: str | None = None


def default_slots(nodes: Sequence[Node], on_gpu: bool) -> list[Slot]:
    """One replica for each GPU, or for each node with CPUs. A node's cores are shared out evenly."""
    if on_gpu:
        return [Slot(number, node.cpus // node.gpus, 1, node.id) for node in nodes for number in range(node.gpus)]
    return [Slot(0, node.cpus, 0, node.id) for node in nodes if node.cpus]


def requested_slots(nodes: Sequence[Node], on_gpu: bool, replicas: int, may_grow: bool) -> list[Slot]:
    """Equal replicas, each with as many cores as still lets all of them fit."""

    def fitting(cpus: int) -> int:
        return sum(min(node.cpus // cpus, node.gpus if on_gpu else replicas) for node in nodes)

    have, unit = (sum(node.gpus for node in nodes), "GPU") if on_gpu else (sum(node.cpus for node in nodes), "CPU")
    if have < replicas and not may_grow:
        raise Refused(f"{replicas} replicas need {replicas} {unit}s, and there are {have}", _AT)
    most = max((node.cpus for node in nodes), default=0)
    # Replicas on GPUs may outnumber the cores, and then reserve none.
    cpus = next((cpus for cpus in range(most, 0, -1) if fitting(cpus) >= replicas), 0 if on_gpu else 1)
    return [Slot(number, cpus, int(on_gpu)) for number in range(replicas)]
