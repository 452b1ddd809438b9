"""Pooling over windows of a fixed or an adaptive size."""

import math
from typing import Any

import numpy as np
from onnx_ir import Value

from distinfer.models.paddle.lowering import Op, lowering
from distinfer.models.paddle.operators.convolution import window_padding
from distinfer.models.paddle.source import Unusable
from distinfer.models.paddle.writer import Writer


@lowering("pool2d pool3d max_pool2d_with_index max_pool3d_with_index", "X ksize -> Out")
def pool(g: Writer, op: Op) -> Value:
    x, kernel = g.channels_first(op.input(), op.channels_last()), op.numbers("ksize kernel_size")
    is_max, adaptive = op.choice("pooling_type", "max", "avg") == "max", op.flag("adaptive")
    strides = op.numbers("strides", [1] * len(kernel))
    settings = {"ceil_mode": int(op.flag("ceil_mode")), **window_padding(g, op, x, kernel, strides)}
    counts_padding = not op.flag("exclusive", True)
    if op.flag("global_pooling") or (adaptive and set(kernel) == {1}):
        result = g("GlobalMaxPool" if is_max else "GlobalAveragePool", x)
    elif min(*kernel, *strides) < 1:
        raise Unusable("its window and strides must be positive")
    elif adaptive:
        result = _adaptive(g, x, kernel, is_max)
    elif settings["ceil_mode"] and _may_start_behind(g, x, kernel, strides, settings):
        result = _with_empty_windows(g, x, kernel, strides, settings["pads"], is_max, counts_padding)
    elif counts_padding and not is_max and settings.get("pads", [])[: len(kernel)] * 2 != settings.get("pads"):
        result = _unevenly_padded_average(g, x, kernel, strides, settings)
    elif is_max:
        result = g("MaxPool", x, kernel_shape=kernel, strides=strides, **settings)
    else:
        result = g(
            "AveragePool", x, kernel_shape=kernel, strides=strides, count_include_pad=int(counts_padding), **settings
        )
    return g.channels_back(result, op.channels_last())


def _may_start_behind(g: Writer, x: Value, kernel: list[int], strides: list[int], settings: dict[str, Any]) -> bool:
    """Whether rounding up can add a window that holds none of the input. Paddle keeps it, and ONNX drops it."""
    if "pads" not in settings:
        if any(stride > width for width, stride in zip(kernel, strides, strict=True)):
            raise Unusable("ceil_mode with SAME padding and strides beyond the window needs fixed sizes")
        return False
    pads = settings["pads"]
    for size, width, stride, before, after in zip(
        g.sizes(x)[2:], kernel, strides, pads, pads[len(kernel) :], strict=False
    ):
        beyond = after + stride - 1 - width  # the latest start, counted from the input's end
        if beyond >= ((size + before + beyond) % stride if isinstance(size, int) else 0):
            return True
    return False


def _with_empty_windows(
    g: Writer, x: Value, kernel: list[int], strides: list[int], pads: list[int], is_max: bool, counts_padding: bool
) -> Value:
    """As in Paddle, an empty window's maximum is the lowest float, and its average is 0 over its count."""
    before, after = np.split(np.array(pads), 2)
    filler = g.constant(np.finfo(g.dtype(x).numpy()).min if is_max else 0, g.dtype(x))
    padded = g("Pad", x, np.array([0, 0, *before, 0, 0, *(after + strides - 1)]), filler)
    # VALID keeps ONNX Runtime from folding the padding back into a pool that cannot take that much.
    result = g("MaxPool" if is_max else "AveragePool", padded, kernel_shape=kernel, strides=strides, auto_pad="VALID")
    if is_max:
        return result
    counts = g.constant(1)
    for axis, (width, stride, front) in enumerate(zip(kernel, strides, before.tolist(), strict=True), 2):
        starts, margin = g.affine(g.arange(g.size(result, axis)), stride, -front), front * counts_padding
        ends = g("Min", g("Add", starts, width), g("Add", g.size(x, axis), margin))
        counts = g("Mul", g.unsqueeze(counts, -1), g("Sub", ends, g("Max", starts, -margin)))
    return g.shaped(g("Div", g.affine(result, math.prod(kernel)), g.cast(counts, g.dtype(x))), g.sizes(result))


def _unevenly_padded_average(
    g: Writer, x: Value, kernel: list[int], strides: list[int], settings: dict[str, Any]
) -> Value:
    """Paddle counts as much padding behind an axis as there is in front of it, whatever it has added there."""
    sizes, axes = g.shape(x, 2), len(kernel)
    if "pads" in settings:
        before, after = np.split(np.array(settings["pads"]), 2)
        slack = before + after - kernel + settings["ceil_mode"] * (np.array(strides) - 1)
        last, front = g("Div", g("Add", sizes, slack), strides), g.constant(before)
    else:
        last = g("Div", g("Sub", sizes, 1), strides)
        front = g("Div", g("Max", g("Sub", g("Add", g("Mul", last, strides), kernel), sizes), 0), 2)
    padded = g.shaped(g("Pad", x, g.vector(0, 0, front, 0, 0, front)), [*g.sizes(x)[:2], *[None] * axes])
    uncounted = [0] * axes + [width - 1 for width in kernel]
    result = g("AveragePool", padded, kernel_shape=kernel, strides=strides, pads=uncounted)
    for axis in range(axes):
        result = g.slice(result, axis + 2, 0, g("Add", g("Gather", last, axis), 1))
    return result


def _adaptive(g: Writer, x: Value, counts: list[int], is_max: bool) -> Value:
    pairs = list(zip(g.sizes(x)[2:], counts, strict=True))
    kernel = [size // count for size, count in pairs if isinstance(size, int) and size % count == 0]
    if len(kernel) == len(counts):
        return g("MaxPool" if is_max else "AveragePool", x, kernel_shape=kernel, strides=kernel)
    for axis, count in enumerate(counts, 2):
        size, cells = g.size(x, axis), g.unsqueeze(g.arange(count), 1)
        starts = g("Div", g("Mul", cells, size), count)
        ends = g("Div", g("Add", g("Mul", g("Add", cells, 1), size), count - 1), count)
        if is_max:  # a shorter window repeats its last element
            widest = g.scalar(g.reduce("ReduceMax", g("Sub", ends, starts), 0, 1))
            places = g("Min", g("Add", starts, g.arange(widest)), g("Sub", ends, 1))
            x = g.reduce("ReduceMax", g("Gather", x, places, axis=axis), axis + 1)
        else:
            inside = g("And", g("LessOrEqual", starts, g.arange(size)), g("Less", g.arange(size), ends))
            shares = g("Div", g.cast(inside, g.dtype(x)), g.cast(g("Sub", ends, starts), g.dtype(x)))
            x = g.move_axis(g("MatMul", g.move_axis(x, axis, -1), g.transpose(shares, 1, 0)), -1, axis)
    return x
