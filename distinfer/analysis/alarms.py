"""An extra output that tells when a fast form of a graph has met values that it would get wrong.

It is one number, which passes 1 or is NaN for such a batch. Its rows are then scored by the plain graph.
"""

import onnx_ir as ir

from distinfer.program.graph import Builder, Program, attribute_values, name_of, sources
from distinfer.program.lowering import Lowering

_SUFFIX = "/alarm"
_FLOAT, _INT64 = ir.DataType.FLOAT, ir.DataType.INT64
# Operators whose result may need more bits than their inputs, each with how many of those are data.
_GROWING = {
    **dict.fromkeys(("Add", "Sub", "Mul", "Pow", "MatMul"), 2),
    **dict.fromkeys(("ReduceSum", "ReduceProd", "CumSum"), 1),
}


def alarm_of(program: Program) -> str | None:
    return name if (name := name_of(program.graph.outputs[-1])).endswith(_SUFFIX) else None


def sound(build: Builder, levels: ir.Value) -> None:
    """Sounds the alarm where any of these floats passes 1."""
    outputs, level = build.graph.outputs, build("ReduceMax", levels, keepdims=0)
    name = name_of(outputs[0]) + _SUFFIX
    if outputs[-1].name == name:
        (earlier := outputs.pop()).name = build.fresh_name("level")
        level = build("Max", level, earlier)
    outputs.append(level)
    level.name, level.dtype, level.shape = name, _FLOAT, ir.Shape([])


def watch(build: Builder, value: ir.Value, low: float, high: float) -> None:
    """Sounds the alarm where a float lies outside these bounds."""
    middle, radius = build.constant((low + high) / 2, _FLOAT), (high - low) / 2
    levels = (
        build("Div", build("Sub", build(op, value, keepdims=0), middle), build.constant(sign * radius, _FLOAT))
        for op, sign in (("ReduceMin", -1), ("ReduceMax", 1))
    )
    sound(build, build("Max", *levels))


def watch_for_zero(build: Builder, integers: ir.Value) -> None:
    sound(build, build("Sub", build.constant(1.5, _FLOAT), build("Abs", build.cast(integers, _FLOAT))))


def watch_indices(program: Program, lowering: Lowering) -> int:
    """For backends that answer an index beyond its table, or a division of integers by zero, with no error."""
    build, per_row, watched = Builder(program, "alarm"), sources(program), 0
    for node in [node for node in program.graph if not node.domain and len(node.inputs) == 2]:
        first, second = node.inputs
        if first is None or second is None or second.const_value is not None:
            continue
        if node.op_type in ("Div", "Mod") and per_row.get(second) and second.dtype and second.dtype.is_integer():
            watch_for_zero(build, second)
            watched += 1
        # Positions come from shapes, and a long row may pass the end of their table.
        is_open = per_row.get(second) or (
            node.op_type == "Gather" and not per_row.get(first) and first.shape is not None
        )
        is_checked = second.name in lowering.checked_ids and node.op_type == "Gather" and first.const_value is not None
        if node.op_type in ("Gather", "GatherElements", "GatherND") and is_open and not is_checked:
            distances = build("Abs", build("Add", build.cast(second, _FLOAT), build.constant(0.5, _FLOAT)))
            sound(build, build("Div", distances, _indexed_sizes(build, node, first, second)))
            watched += 1
    return watched


def _indexed_sizes(build: Builder, node: ir.Node, table: ir.Value, indices: ir.Value) -> ir.Value:
    axes: int | list[int] = node.attributes.get_int("axis", 0)
    if node.op_type == "GatherND":
        first = node.attributes.get_int("batch_dims", 0)
        if not (indices.shape and isinstance(count := indices.shape[-1], int)):
            return build("ReduceMin", build.cast(build("Shape", table), _FLOAT), keepdims=0)
        axes = list(range(first, first + count))
    if table.const_value is not None and isinstance(axes, int):
        return build.constant(table.const_value.shape.numpy()[axes], _FLOAT)
    return build.cast(build("Gather", build("Shape", table), build.constant(axes)), _FLOAT)


def watch_large_integers(program: Program) -> int:
    """For a backend that computes int64 in 32 bits. Whatever could outgrow them is also computed in floats."""
    build, per_row = Builder(program, "alarm"), sources(program)
    nodes = [node for node in program.graph if node.outputs[0].dtype == _INT64 and per_row.get(node.outputs[0])]
    watched = 0
    for node in (node for node in nodes if not node.domain):
        inputs = [value for value in node.inputs if value is not None]
        if data := _GROWING.get(node.op_type):
            floats = [build.cast(value, _FLOAT) for value in inputs[:data]]
            rough = build(node.op_type, *floats, *inputs[data:], **attribute_values(node))
        elif node.op_type == "Cast" and inputs[0].dtype and inputs[0].dtype.is_floating_point():
            rough = build.cast(inputs[0], _FLOAT)
        else:
            continue
        watch(build, rough, -2e9, 2e9)
        watched += 1
    return watched
