"""ONNX's heavy operators, in terms of what a device offers."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from distinfer.backends.native.device import Device, Term
from distinfer.backends.native.numbers import FLOAT, Array, in_fp32, widened
from distinfer.backends.native.operators.registry import operator
from distinfer.backends.native.windows import Window

Ints = Sequence[int]
_QUANTISED = (ir.DataType.INT8, ir.DataType.UINT8, ir.DataType.INT16, ir.DataType.UINT16)


def _has_floats(node: ir.Node) -> bool:
    first = node.inputs[0]
    return first is not None and (not first.dtype or first.dtype.is_floating_point())


@operator("MatMul", only=_has_floats)
def matmul(on: Device, a: Array, b: Array) -> Array:
    product = on.matmul(a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b)
    return product.squeeze((-2,) * (a.ndim == 1) + (-1,) * (b.ndim == 1))


@operator("Gemm", only=_has_floats)
def gemm(
    on: Device,
    a: Array,
    b: Array,
    c: Array = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Array:
    product = matmul(on, a.swapaxes(-1, -2) if transA else a, b.swapaxes(-1, -2) if transB else b)
    if c is None:
        return product if alpha == 1 else on.pointwise(in_fp32(lambda x: alpha * x), product)
    return on.pointwise(in_fp32(lambda x, offset: alpha * x + beta * offset), product, c)


@operator("Conv")
def conv(
    on: Device,
    x: Array,
    weight: Array,
    bias: Array = None,
    residual: Array = None,
    *,
    activation: str = "",
    group: int = 1,
    kernel_shape: Ints = (),
    strides: Ints = (),
    dilations: Ints = (),
    pads: Ints = (),
    auto_pad: str = "NOTSET",
) -> Array:
    """Only a fused one has `residual` and `activation`."""
    window = Window.over(x.shape[2:], weight.shape[2:], strides, dilations, pads, auto_pad)
    return on.conv(x, weight, bias, residual, window, group, activation)


def _is_clear_pool(node: ir.Node) -> bool:
    """ONNX and ONNX Runtime disagree on whether an overhang counts as padding where no padding is given."""
    counts_overhang = all(node.attributes.get_int(name, 0) for name in ("ceil_mode", "count_include_pad"))
    return _has_floats(node) and ("pads" in node.attributes or not counts_overhang)


def _register_pool(name: str, largest: bool) -> None:
    @operator(name, only=_is_clear_pool)
    def pool(
        on: Device,
        x: Array,
        *,
        kernel_shape: Ints,
        strides: Ints = (),
        dilations: Ints = (),
        pads: Ints = (),
        auto_pad: str = "NOTSET",
        ceil_mode: int = 0,
        count_include_pad: int = 0,
        storage_order: int = 0,  # of the indices, which no accepted node gives
    ) -> Array:
        window = Window.over(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad, bool(ceil_mode))
        return on.pool(x, window, largest, bool(count_include_pad))

    @operator(f"Global{name}")
    def global_pool(on: Device, x: Array) -> Array:
        return on.pool(x, Window.over(x.shape[2:], x.shape[2:]), largest, False)


_register_pool("MaxPool", True)
_register_pool("AveragePool", False)


@operator("BatchNormalization", only=lambda node: not node.attributes.get_int("training_mode", 0))
def batch_norm(
    on: Device,
    x: Array,
    scale: Array,
    bias: Array,
    mean: Array,
    variance: Array,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> Array:
    def formula(x: Array, scale: Array, bias: Array, mean: Array, variance: Array) -> Array:
        return (x - mean) / np.sqrt(variance + epsilon) * scale + bias

    by_channel = (array.reshape(-1, *[1] * (x.ndim - 2)) for array in (scale, bias, mean, variance))
    return on.pointwise(in_fp32(formula), x, *by_channel)


@operator("LayerNormalization", most_outputs=3)
def layer_norm(
    on: Device,
    x: Array,
    scale: Array,
    bias: Array = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    outputs: int,
) -> list[Array]:
    def flat(array: Array) -> Array:
        if array is None:
            return None
        shape = np.broadcast_shapes(array.shape, x.shape[axis:])
        return on.xp.broadcast_to(array, shape).reshape(*shape[: len(shape) - len(x.shape[axis:])], width)

    width, axes = math.prod(x.shape[axis:]), tuple(range(x.ndim)[axis:])
    result = on.norm([Term(flat(x))], flat(scale), flat(bias), epsilon, x.dtype, False)[0].reshape(x.shape)
    if outputs == 1:
        return [result]
    mean = (wide := on.cast(x, FLOAT)).mean(axes, keepdims=True)
    return [result, mean, 1 / on.xp.sqrt(((wide - mean) ** 2).mean(axes, keepdims=True) + epsilon)]


def is_plain_attention(node: ir.Node) -> bool:
    return len([value for value in node.inputs[4:] if value]) == 0 and not node.attributes.get_float("softcap", 0.0)


@operator("Attention", only=is_plain_attention)
def attention(
    on: Device,
    q: Array,
    k: Array,
    v: Array,
    mask: Array = None,
    *caches: None,
    is_causal: int = 0,
    scale: float | None = None,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    softcap: float = 0,
    softmax_precision: int = 1,
    qk_matmul_output_mode: int = 0,  # of an output that no accepted node gives
) -> Array:
    if packed := q.ndim == 3:
        heads = (q_num_heads, kv_num_heads, kv_num_heads)
        q, k, v = (
            x.reshape(*x.shape[:2], n, x.shape[2] // n).swapaxes(1, 2) for x, n in zip((q, k, v), heads, strict=True)
        )
    if mask is not None and mask.dtype == bool:
        mask = on.pointwise(lambda keep: np.where(keep, FLOAT.type(0), FLOAT.type(-np.inf)), mask)
    if mask is not None and 1 < mask.shape[-1] < k.shape[2]:
        mask = on.padded(mask, [(0, 0)] * (mask.ndim - 1) + [(0, k.shape[2] - mask.shape[-1])], -math.inf)
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    result = on.attention(q, k, v, mask, None, scale, bool(is_causal), True)
    return result.swapaxes(1, 2).reshape(len(q), q.shape[2], q.shape[1] * v.shape[3]) if packed else result


def _along(parameter: Array, like: Array, axis: int) -> Array:
    return (
        parameter.reshape(())
        if parameter.size == 1
        else parameter.reshape(-1, *[1] * (like.ndim - 1 - axis % like.ndim))
    )


def _is_not_blocked(node: ir.Node) -> bool:
    return not node.attributes.get_int("block_size", 0) and not node.attributes.get_int("precision", 0)


@operator("QuantizeLinear", only=lambda node: _is_not_blocked(node) and node.outputs[0].dtype in _QUANTISED)
def quantise(
    on: Device, x: Array, scale: Array, zero: Array = None, *, axis: int = 1, dtype: np.dtype[Any], **idle: int
) -> Array:
    def formula(x: Array, scale: Array, zero: Array = 0) -> Array:
        rounded = np.rint(widened(x).astype(FLOAT) / widened(scale)) + zero
        return np.minimum(np.maximum(rounded, limits.min), limits.max).astype(dtype)

    limits = np.iinfo(dtype)
    return on.pointwise(formula, x, *(_along(part, x, axis) for part in (scale, zero) if part is not None))


@operator("DequantizeLinear", only=lambda node: _is_not_blocked(node) and bool(node.outputs[0].dtype))
def dequantise(
    on: Device, x: Array, scale: Array, zero: Array = None, *, axis: int = 1, dtype: np.dtype[Any], **idle: int
) -> Array:
    def formula(x: Array, scale: Array, zero: Array = None) -> Array:
        steps = x.astype(FLOAT) if zero is None else x.astype(FLOAT) - zero.astype(FLOAT)
        return (steps * widened(scale)).astype(dtype)

    return on.pointwise(formula, x, *(_along(part, x, axis) for part in (scale, zero) if part is not None))
