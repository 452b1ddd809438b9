"""Quantisation. Paddle keeps the whole numbers in floats, and its scale is the greatest magnitude."""

import functools

import numpy as np
from onnx_ir import DataType, Value

from distinfer.models.paddle.lowering import Op, Results, lowering
from distinfer.models.paddle.operators.activations import round_away_from_zero
from distinfer.models.paddle.source import Unusable
from distinfer.models.paddle.writer import Writer

# These only follow a tensor's range in training.
_OBSERVING = "InAccum InState Iter moving_rate window_size"
_LINEAR_SLOTS = "X Scale ZeroPoint InAccum InState -> Y"
_INT8 = (-128, 127)


def _limits(op: Op) -> tuple[int, int]:
    greatest = 2 ** (op.choice("bit_length", 8, *range(2, 17)) - 1) - 1
    limits = op.integer("qmin", -greatest - 1), op.integer("qmax", greatest)
    if limits[1] != greatest and limits != _INT8:
        raise Unusable(f"the range {limits[0]} to {limits[1]}, which stands for a float8, is not supported")
    return -greatest - 1, greatest


def _step(g: Writer, scale: Value, greatest: float) -> Value:
    """A scalar, or one for each channel."""
    scale = g.scalar(scale) if g.count(scale) == 1 else g.reshape(scale, -1)
    return g("Div", g("Max", scale, 1e-30), greatest)


def _along(g: Writer, step: Value, x: Value, axis: int) -> Value:
    return g.unsqueeze(step, *range(1, g.rank(x) - g.axis(x, axis))) if g.rank(step) else step


def _quantised(g: Writer, op: Op, x: Value, scale: Value, axis: int, ties_away: int) -> Value:
    least, greatest = _limits(op)
    step = _step(g, scale, greatest)
    if op.choice("round_type", ties_away, 1 - ties_away):
        return round_away_from_zero(g, g("Clip", g("Div", x, _along(g, step, x, axis)), -greatest, greatest))
    if (least, greatest) == _INT8:
        return g.cast(_in_onnx(g, "QuantizeLinear", x, step, axis), g.dtype(x))
    return g("Clip", g("Round", g("Div", x, _along(g, step, x, axis))), least, greatest)


def _dequantised(g: Writer, x: Value, step: Value, axis: int) -> Value:
    """With ONNX's own operator wherever `x` holds int8, so that backends see a quantised model."""
    if (weights := g.known(x)) is not None and np.array_equal(weights, weights.clip(*_INT8).round()):
        x = g.cast(x, DataType.INT8)
    while (maker := x.producer()) and maker.op_type in ("Cast", "Identity") and (source := maker.inputs[0]):
        if maker.op_type == "Cast" and g.dtype(source) != DataType.INT8:
            break
        x = source
    if g.dtype(x) == DataType.INT8:
        return _in_onnx(g, "DequantizeLinear", x, step, axis)
    return g("Mul", g.cast(x, g.dtype(step)), _along(g, step, x, axis))


def _in_onnx(g: Writer, op_type: str, x: Value, step: Value, axis: int) -> Value:
    zero = g.expand(g.constant(0, DataType.INT8), g.shape(step))
    return g(op_type, x, step, zero, **({"axis": axis} if g.rank(step) else {}))


@lowering("quantize_linear dequantize_linear", _LINEAR_SLOTS, inert=_OBSERVING)
def linear(g: Writer, op: Op) -> Value:
    x, scale, axis = op.input(), op.input("Scale"), op.integer("quant_axis", 0)
    if any(op.numbers("ZeroPoint", [])):
        raise Unusable("a zero point other than 0 is not supported")
    op.choice("is_test", True)
    if op.type == "quantize_linear":
        result = _quantised(g, op, x, scale, axis, ties_away=0)
    else:
        op.choice("round_type", 0, 1)
        result = _dequantised(g, x, _step(g, scale, _limits(op)[1]), axis)
    return x if op.flag("only_observer") else result


def _fake(g: Writer, op: Op, scale: Value, axis: int) -> Results:
    result = _quantised(g, op, op.input(), scale, axis, ties_away=1)
    if "dequantize" in op.type:
        result = _dequantised(g, result, _step(g, scale, _limits(op)[1]), axis)
    return result, scale


@lowering(
    "fake_quantize_range_abs_max fake_quantize_moving_average_abs_max fake_quantize_dequantize_moving_average_abs_max",
    "X InScale InAccum InState -> Out OutScale",
    inert=_OBSERVING,
)
def fake_with_stored_scale(g: Writer, op: Op) -> Results:
    op.choice("is_test", True)
    return _fake(g, op, op.input("InScale"), 0)


@lowering(
    "fake_quantize_abs_max fake_quantize_dequantize_abs_max "
    "fake_channel_wise_quantize_abs_max fake_channel_wise_quantize_dequantize_abs_max",
    "X -> Out OutScale",
)
def fake_with_own_scale(g: Writer, op: Op) -> Results:
    x, axis = op.input(), op.integer("quant_axis", 0)
    others = [other for other in range(g.rank(x)) if other != axis or "channel" not in op.type]
    return _fake(g, op, g.reshape(g.reduce("ReduceMax", g("Abs", x), *others), -1), axis)


@lowering("fake_dequantize_max_abs", "X Scale -> Out")
def fake_dequantise(g: Writer, op: Op) -> Value:
    return _dequantised(g, op.input(), _step(g, op.input("Scale"), op.real("max_range")), 0)


@lowering("fake_channel_wise_dequantize_max_abs", "X Scales -> Out")
def fake_dequantise_channels(g: Writer, op: Op) -> Value:
    """With two scales `x` is a layer's result: the first are its weights' scales, and the second its input's."""
    scales, axes = op.inputs("Scales"), (op.integer("quant_axis", 0), op.integer("x_num_col_dims", 1))
    bits = op.numbers("quant_bits", [8])[: len(scales)]
    steps = [_step(g, scale, 2 ** (min(count, 32) - 1) - 1) for scale, count in zip(scales, bits, strict=True)]
    return _dequantised(g, op.input(), functools.reduce(functools.partial(g, "Mul"), steps), axes[len(scales) - 1])


@lowering("moving_average_abs_max_scale", "X InAccum InState -> Out", inert=_OBSERVING)
def observe(g: Writer, op: Op) -> Value:
    return op.input()
