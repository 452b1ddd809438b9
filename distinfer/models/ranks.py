"""Ready-made programs, one for each rank, in `rank_N/` folders."""

from collections.abc import Mapping

import onnx_ir as ir

from distinfer.errors import Refused
from distinfer.program.collectives import Meeting, collective_of, meetings
from distinfer.program.graph import Program, name_of, spec_of, values_by_name
from distinfer.program.inference import infer_shapes
from distinfer.program.merging import merge, merged_name
from distinfer.program.rings import Rings
from distinfer.program.topology import Topology

_AT = ("model",)


class RankPrograms:
    """`whole` is all of them as one plain program."""

    def __init__(self, programs: list[Program], rings: Rings) -> None:
        self.programs = programs
        self.whole = merge(self.programs, rings)
        if not self.whole.graph.outputs:
            raise Refused("none of the ranks' programs has an output", _AT)
        infer_shapes(self.whole)
        known = values_by_name(self.whole)
        for rank, program in enumerate(self.programs):
            _adopt_types(program, rank, known)
        exchanges = meetings(self.programs, rings)
        for meeting in exchanges:
            _require_same_tensors(meeting)
        self.topology = Topology(_groups(len(programs), exchanges), rings)


def _adopt_types(program: Program, rank: int, known: Mapping[str, ir.Value]) -> None:
    """A rank alone cannot tell what it receives."""
    for value in (value for node in program.graph for value in node.outputs if value.name):
        found = known[merged_name(rank, name_of(value))]
        value.type, value.shape = value.type or found.type, found.shape if value.shape is None else value.shape


def _require_same_tensors(meeting: Meeting) -> None:
    step = collective_of(next(iter(meeting.values())))
    ends = [
        (rank, node, spec_of((node.inputs or node.outputs)[0] or node.outputs[0])) for rank, node in meeting.items()
    ]
    rank, node, first = ends[0]
    for other_rank, other, spec in ends[1:]:
        differs = None not in (first.dtype, spec.dtype) and first.dtype != spec.dtype
        if first.shape is not None and spec.shape is not None and step.kind != "broadcast":
            free = step.axis % max(len(first.shape), 1) if step.kind == "all_gather" else None
            sizes = [pair for axis, pair in enumerate(zip(first.shape, spec.shape, strict=False)) if axis != free]
            differs |= len(first.shape) != len(spec.shape) or any(a and b and a != b for a, b in sizes)
        if differs:
            raise Refused(
                f"'{node.name}' of rank {rank} has {first}, but '{other.name}' of rank {other_rank} {spec}", _AT
            )
    if first.dtype == "object" or not first.is_tensor:
        raise Refused(f"'{node.name}' of rank {rank} has {first}, but only numbers pass between ranks", _AT)


def _groups(ranks: int, exchanges: list[Meeting]) -> tuple[tuple[int, ...], ...]:
    group_of = {rank: {rank} for rank in range(ranks)}
    for meeting in exchanges:
        if not collective_of(next(iter(meeting.values()))).is_pairwise:
            joined = set().union(*(group_of[rank] for rank in meeting))
            group_of |= dict.fromkeys(joined, joined)
    return tuple(dict.fromkeys(tuple(sorted(group)) for group in group_of.values()))
