"""An extra output that tells when a fast form of a graph has met values that it would get wrong.

It is one number, which passes 1 or is NaN for such a batch. Its rows are then scored by the plain graph.
"""

import onnx_ir as ir

from distinfer.program.graph import Builder, Program, name_of
from distinfer.program.lowering import Lowering

_SUFFIX = "/alarm"
_FLOAT = ir.DataType.FLOAT


def alarm_of(program: Program) -> str | None:
    return name if (name := name_of(program.graph.outputs[-1])).endswith(_SUFFIX) else None


def watch(build: Builder, value: ir.Value, low: float, high: float) -> None:
    """Sounds the alarm where a value lies outside these bounds."""
    outputs, middle, radius = build.graph.outputs, (low + high) / 2, (high - low) / 2
    ends = [build(op, value, keepdims=0) for op in ("ReduceMin", "ReduceMax")]
    levels = [
        build("Div", build("Sub", build("Cast", end, to=int(_FLOAT)), build.constant(middle, _FLOAT)), divisor)
        for end, divisor in zip(ends, (build.constant(-radius, _FLOAT), build.constant(radius, _FLOAT)), strict=True)
    ]
    name = name_of(outputs[0]) + _SUFFIX
    if outputs[-1].name == name:
        levels.append(outputs.pop())
        levels[-1].name = build.fresh_name("level")
    outputs.append(level := build("Max", *levels))
    level.name, level.dtype, level.shape = name, _FLOAT, ir.Shape([])


def watch_indices(program: Program, lowering: Lowering) -> int:
    """For backends that answer an index beyond a table, such as a position, with some value and no error."""
    build, watched = Builder(program, "alarm"), dict[ir.Value, int]()
    for node in program.graph:
        if node.op_type == "Gather" and not node.domain:
            table, indices = node.inputs
            assert table is not None
            assert indices is not None
            if table.const_value is not None and indices.const_value is None:
                size = table.const_value.shape.numpy()[node.attributes.get_int("axis", 0)]
                watched[indices] = min(size, watched.get(indices, size))
    unchecked = {value: size for value, size in watched.items() if value.name not in lowering.checked_ids}
    for indices, size in unchecked.items():
        watch(build, indices, -size - 0.5, size - 0.5)
    return len(unchecked)
