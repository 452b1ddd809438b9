"""The ranks of one replica and the rings between them."""

from dataclasses import dataclass, field
from pathlib import Path

from distinfer.errors import Refused
from distinfer.program.rings import Rings, read_rings

_FIRST_LINK = 20  # where Paddle starts to number the rings between stages


@dataclass(frozen=True)
class Topology:
    """`groups` hold every rank once. A group exchanges tensors within each layer, so it goes on one node.

    Where distinfer splits the model, each group is a stage: its rank `stage * tensor + i` sends to the next stage's i.
    """

    groups: tuple[tuple[int, ...], ...] = ((0,),)
    rings: Rings = field(default_factory=dict)

    @classmethod
    def grid(cls, stages: int, tensor: int, ring_file: Path | None = None) -> "Topology":
        groups = tuple(tuple(range(stage * tensor, (stage + 1) * tensor)) for stage in range(stages))
        links = [(rank, rank + tensor) for rank in range((stages - 1) * tensor)]
        if ring_file is None:
            rings = dict(enumerate(groups if tensor > 1 else ()))
            return cls(groups, rings | dict(enumerate(links, max(_FIRST_LINK, stages))))
        topology = cls(groups, read_rings(ring_file, stages * tensor))
        for group in groups if tensor > 1 else ():
            topology.ring_of(group)
        for link in links:
            topology.ring_between(*link)
        return topology

    @property
    def ranks(self) -> int:
        return sum(map(len, self.groups))

    def ring_of(self, group: tuple[int, ...]) -> int:
        found = [ring for ring, members in self.rings.items() if set(members) == set(group)]
        return self._first(found, f"is exactly the ranks {', '.join(map(str, group))}, which share a stage")

    def ring_between(self, sender: int, receiver: int) -> int:
        found = [ring for ring, members in self.rings.items() if sender in members and receiver in members]
        return self._first(found, f"holds both rank {sender} and rank {receiver}, to which it sends")

    def _first(self, rings: list[int], need: str) -> int:
        if not rings:
            raise Refused(f"no ring {need}; without a ring file, 'distinfer plan' prints one", ("parallel", "rings"))
        return min(rings, key=lambda ring: (len(self.rings[ring]), ring))
