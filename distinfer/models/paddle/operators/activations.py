"""Functions of one tensor, element by element, and softmax."""

import math
from collections.abc import Callable

from onnx_ir import DataType, Value

from distinfer.models.paddle.lowering import Lowering, Op, lowering
from distinfer.models.paddle.source import Unusable
from distinfer.models.paddle.writer import Writer

_SAME_NAME = (
    *("abs", "ceil", "floor", "exp", "log", "sqrt", "reciprocal", "erf", "sign", "relu", "sigmoid", "softsign"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
)
_SAME_IN_ONNX = {
    **{name: name.capitalize() for name in _SAME_NAME},
    "isnan isnan_v2": "IsNaN",
    "isinf isinf_v2": "IsInf",
}
_FORMULAS: dict[str, Callable[[Writer, Value], Value]] = {
    "square": lambda g, x: g("Mul", x, x),
    "rsqrt": lambda g, x: g("Reciprocal", g("Sqrt", x)),
    "log2": lambda g, x: g("Mul", g("Log", x), 1 / math.log(2)),
    "log10": lambda g, x: g("Mul", g("Log", x), 1 / math.log(10)),
    "log1p": lambda g, x: g("Log", g("Add", x, 1)),
    "expm1": lambda g, x: g("Sub", g("Exp", x), 1),
    "silu": lambda g, x: g("Mul", x, g("Sigmoid", x)),
    "logsigmoid": lambda g, x: g("Neg", g("Softplus", g("Neg", x))),
    "tanh_shrink": lambda g, x: g("Sub", x, g("Tanh", x)),
    "trunc": lambda g, x: g("Mul", g("Sign", x), g("Floor", g("Abs", x))),
    "isfinite isfinite_v2": lambda g, x: g("Less", g("Abs", x), math.inf),
    "logical_not": lambda g, x: g("Not", g.cast(x, DataType.BOOL)),
    "bitwise_not": lambda g, x: g("Not" if g.dtype(x) == DataType.BOOL else "BitwiseNot", x),
}
_SOFTPLUS_IS_LINEAR = 17  # from here on, float32 cannot tell softplus(x) from x


def _same_in_onnx(names: str, op_type: str) -> Lowering:
    return lowering(names)(lambda g, op: g(op_type, op.input()))


def _formula(names: str, formula: Callable[[Writer, Value], Value]) -> Lowering:
    return lowering(names)(lambda g, op: formula(g, op.input()))


PLAIN = [*map(_same_in_onnx, _SAME_IN_ONNX, _SAME_IN_ONNX.values()), *map(_formula, _FORMULAS, _FORMULAS.values())]


def round_away_from_zero(g: Writer, x: Value) -> Value:
    return g("Mul", g("Sign", x), g("Floor", g("Add", g("Abs", x), 0.5)))


@lowering("round")
def round_(g: Writer, op: Op) -> Value:
    """Paddle 3 rounds a tie to the even side."""
    factor = 10.0 ** op.integer("decimals", 0)
    x = g.affine(op.input(), factor)
    x = g("Round", x) if op.release >= 3 else round_away_from_zero(g, x)
    return x if factor == 1 else g("Div", x, factor)


@lowering("relu6")
def relu6(g: Writer, op: Op) -> Value:
    return g("Clip", op.input(), 0, op.real("threshold", 6))


@lowering("brelu hardtanh")
def hardtanh(g: Writer, op: Op) -> Value:
    return g("Clip", op.input(), op.real("t_min", 0), op.real("t_max", 24))


@lowering("leaky_relu")
def leaky_relu(g: Writer, op: Op) -> Value:
    return g("LeakyRelu", op.input(), alpha=op.real("alpha negative_slope", 0.02))


@lowering("prelu", "X Alpha -> Out")
def prelu(g: Writer, op: Op) -> Value:
    x, mode, channels_last = op.input(), op.choice("mode", "all", "channel", "element"), op.channels_last()
    per_channel = [-1] + [1] * (0 if channels_last else g.rank(x) - 2)
    return g("PRelu", x, g.reshape(op.input("Alpha"), g.shape(x, 1) if mode == "element" else per_channel))


@lowering("elu")
def elu(g: Writer, op: Op) -> Value:
    return g("Elu", op.input(), alpha=op.real("alpha", 1))


@lowering("celu")
def celu(g: Writer, op: Op) -> Value:
    return g("Celu", op.input(), alpha=op.real("alpha", 1))


@lowering("selu")
def selu(g: Writer, op: Op) -> Value:
    return g("Selu", op.input(), alpha=op.real("alpha", 1.67326324), gamma=op.real("scale", 1.05070099))


@lowering("gelu")
def gelu(g: Writer, op: Op) -> Value:
    """Spelt as other exporters spell it, which is what runtimes recognise and fuse."""
    x = op.input()
    if op.flag("approximate"):
        cubic = g("Add", x, g("Mul", g("Pow", x, 3), 0.044715))
        curve = g("Tanh", g("Mul", cubic, math.sqrt(2 / math.pi)))
    else:
        curve = g("Erf", g("Div", x, math.sqrt(2)))
    return g("Mul", g("Mul", x, g("Add", curve, 1)), 0.5)


@lowering("hard_sigmoid hardsigmoid")
def hard_sigmoid(g: Writer, op: Op) -> Value:
    return g("HardSigmoid", op.input(), alpha=op.real("slope", 0.2), beta=op.real("offset", 0.5))


@lowering("hard_swish hardswish")
def hard_swish(g: Writer, op: Op) -> Value:
    x, offset, threshold, scale = op.input(), op.real("offset", 3), op.real("threshold", 6), op.real("scale", 6)
    gate = g("HardSigmoid", x, alpha=1 / threshold, beta=offset / threshold)
    return g.affine(g("Mul", x, gate), threshold / scale)


@lowering("swish")
def swish(g: Writer, op: Op) -> Value:
    return g("Mul", op.input(), g("Sigmoid", g.affine(op.input(), op.real("beta", 1))))


def _softplus(g: Writer, x: Value, threshold: float) -> Value:
    curve = g("Softplus", x)
    return curve if threshold >= _SOFTPLUS_IS_LINEAR else g("Where", g("Greater", x, threshold), x, curve)


@lowering("softplus")
def softplus(g: Writer, op: Op) -> Value:
    beta = op.real("beta", 1)
    return g.affine(_softplus(g, g.affine(op.input(), beta), op.real("threshold", 20)), 1 / beta)


@lowering("mish")
def mish(g: Writer, op: Op) -> Value:
    return g("Mul", op.input(), g("Tanh", _softplus(g, op.input(), op.real("threshold lambda", 20))))


@lowering("stanh")
def stanh(g: Writer, op: Op) -> Value:
    return g.affine(g("Tanh", g.affine(op.input(), op.real("scale_a", 0.67))), op.real("scale_b", 1.7159))


@lowering("hard_shrink hardshrink")
def hard_shrink(g: Writer, op: Op) -> Value:
    return g("Shrink", op.input(), lambd=op.real("threshold", 0.5))


@lowering("softshrink")
def soft_shrink(g: Writer, op: Op) -> Value:
    threshold = op.real("lambda threshold", 0.5)
    return g("Shrink", op.input(), lambd=threshold, bias=threshold)


@lowering("thresholded_relu")
def thresholded_relu(g: Writer, op: Op) -> Value:
    return g("Where", g("Greater", op.input(), op.real("threshold", 1)), op.input(), op.real("value", 0))


@lowering("logit")
def logit(g: Writer, op: Op) -> Value:
    x = g("Clip", op.input(), margin, 1 - margin) if (margin := op.real("eps", 1e-6)) else op.input()
    return g("Log", g("Div", x, g("Sub", 1, x)))


@lowering("softmax log_softmax", inert="data_format")
def softmax(g: Writer, op: Op) -> Value:
    return g("Softmax" if op.type == "softmax" else "LogSoftmax", op.input(), axis=op.integer("axis", -1))


@lowering("maxout")
def maxout(g: Writer, op: Op) -> Value:
    x = op.input()
    axis = g.axis(x, op.integer("axis", 1))
    grouped = g.reshape(x, g.shape(x, 0, axis), -1, op.integer("groups"), g.shape(x, axis + 1))
    return g.reduce("ReduceMax", grouped, axis + 1)


@lowering("dropout", "X Seed dropout_prob -> Out", inert="Seed seed fix_seed")
def dropout(g: Writer, op: Op) -> Value:
    rate = op.real("dropout_prob", 0.5)
    if rate and not op.flag("is_test", True):
        raise Unusable("it drops values at random; export the model in evaluation mode")
    mode = op.choice("dropout_implementation mode", "downgrade_in_infer", "downscale_in_infer", "upscale_in_train")
    return op.input() if mode == "upscale_in_train" else g.affine(op.input(), 1 - rate)
