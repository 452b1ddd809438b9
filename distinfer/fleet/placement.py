"""Decides how many replicas there are and what each rank gets, from the nodes' resources alone."""

import bisect
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from distinfer.errors import Refused
from distinfer.program.topology import Topology

_SHARES_OF_A_CORE = (0.5, 0.25)  # so that a split model can be tried on a laptop


@dataclass(frozen=True)
class Node:
    id: str
    cpus: int
    gpus: int


@dataclass(frozen=True)
class Slot:
    """The place of one replica, whose ranks get `cpus` each. Without `node`, Ray chooses the nodes."""

    number: int
    node: str | None = None
    cpus: float = field(default=1, compare=False)


@dataclass(frozen=True)
class Demand:
    """What the job asks of a cluster. Without a number of `replicas`, it takes what there is."""

    topology: Topology
    on_gpu: bool
    replicas: int | None = None
    share_gpu: bool = False

    @property
    def bundles(self) -> tuple[tuple[int, ...], ...]:
        """The sets of ranks that must be on one node."""
        return (tuple(range(self.topology.ranks)),) if self.on_gpu and self.share_gpu else self.topology.groups

    def gpus(self, ranks: int) -> int:
        """For a bundle of that many ranks."""
        return 0 if not self.on_gpu else 1 if self.share_gpu else ranks

    def slots(self, nodes: Sequence[Node]) -> list[Slot]:
        """Never none: a replica that waits for room is what wakes an autoscaler."""
        if self.replicas is None and self.topology.ranks == 1:
            # One for each GPU or CPU node, with an even share of that node's cores.
            counts = {node: node.gpus if self.on_gpu else min(node.cpus, 1) for node in nodes}
            pinned = [Slot(n, node.id, node.cpus // count) for node, count in counts.items() for n in range(count)]
            return pinned or [Slot(0)]
        replicas = self.replicas or max(1, self._room(nodes))
        cpus = self.most_cpus(nodes, replicas)
        return [Slot(number, None, 1 if cpus is None else cpus) for number in range(replicas)]

    def most_cpus(self, nodes: Sequence[Node], replicas: int) -> float | None:
        """For each rank, such that all still fit."""
        choices = (*range(max((node.cpus for node in nodes), default=0), 0, -1), *self._least_cpus)
        return next((cpus for cpus in choices if self._fits(nodes, replicas, cpus)), None)

    def require_fit(self, nodes: Sequence[Node]) -> None:
        replicas, ranks, largest = self.replicas or 1, self.topology.ranks, max(map(len, self.bundles))
        if self._fits(nodes, replicas, self._least_cpus[-1]):
            return
        unit, have = ("GPU", [node.gpus for node in nodes]) if self.on_gpu else ("CPU", [node.cpus for node in nodes])
        if not sum(have):
            raise Refused(f"the cluster has no {unit}", ("device",))
        asked = f"{replicas} replica{'s' * (replicas > 1)} of {ranks} rank{'s' * (ranks > 1)}"
        if self.on_gpu:
            need = f"{replicas * sum(self.gpus(len(bundle)) for bundle in self.bundles)} GPUs"
        else:
            need = f"{replicas * ranks * _SHARES_OF_A_CORE[-1]:g} CPUs, even at four ranks to each"
        together = f", with {largest} ranks on one node" if largest > 1 else ""
        by_node = f" ({', '.join(f'{n} x {size}' for size, n in Counter(have).items() if size)} on a node)"
        raise Refused(
            f"{asked} need {need}{together}, and there are {sum(have)}{by_node * (len(have) > 1)}", ("parallel",)
        )

    @property
    def _least_cpus(self) -> tuple[float, ...]:
        # Ranks on GPUs may outnumber the cores, and then reserve none.
        return (0,) if self.on_gpu else _SHARES_OF_A_CORE

    def _room(self, nodes: Sequence[Node]) -> int:
        if not self.on_gpu:
            return sum(node.cpus > 0 for node in nodes) // len(self.bundles)
        counts = range(1, sum(node.gpus for node in nodes) + 1)
        return bisect.bisect_left(counts, True, key=lambda replicas: not self._fits(nodes, replicas, 0))

    def _fits(self, nodes: Sequence[Node], replicas: int, cpus: float) -> bool:
        """Packs the largest bundles first."""
        free = [[float(node.cpus), float(node.gpus)] for node in nodes]
        for size, count in sorted(Counter(map(len, self.bundles)).items(), reverse=True):
            needs, missing = (size * cpus, self.gpus(size)), count * replicas
            for node in free:
                taken = min(missing, *(int(have // need) for have, need in zip(node, needs, strict=True) if need))
                node[:] = [have - taken * need for have, need in zip(node, needs, strict=True)]
                missing -= taken
            if missing:
                return False
        return True
