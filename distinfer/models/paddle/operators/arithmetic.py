"""Arithmetic, comparisons and logic between tensors, element by element."""

import functools
from collections.abc import Callable

import numpy as np
from onnx_ir import DataType, Value

from distinfer.models.paddle.lowering import Lowering, Op, lowering
from distinfer.models.paddle.writer import Writer

_Formula = Callable[[Writer, Op, Value, Value], Value]
_SAME_IN_ONNX = {
    "elementwise_add add": "Add",
    "elementwise_sub subtract": "Sub",
    "elementwise_mul multiply": "Mul",
    "elementwise_div divide": "Div",
    "elementwise_pow": "Pow",
    "elementwise_max maximum": "Max",
    "elementwise_min minimum": "Min",
    "equal": "Equal",
    "less_than": "Less",
    "less_equal": "LessOrEqual",
    "greater_than": "Greater",
    "greater_equal": "GreaterOrEqual",
}


def _operands(g: Writer, op: Op) -> tuple[Value, Value]:
    """`axis` says where the operand of lower rank lines up with the other."""
    x, y, axis = op.input("X"), op.input("Y"), op.integer("axis", -1)
    if g.dtype(x) != g.dtype(y):
        wider = max(g.dtype(x), g.dtype(y), key=lambda dtype: (dtype.is_floating_point(), dtype.bitwidth))
        x, y = g.cast(x, wider), g.cast(y, wider)
    if axis == -1 or g.rank(x) == g.rank(y):
        return x, y
    low, high = sorted((x, y), key=g.rank)
    own, wanted = g.rank(low), g.rank(high) - g.axis(high, axis)
    aligned = g.squeeze(g.unsqueeze(low, *range(own, wanted)), *range(wanted, own))
    return (aligned, y) if low is x else (x, aligned)


def _binary(names: str, formula: _Formula) -> Lowering:
    return lowering(names, "X Y -> Out")(lambda g, op: formula(g, op, *_operands(g, op)))


def _same_in_onnx(names: str, op_type: str) -> Lowering:
    def formula(g: Writer, op: Op, x: Value, y: Value) -> Value:
        if g.dtype(x) != DataType.BOOL or op_type == "Equal":
            return g(op_type, x, y)
        return g.cast(g(op_type, g.cast(x, DataType.INT32), g.cast(y, DataType.INT32)), DataType.BOOL)

    return _binary(names, formula)


def _logic(g: Writer, op: Op, x: Value, y: Value) -> Value:
    family, connective = op.type.split("_")
    if family == "bitwise" and g.dtype(x) != DataType.BOOL:
        return g(f"Bitwise{connective.capitalize()}", x, y)
    return g(connective.capitalize(), g.cast(x, DataType.BOOL), g.cast(y, DataType.BOOL))


def _remainder(g: Writer, op: Op, x: Value, y: Value) -> Value:
    """It has the divisor's sign."""
    if g.dtype(x).is_integer():
        return g("Mod", x, y)
    rest = g("Mod", x, y, fmod=1)
    return g("Where", g("Less", g("Mul", rest, g("Sign", y)), 0), g("Add", rest, y), rest)


def _floor_divide(g: Writer, op: Op, x: Value, y: Value) -> Value:
    return g("Div", g("Sub", x, g("Mod", x, y)), y) if g.dtype(x).is_integer() else g("Floor", g("Div", x, y))


def _skipping_nan(g: Writer, op: Op, x: Value, y: Value) -> Value:
    best = g("Max" if op.type.endswith("max") else "Min", x, y)
    return best if g.dtype(x).is_integer() else g("Where", g("IsNaN", x), y, g("Where", g("IsNaN", y), x, best))


BINARY = [
    *map(_same_in_onnx, _SAME_IN_ONNX, _SAME_IN_ONNX.values()),
    _binary("not_equal", lambda g, op, x, y: g("Not", g("Equal", x, y))),
    _binary("logical_and logical_or logical_xor bitwise_and bitwise_or bitwise_xor", _logic),
    _binary("elementwise_mod remainder", _remainder),
    _binary("elementwise_floordiv floor_divide", _floor_divide),
    _binary("elementwise_fmax elementwise_fmin fmax fmin", _skipping_nan),
]


@lowering("scale", "X ScaleTensor -> Out")
def scale(g: Writer, op: Op) -> Value:
    x = op.input()
    factor, bias = op.scalar("ScaleTensor scale", g.dtype(x), 1), op.scalar("BiasTensor bias", g.dtype(x), 0)
    return g.affine(x, factor, bias) if op.flag("bias_after_scale", True) else g.affine(g.affine(x, 1, bias), factor)


@lowering("increment")
def increment(g: Writer, op: Op) -> Value:
    return g.affine(op.input(), 1, op.real("step value", 1))


@lowering("pow")
def power(g: Writer, op: Op) -> Value:
    return g("Pow", op.input(), op.scalar("FactorTensor factor y", g.dtype(op.input()), 1))


@lowering("sum add_n")
def add_all(g: Writer, op: Op) -> Value:
    return functools.reduce(functools.partial(g, "Add"), op.inputs())


@lowering("clip", "X Min Max -> Out")
def clip(g: Writer, op: Op) -> Value:
    x = op.input()
    dtype, bounds = g.dtype(x), [op.scalar(names, DataType.DOUBLE) for names in ("Min min", "Max max")]
    if dtype.is_integer():  # an open end is written as the greatest float
        limit = float(np.nextafter(float(dtype.max), 0))
        bounds = [g("Max", g("Min", bound, limit), float(dtype.min)) for bound in bounds]
    return g("Clip", x, *(g.cast(bound, dtype) for bound in bounds))


@lowering("cast", inert="in_dtype")
def cast(g: Writer, op: Op) -> Value:
    return g.cast(op.input(), op.dtype("out_dtype dtype", g.dtype(op.input())))


@lowering("where", "Condition X Y -> Out")
def where(g: Writer, op: Op) -> Value:
    return g.choose(g.cast(op.input("Condition"), DataType.BOOL), op.input("X"), op.input("Y"))


@lowering("masked_fill", "X Mask Value -> Out")
def masked_fill(g: Writer, op: Op) -> Value:
    return g.choose(op.input("Mask"), g.cast(op.input("Value"), g.dtype(op.input())), op.input())
