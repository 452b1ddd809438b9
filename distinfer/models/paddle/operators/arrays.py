"""Arrays of tensors, which a Python list in a loop becomes. They are ONNX's sequences."""

from onnx_ir import DataType, Value

from distinfer.models.paddle.emitter import Kind
from distinfer.models.paddle.joining import branch, either, empty_array
from distinfer.models.paddle.lowering import Op, lowering
from distinfer.models.paddle.source import Unusable
from distinfer.models.paddle.writer import Writer


def _length(g: Writer, array: Value) -> Value:
    return g.node("SequenceLength", [array], [Kind(DataType.INT64, ())])[0]


def _element_kind(g: Writer, array: Value) -> Kind:
    if not g.kind(array).is_array:
        raise Unusable(f"'{array.name}' is not an array of tensors")
    return Kind(
        g.dtype(array), g.kind(array).sizes and tuple(s if isinstance(s, int) else None for s in g.sizes(array))
    )


def element_at(g: Writer, array: Value, position: Value) -> Value:
    return g.node("SequenceAt", [array, g.scalar(position)], [_element_kind(g, array)])[0]


@lowering("create_array", "-> Out")
def create(g: Writer, op: Op) -> Value:
    return empty_array(g, op.dtype("dtype", DataType.FLOAT))


@lowering("lod_array_length array_length")
def length(g: Writer, op: Op) -> Value:
    return _length(g, op.input())


@lowering("read_from_array array_read slice_array_dense", "X I -> Out")
def read(g: Writer, op: Op) -> Value:
    return element_at(g, op.input(), op.input("I"))


@lowering("write_to_array array_write", "Array X I -> Out")
def write(g: Writer, op: Op) -> Value:
    """Replaces an element, or adds one at the end."""
    array, x, position = op.input("Array"), op.input(), g.scalar(g.cast(op.input("I"), DataType.INT64))
    if g.kind(array).sizes is None and g.dtype(array) != g.dtype(x):  # exporters call every empty list float32
        array = empty_array(g, g.dtype(x))
    kind = either(g.kind(array), Kind(g.dtype(x), g.sizes(x), is_array=True))

    def inserted(before: Value) -> dict[str, Value]:
        return {"": g.node("SequenceInsert", [before, x, position], [kind])[0]}

    def replaced() -> dict[str, Value]:
        return inserted(g.node("SequenceErase", [array, position], [kind])[0])

    return branch(g, g("Less", position, _length(g, array)), replaced, lambda: inserted(array))[""]


@lowering("tensor_array_to_tensor array_to_tensor")
def join(g: Writer, op: Op) -> Value:
    array, axis, stacks = op.input(), op.integer("axis", 0), op.flag("use_stack")
    sizes = list(_element_kind(g, array).sizes or ())
    axis %= len(sizes) + stacks
    sizes[axis : axis + (not stacks)] = [None]
    kind = Kind(g.dtype(array), tuple(sizes))
    return g.node("ConcatFromSequence", [array], [kind], axis=axis, new_axis=int(stacks))[0]
