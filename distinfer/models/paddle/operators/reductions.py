"""Reductions, running sums and the choice of the greatest."""

import math

from onnx_ir import DataType, Value

from distinfer.models.paddle.lowering import Op, Results, lowering
from distinfer.models.paddle.writer import Writer

_REDUCERS = {
    "reduce_sum": "ReduceSum",
    **dict.fromkeys(("reduce_mean", "mean", "mean_all"), "ReduceMean"),
    **dict.fromkeys(("reduce_max", "reduce_amax", "max", "amax", "reduce_any", "any"), "ReduceMax"),
    **dict.fromkeys(("reduce_min", "reduce_amin", "min", "amin", "reduce_all", "all"), "ReduceMin"),
    **dict.fromkeys(("reduce_prod", "prod"), "ReduceProd"),
    "logsumexp": "ReduceLogSumExp",
    "frobenius_norm": "ReduceL2",
}


@lowering(" ".join(_REDUCERS), "X axis -> Out", inert="in_dtype")
def reduce(g: Writer, op: Op) -> Value:
    x, op_type = op.input(), _REDUCERS[op.type]
    axes = op.numbers("AxisTensor AxisTensorList dim axis", [])
    if op.flag("reduce_all") or not axes or not g.rank(x):
        axes = list(range(g.rank(x)))
    widens = op_type == "ReduceSum" and g.dtype(x) in (DataType.BOOL, DataType.INT32)
    dtype = op.dtype("out_dtype dtype", DataType.INT64 if widens else g.dtype(x))
    x = g.cast(g.cast(x, dtype), DataType.INT32 if dtype == DataType.BOOL else dtype)
    axes = sorted({g.axis(x, axis) for axis in axes})
    result = g.reduce(op_type, x, *axes, keep=op.flag("keep_dim keepdim"))
    # The maximum of no elements is the least integer, which must count as false.
    return g("Greater", result, 0) if dtype == DataType.BOOL else result


@lowering("p_norm", inert="epsilon")
def p_norm(g: Writer, op: Op) -> Value:
    x, order, axis = op.input(), op.real("porder", 2), op.integer("axis", -1)
    axes = range(g.rank(x)) if op.flag("asvector") else [axis]

    def over_axes(op_type: str, value: Value) -> Value:
        return g.reduce(op_type, value, *axes, keep=op.flag("keepdim"))

    if order in (1, 2):
        return over_axes(f"ReduceL{order:.0f}", x)
    if math.isinf(order):
        return over_axes("ReduceMax" if order > 0 else "ReduceMin", g("Abs", x))
    if not order:
        return over_axes("ReduceSum", g("Abs", g("Sign", x)))
    return g("Pow", over_axes("ReduceSum", g("Pow", g("Abs", x), order)), 1 / order)


@lowering("cos_sim", "X Y -> Out")
def cosine_similarity(g: Writer, op: Op) -> Value:
    x, y = (g("Flatten", op.input(slot)) for slot in "XY")
    lengths = g("Mul", *(g.reduce("ReduceL2", value, 1, keep=True) for value in (x, y)))
    return g("Div", g.reduce("ReduceSum", g("Mul", x, y), 1, keep=True), lengths)


@lowering("cumsum", "X axis -> Out")
def cumulative_sum(g: Writer, op: Op) -> Value:
    x = g.reshape(op.input(), -1) if op.flag("flatten") else op.input()
    flags = {name: int(op.flag(name)) for name in ("exclusive", "reverse")}
    return g("CumSum", x, op.integer("axis", -1), **flags)


@lowering("arg_max arg_min argmax argmin", "X axis -> Out")
def position_of_extreme(g: Writer, op: Op) -> Value:
    x, axis, keep = op.input(), op.integer("axis", -1), op.flag("keepdims")
    op_type = "ArgMax" if op.type.endswith("max") else "ArgMin"
    if op.flag("flatten"):
        result = g.unsqueeze(g(op_type, g.reshape(x, -1), keepdims=0), *range(g.rank(x) if keep else 0))
    else:
        result = g(op_type, x, axis=axis, keepdims=int(keep))
    return g.cast(result, op.dtype("dtype", DataType.INT64))


# Sorted results are one of the orders that `sorted = False` allows, and ONNX keeps equal elements in order.
@lowering("top_k top_k_v2 topk", "X K -> Out Indices", inert="sorted")
def top_k(g: Writer, op: Op) -> Results:
    return g.top(op.input(), op.vector("K k", 1), op.integer("axis", -1), op.flag("largest", True))


@lowering("argsort", "X -> Out Indices", inert="stable")
def sort(g: Writer, op: Op) -> Results:
    x, axis = op.input(), op.integer("axis", -1)
    return g.top(x, g.size(x, axis), axis, op.flag("descending"))
