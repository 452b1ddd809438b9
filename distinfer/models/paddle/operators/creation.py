"""Constants, filled tensors and ranges."""

import numpy as np
from onnx_ir import DataType, Value

from distinfer.models.paddle.lowering import Op, Results, lowering
from distinfer.models.paddle.sequences import Sequences
from distinfer.models.paddle.writer import Writer


def _fill_value(g: Writer, op: Op, dtype: DataType) -> Value:
    """The text is exact, where the attribute is only a float32."""
    text, value = op.attribute("str_value", ""), op.scalar("ValueTensor value", dtype, 0)
    if not text or op.variables("ValueTensor"):
        return value
    return g.constant(int(text) if text.lstrip("-").isdigit() and dtype.is_integer() else float(text), dtype)


@lowering("fill_constant full_with_tensor", "ValueTensor ShapeTensor -> Out")
def fill(g: Writer, op: Op) -> Value:
    value = _fill_value(g, op, op.dtype("dtype", DataType.FLOAT))
    shape = op.vector("ShapeTensor ShapeTensorList shape", [])
    # A placeholder for what a loop or branch will write may have free sizes.
    return g.expand(value, shape if g.known(shape) is None else g("Max", shape, 0))


@lowering("full", "Target -> Out", inert="Target")
def full(g: Writer, op: Op) -> Results:
    return fill.lower(g, op)


@lowering("empty", "ShapeTensor -> Out")
def empty(g: Writer, op: Op) -> Value:
    return g.expand(g.constant(0, op.dtype("dtype", DataType.FLOAT)), op.vector("ShapeTensor ShapeTensorList shape"))


@lowering("fill_any_like fill_zeros_like full_like empty_like", "X ValueTensor -> Out")
def fill_like(g: Writer, op: Op) -> Value:
    return g.expand(_fill_value(g, op, op.dtype("dtype", g.dtype(op.input()))), g.shape(op.input()))


@lowering("fill_constant_batch_size_like full_batch_size_like", "Input -> Out")
def fill_for_each_row(g: Writer, op: Op) -> Value:
    x, shape, axis = op.input("Input"), op.numbers("shape"), op.integer("input_dim_idx", 0)
    rows = g.size(Sequences.of(g, x).lengths if x in g.offsets and not axis else x, axis)
    shape[op.integer("output_dim_idx", 0)] = rows
    return g.expand(_fill_value(g, op, op.dtype("dtype", DataType.FLOAT)), *shape)


def listed_values(op: Op) -> list[float]:
    """Older releases have an attribute for each type."""
    names = ["values", *(f"{kind}_values" for kind in ("bool", "fp16", "fp32", "fp64", "int32", "int64"))]
    return max((op.numbers(name, []) for name in names), key=len)


@lowering("assign_value", "Target -> Out", inert="Target")
def assign_value(g: Writer, op: Op) -> Value:
    values, shape = g.constant(listed_values(op), op.dtype("dtype", DataType.FLOAT)), op.numbers("shape")
    return g.reshape(values, shape) if g.count(values) else g.constant(np.zeros(shape, g.dtype(values).numpy()))


@lowering("full_int_array", "-> Out")
def integers(g: Writer, op: Op) -> Value:
    return g.constant(op.numbers("value"), op.dtype("dtype", DataType.INT64))


@lowering("range arange range_v2", "Start End Step -> Out")
def arange(g: Writer, op: Op) -> Value:
    dtype = op.dtype("dtype", g.dtype(op.input("Start")))
    start, end, step = (op.scalar(slot, dtype) for slot in ("Start", "End", "Step"))
    if dtype.is_integer() and g.entries(start) + g.entries(step) == [0, 1]:
        return g.cast(g.arange(end), dtype)
    return g("Range", start, end, step)


@lowering("linspace", "Start Stop Num -> Out")
def linspace(g: Writer, op: Op) -> Value:
    dtype, count = op.dtype("dtype", DataType.FLOAT), op.scalar("Num", DataType.INT64)
    start, stop = (g.cast(op.scalar(slot, dtype), DataType.DOUBLE) for slot in ("Start", "Stop"))
    steps, gaps = (g.cast(value, DataType.DOUBLE) for value in (g.arange(count), g("Max", g("Sub", count, 1), 1)))
    return g.cast(g("Add", start, g("Div", g("Mul", steps, g("Sub", stop, start)), gaps)), dtype)


@lowering("eye", "num_rows num_columns -> Out")
def eye(g: Writer, op: Op) -> Value:
    rows, columns = op.scalar("num_rows", DataType.INT64), op.scalar("num_columns", DataType.INT64, -1)
    across = g.arange(rows if g.entries(columns) == [-1] else columns)
    return g.cast(g("Equal", g.unsqueeze(g.arange(rows), 1), across), op.dtype("dtype", DataType.FLOAT))


@lowering("sequence_mask", "X MaxLenTensor -> Y")
def sequence_mask(g: Writer, op: Op) -> Value:
    lengths, longest = g.cast(op.input(), DataType.INT64), op.scalar("MaxLenTensor maxlen", DataType.INT64, -1)
    if g.entries(longest) == [-1]:
        longest = g.reduce("ReduceMax", lengths, *range(g.rank(lengths)))
    return g.cast(g("Less", g.arange(longest), g.unsqueeze(lengths, -1)), op.dtype("out_dtype", DataType.INT64))
