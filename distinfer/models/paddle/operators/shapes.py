"""Operators that give the same elements another shape, or join, part and repeat them."""

import functools

from onnx_ir import DataType, Value

from distinfer.models.paddle.lowering import Op, Results, lowering
from distinfer.models.paddle.writer import Writer


@lowering("assign share_data memcpy memcpy_h2d memcpy_d2h c_sync_calc_stream", inert="dst_place_type")
def assign(g: Writer, op: Op) -> Value:
    return op.input()


_PRINTING = " ".join(
    [
        "first_n message summarize print_phase is_forward",
        *(f"print_tensor_{x}" for x in ("name", "type", "shape", "layout", "lod")),
    ]
)


@lowering("print", "In -> Out", inert=_PRINTING)
def silent_print(g: Writer, op: Op) -> Value:
    return op.input("In")


@lowering("assign_out", "X Target -> Out", inert="Target")
def overwrite(g: Writer, op: Op) -> Value:
    return op.input()


@lowering("shape shape64", "Input -> Out")
def shape(g: Writer, op: Op) -> Value:
    return g.cast(g.shape(op.input("Input")), DataType.INT32 if op.type == "shape" else DataType.INT64)


@lowering("size numel", "Input -> Out")
def size(g: Writer, op: Op) -> Value:
    return g.reduce("ReduceProd", g.shape(op.input("Input")), 0)


@lowering("reshape reshape2", "X Shape -> Out")
def reshape(g: Writer, op: Op) -> Value:
    return g.reshape(op.input(), op.vector("ShapeTensor Shape shape"))


@lowering("transpose transpose2", inert="data_format")
def transpose(g: Writer, op: Op) -> Value:
    return g.transpose(op.input(), *(g.axis(op.input(), axis) for axis in op.numbers("axis perm")))


@lowering("squeeze squeeze2", "X axes -> Out")
def squeeze(g: Writer, op: Op) -> Value:
    """Paddle passes over an axis that is not 1. Of a free size, only the declared result tells whether it is."""
    x, given = op.input(), op.numbers("axes", [])
    sizes, declared = g.sizes(x), op.scope.source.variables.get(op.outputs["Out"][0])
    axes = sorted({g.axis(x, axis) for axis in given} if given and sizes else range(len(sizes)))
    ones, free = [axis for axis in axes if sizes[axis] == 1], [axis for axis in axes if isinstance(sizes[axis], str)]
    if given and declared and len(declared.shape) == len(sizes) - len(ones) and (ones or len(sizes) > 1):
        free = []
    return g.squeeze(x, *sorted(ones + free if given else ones))


@lowering("unsqueeze unsqueeze2", "X AxesTensor -> Out")
def unsqueeze(g: Writer, op: Op) -> Value:
    """Each axis counts in the shape that the ones before it have left."""
    is_new = [False] * g.rank(op.input())
    for axis in op.numbers("AxesTensorList AxesTensor axes"):
        is_new.insert(axis if axis >= 0 else axis + len(is_new) + 1, True)
    return g.unsqueeze(op.input(), *(axis for axis, new in enumerate(is_new) if new))


@lowering("flatten flatten2")
def flatten_to_matrix(g: Writer, op: Op) -> Value:
    x, axis = op.input(), op.integer("axis", 1)
    return g.reshape(x, 0, -1) if axis == 1 else g("Flatten", x, axis=axis)


@lowering("flatten_contiguous_range")
def flatten(g: Writer, op: Op) -> Value:
    x = op.input()
    first, last = (g.axis(x, op.integer(name, 1)) for name in ("start_axis", "stop_axis"))
    merged = g.reduce("ReduceProd", g.shape(x, first, last + 1), 0)
    return g.reshape(x, g.shape(x, 0, first), merged, g.shape(x, last + 1))


@lowering("concat", "X AxisTensor -> Out")
def concat(g: Writer, op: Op) -> Value:
    parts, axis = op.inputs(), op.integer("AxisTensor axis", 0)
    parts = [part if g.rank(part) else g.unsqueeze(part, 0) for part in parts if g.sizes(part) != (0,)] or parts
    return parts[0] if len(parts) == 1 else g("Concat", *parts, axis=axis)


@lowering("stack", "X -> Y")
def stack(g: Writer, op: Op) -> Value:
    return g.stack(op.inputs(), op.integer("axis", 0))


# The number of results says the same as `num`.
@lowering("split", "X SectionsTensorList AxisTensor -> Out", inert="num")
def split(g: Writer, op: Op) -> list[Value]:
    x, sections, count = op.input(), op.vector("SectionsTensorList sections", []), len(op.outputs["Out"])
    axis, sizes = g.axis(x, op.integer("AxisTensor axis", 0)), g.entries(sections)
    if not sizes:
        return g.split(x, axis, count)
    if -1 in sizes:
        given = [g("Gather", sections, number) for number in range(len(sizes))]
        rest = functools.reduce(functools.partial(g, "Sub"), given, g("Sub", g.size(x, axis), 1))
        sections = g.vector(*(rest if size == -1 else part for size, part in zip(sizes, given, strict=True)))
    before, after = g.sizes(x)[:axis], g.sizes(x)[axis + 1 :]
    parts = g.several(count, "Split", x, sections, axis=axis)
    return [g.shaped(part, [*before, size, *after]) for part, size in zip(parts, g.entries(sections), strict=True)]


@lowering("split_with_num", "X axis -> Out", inert="num")
def split_evenly(g: Writer, op: Op) -> list[Value]:
    return g.split(op.input(), op.integer("axis"), len(op.outputs["Out"]))


@lowering("unstack unbind", "X -> Y Out", inert="num")
def unstack(g: Writer, op: Op) -> Results:
    axis, count = op.integer("axis", 0), len(op.outputs.get("Y") or op.outputs["Out"])
    parts = [g.squeeze(part, axis) for part in g.split(op.input(), axis, count)]
    return parts, parts


def _tiled(g: Writer, x: Value, times: Value) -> Value:
    extra = len(g.entries(times)) - g.rank(x)
    x, times = g.unsqueeze(x, *range(extra)), g.vector(*[1] * -extra, times)
    pairs = zip(g.sizes(x), g.entries(times), strict=True)
    return g.shaped(
        g("Tile", x, times), [size if count == 1 else count if size == 1 else None for size, count in pairs]
    )


@lowering("tile expand", "X RepeatTimes -> Out")
def tile(g: Writer, op: Op) -> Value:
    names = "RepeatTimes repeat_times_tensor repeat_times ExpandTimes expand_times_tensor expand_times"
    return _tiled(g, op.input(), op.vector(names))


@lowering("expand_as")
def tile_as(g: Writer, op: Op) -> Value:
    return _tiled(g, op.input(), g("Div", g.shape(op.input("target_tensor")), g.shape(op.input())))


@lowering("expand_v2", "X Shape -> Out")
def expand(g: Writer, op: Op) -> Value:
    """-1 keeps a size, as 1 does in ONNX."""
    wanted = op.vector("Shape expand_shapes_tensor shape")
    parts = [
        1 if size == -1 else g("Abs", g("Gather", wanted, axis)) if size is None else g("Gather", wanted, axis)
        for axis, size in enumerate(g.entries(wanted))
    ]
    return g.expand(op.input(), *parts)


@lowering("expand_as_v2", "X Y -> Out")
def expand_as(g: Writer, op: Op) -> Value:
    other, written = op.optional("Y target_tensor"), op.numbers("target_shape", [])
    return g.expand(op.input(), g.shape(other) if other else [abs(size) for size in written])


@lowering("broadcast_tensors")
def broadcast_tensors(g: Writer, op: Op) -> list[Value]:
    return [functools.reduce(g.expand, map(g.shape, op.inputs()), x) for x in op.inputs()]


@lowering("meshgrid")
def meshgrid(g: Writer, op: Op) -> list[Value]:
    lines = [g.reshape(line, -1) for line in op.inputs()]
    sizes = [g.size(line, 0) for line in lines]
    return [g.expand(g.unsqueeze(line, *range(1, len(lines) - axis)), *sizes) for axis, line in enumerate(lines)]


@lowering("repeat_interleave", inert="output_size")
def repeat_interleave(g: Writer, op: Op) -> Value:
    x, axis, times = op.input(), op.integer("dim axis", 0), op.integer("Repeats repeats")
    return g("Gather", x, g("Div", g.arange(g("Mul", g.size(x, axis), times)), times), axis=axis)


@lowering("tril_triu tril triu")
def triangle(g: Writer, op: Op) -> Value:
    lower = op.flag("lower", op.type == "tril")
    return g("Trilu", op.input(), op.integer("diagonal", 0), upper=int(not lower))
