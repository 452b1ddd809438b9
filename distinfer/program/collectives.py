"""Collective operators in a graph, and the proof that the ranks' collectives fit together."""

from collections import deque
from collections.abc import Sequence

import onnx_ir as ir

from distinfer.errors import Refused, suggest
from distinfer.program.graph import Program, name_of
from distinfer.program.plan import Collective
from distinfer.program.rings import Rings

DOMAIN, ALL_REDUCE = "distinfer", "AllReduce"
REDUCTIONS = {"sum": "Add", "prod": "Mul", "max": "Max", "min": "Min"}
# Each operator's kind, its attributes besides `ring`, and its numbers of inputs and outputs.
_OPERATORS = {
    ALL_REDUCE: ("all_reduce", ("op",), 1, 1),
    "AllGather": ("all_gather", ("axis",), 1, 1),
    "ReduceScatter": ("reduce_scatter", ("op", "axis"), 1, 1),
    "Broadcast": ("broadcast", ("root",), 1, 1),
    "Send": ("send", ("peer",), 1, 0),
    "Recv": ("receive", ("peer",), 0, 1),
}
_AT = ("model",)

# The nodes that take part in one exchange, by rank, in the ring's order. A send comes before its receive.
Meeting = dict[int, ir.Node]


def is_collective(node: ir.Node) -> bool:
    return node.domain == DOMAIN


def collective_of(node: ir.Node) -> Collective:
    if node.op_type not in _OPERATORS:
        raise Refused(f"no collective operator '{node.op_type}'; {suggest(node.op_type, _OPERATORS)}", _AT)
    kind, known, *counts = _OPERATORS[node.op_type]
    given = {name: attribute.value for name, attribute in node.attributes.items()}
    inputs = tuple(name_of(value) for value in node.inputs if value is not None)
    outputs = tuple(value.name for value in node.outputs if value.name)
    numbers = [value for name, value in given.items() if name != "op"]
    if (
        [len(inputs), len(outputs)] != counts
        or not given.keys() <= {"ring", *known}
        or not all(isinstance(number, int) for number in numbers)
        or given.get("op", "sum") not in tuple(REDUCTIONS)
        or ("peer" in known and "peer" not in given)
    ):
        raise Refused(
            f"the node '{node.name}' is not a valid {node.op_type}, which has {counts[0]} inputs, {counts[1]} outputs "
            f"and the attributes ring, {', '.join(known)}",
            _AT,
        )
    peer = given.get("peer", given.get("root", 0))
    return Collective(kind, given.get("ring", 0), inputs, outputs, peer, given.get("axis", 0), given.get("op", "sum"))


def meetings(programs: Sequence[Program], rings: Rings) -> list[Meeting]:
    """Plays the collectives through, with each one waiting for its partners. Refuses programs that would hang."""
    waiting = [deque(filter(is_collective, program.graph)) for program in programs]
    for rank, program in enumerate(programs):
        if any(is_collective(node) and node.graph is not program.graph for node in program.graph.all_nodes()):
            raise Refused(f"rank {rank} has a collective inside a loop or branch, where ranks could disagree", _AT)
        for node in waiting[rank]:
            _require_in_ring(rank, node, rings)
    found = []
    while any(waiting):
        meeting = next(filter(None, (_meeting(rank, waiting, rings) for rank in range(len(programs)))), None)
        if meeting is None:
            states = (f"rank {rank} {_waits_for(nodes, rings)}" for rank, nodes in enumerate(waiting))
            raise Refused(f"the ranks' collectives do not match: {'; '.join(states)}", _AT)
        found.append(meeting)
        for rank in meeting:
            waiting[rank].popleft()
    return found


def _require_in_ring(rank: int, node: ir.Node, rings: Rings) -> None:
    step = collective_of(node)
    members = rings.get(step.ring, ())
    if rank not in members:
        raise Refused(f"'{node.name}' of rank {rank} uses ring {step.ring}, which does not hold that rank", _AT)
    if not 0 <= step.peer < len(members) or (step.is_pairwise and members[step.peer] == rank):
        raise Refused(
            f"'{node.name}' of rank {rank} names position {step.peer} in ring {step.ring}, which has the ranks "
            f"{list(members)}; a peer is the position of another rank in the ring",
            _AT,
        )


def _meeting(rank: int, waiting: list[deque[ir.Node]], rings: Rings) -> Meeting | None:
    if not waiting[rank] or (step := collective_of(waiting[rank][0])).kind == "receive":
        return None
    members = rings[step.ring]
    if step.kind == "send":
        partners, wanted = [members[step.peer]], ("receive", step.ring, members.index(rank), 0, "sum")
    else:
        partners, wanted = list(members), (step.kind, step.ring, step.peer, step.axis, step.op)
    for partner in partners:
        other = collective_of(waiting[partner][0]) if waiting[partner] else None
        if other is None or (other.kind, other.ring, other.peer, other.axis, other.op) != wanted:
            return None
    return {member: waiting[member][0] for member in ([rank, *partners] if step.kind == "send" else partners)}


def _waits_for(nodes: deque[ir.Node], rings: Rings) -> str:
    return f"waits in '{nodes[0].name}' to {collective_of(nodes[0]).described(rings)}" if nodes else "has ended"
