"""Reads and writes of regular parts of a tensor."""

from onnx_ir import Value

from distinfer.models.paddle.lowering import Op, lowering
from distinfer.models.paddle.operators.arrays import element_at
from distinfer.models.paddle.operators.creation import listed_values
from distinfer.models.paddle.source import Unusable
from distinfer.models.paddle.writer import END, Writer

_OPEN_END = 2**31 - 1
# An axis with its start, end and step.
_Range = tuple[int, Value, Value, Value]


def _ranges(g: Writer, op: Op, steps: str) -> list[_Range]:
    axes = op.numbers("axes")
    starts, ends = (op.vector(f"{name}Tensor {name}TensorList {name.lower()}") for name in ("Starts", "Ends"))
    strides = op.vector(steps, [1] * len(axes))
    ranges = []
    for number, axis in enumerate(axes):
        start, end, step = (g("Gather", bounds, number) for bounds in (starts, ends, strides))
        ranges.append((axis, start, _end(g, op, op.input("Input"), axis, end, step), step))
    return ranges


@lowering("slice strided_slice", "Input StartsTensor EndsTensor StridesTensor -> Out", inert="infer_flags")
def slice_(g: Writer, op: Op) -> Value:
    x, dropped = op.input("Input"), op.numbers("decrease_axis", [])
    ranges = _ranges(g, op, "StridesTensor StridesTensorList strides")
    if g.kind(x).is_array:
        if not dropped and op.scope.source.variables[op.outputs["Out"][0]].is_array:
            raise Unusable("a part of an array of tensors is not supported")
        return element_at(g, x, ranges[0][1])
    dropped = [g.axis(x, axis) for axis in dropped]
    for axis, start, end, step in sorted(ranges, key=lambda bounds: g.axis(x, bounds[0]), reverse=True):
        if (axis := g.axis(op.input("Input"), axis)) in dropped:
            x = g("Gather", x, start, axis=axis)
        else:
            x = g.slice(x, axis, start, end, step)
    return x


def _end(g: Writer, op: Op, x: Value, axis: int, end: Value, step: Value) -> Value:
    """On the way back before release 3, -1 means the very beginning, and a read to a lower end stops short of that."""
    if op.release >= 3 or (isinstance(known := g.entries(step)[0], int) and known > 0):
        return end
    is_open = g("Or", g("Equal", end, -1), g("LessOrEqual", end, -_OPEN_END))
    held = g("Max", end, g("Neg", g.size(x, axis))) if op.type == "strided_slice" else end
    return g("Where", g("Less", step, 0), g("Where", is_open, -END, held), end)


@lowering("set_value", "Input StartsTensor EndsTensor StepsTensor -> Out", inert="dtype")
def set_value(g: Writer, op: Op) -> Value:
    x, numbers, shape = op.input("Input"), listed_values(op), op.numbers("shape", [])
    value = op.optional("ValueTensor") or g.reshape(g.constant(numbers, g.dtype(x)), shape)
    return _assigned(g, op, x, value)


@lowering("set_value_with_tensor", "Input ValueTensor StartsTensor EndsTensor StepsTensor -> Out")
def set_tensor(g: Writer, op: Op) -> Value:
    return _assigned(g, op, op.input("Input"), op.input("ValueTensor"))


def _assigned(g: Writer, op: Op, x: Value, value: Value) -> Value:
    """The value lines up with the part as the user wrote it: without the dropped axes, and with the new ones."""
    dropped, added = sorted(g.axis(x, axis) for axis in op.numbers("decrease_axes", [])), op.numbers("none_axes", [])
    rank = g.rank(x) - len(dropped) + len(added)
    value = g.squeeze(g.unsqueeze(value, *range(rank - g.rank(value))), *range(g.rank(value) - rank))
    with_new = [axis for axis in range(g.rank(x) + len(added)) if axis not in added]
    shown = [axis for axis in range(g.rank(x) + len(added)) if axis not in [with_new[own] for own in dropped]]
    value = g.unsqueeze(g.squeeze(value, *map(shown.index, added)), *dropped)

    def written(whole: Value, ranges: list[_Range]) -> Value:
        if not ranges:
            return g.expand(g.cast(value, g.dtype(x)), g.shape(whole))
        axis, start, end, step = g.axis(x, ranges[0][0]), *ranges[0][1:]
        places = (
            g.unsqueeze(start, 0) if axis in dropped else g.slice(g.arange(g.size(whole, axis)), 0, start, end, step)
        )
        part = written(g("Gather", whole, places, axis=axis), ranges[1:])
        indices = g.expand(g.unsqueeze(places, *range(1, g.rank(x) - axis)), g.shape(part))
        return g("ScatterElements", whole, indices, part, axis=axis)

    return written(x, _ranges(g, op, "StepsTensor StepsTensorList steps"))


@lowering("crop_tensor crop", "X Shape Offsets -> Out")
def crop(g: Writer, op: Op) -> Value:
    x = op.input()
    starts, sizes = op.vector("OffsetsTensor Offsets offsets", []), op.vector("ShapeTensor Shape shape")
    starts = starts if g.count(starts) else g.constant([0] * g.rank(x))
    for axis in range(g.rank(x)):
        start, size = g("Gather", starts, axis), g("Gather", sizes, axis)
        x = g.slice(x, axis, start, g("Where", g("Less", size, 0), END, g("Add", start, size)))
    return x


@lowering("flip reverse", "X axis -> Out")
def flip(g: Writer, op: Op) -> Value:
    x = op.input()
    for axis in op.numbers("axis"):
        x = g.shaped(g.slice(x, axis, -1, -END, -1), g.sizes(x))
    return x


@lowering("roll", "X ShiftsTensor -> Out")
def roll(g: Writer, op: Op) -> Value:
    axes, shifts = op.numbers("axis", []), op.vector("ShiftsTensor shifts")
    x = op.input() if axes else g.reshape(op.input(), -1)
    for number, axis in enumerate(axes or [0]):
        cut = g("Mod", g("Neg", g("Gather", shifts, number)), g.size(x, axis))
        x = g.shaped(g("Concat", g.slice(x, axis, cut, END), g.slice(x, axis, 0, cut), axis=axis), g.sizes(x))
    return g.reshape(x, g.shape(op.input()))
