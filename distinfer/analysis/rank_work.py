"""What each rank does, in order: nodes of a program, and the collectives between them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import onnx_ir as ir

from distinfer.analysis.costs import lifetimes
from distinfer.program.collectives import collective_of, is_collective
from distinfer.program.graph import Program, name_of
from distinfer.program.plan import Collective
from distinfer.program.topology import Topology


@dataclass(frozen=True)
class RankWork:
    program: Program
    source: int  # which of the observed programs that is
    nodes: Sequence[ir.Node]
    steps: Sequence[ir.Node | Collective]
    returns_outputs: bool = True


def as_given(programs: Sequence[Program]) -> list[RankWork]:
    return [
        RankWork(program, rank, nodes, [collective_of(node) if is_collective(node) else node for node in nodes])
        for rank, program in enumerate(programs)
        for nodes in [list(program.graph)]
    ]


def in_stages(shards: Sequence[Program], places: Sequence[int], topology: Topology) -> list[RankWork]:
    """Cuts each shard of the model at the same places. A tensor that skips stages is passed along by each of them.

    The model's own inputs and outputs are not: the leader sends them to, and gets them from, any rank.
    """
    spans = lifetimes(list(shards[0].graph))
    crossing = [tuple(name_of(v) for v, (made, last) in spans.items() if made < place <= last) for place in places]

    def link(kind: str, rank: int, other: int, names: tuple[str, ...]) -> list[Collective]:
        if not names:
            return []
        ring = topology.ring_between(*sorted((rank, other)))
        inputs, outputs = (names, ()) if kind == "send" else ((), names)
        return [Collective(kind, ring, inputs, outputs, topology.rings[ring].index(other))]

    work = []
    for stage, ((start, end), group) in enumerate(zip(pairwise(places), topology.groups, strict=True)):
        for source, rank in enumerate(group):
            nodes = list(shards[source].graph)[start:end]
            own = [replace(collective_of(n), ring=topology.ring_of(group)) if is_collective(n) else n for n in nodes]
            steps = [
                *link("receive", rank, rank - len(group), crossing[stage]),
                *own,
                *link("send", rank, rank + len(group), crossing[stage + 1]),
            ]
            work.append(RankWork(shards[source], source, nodes, steps, returns_outputs=source == 0))
    return work
