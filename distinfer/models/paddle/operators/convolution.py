"""Convolutions, and the other operators that slide a window and keep all of it."""

import math
from collections.abc import Sequence
from typing import Any

from onnx_ir import Value

from distinfer.models.paddle.emitter import Size
from distinfer.models.paddle.lowering import Op, lowering
from distinfer.models.paddle.source import Unusable
from distinfer.models.paddle.writer import Writer


def window_padding(g: Writer, op: Op, x: Value, kernel: Sequence[Size], strides: Sequence[int]) -> dict[str, Any]:
    """As ONNX's attributes. `x` has its channels first."""
    algorithm, axes = op.choice("padding_algorithm", "EXPLICIT", "SAME", "VALID"), len(kernel)
    given = op.numbers("paddings", [0] * axes)
    if algorithm == "VALID":
        return {"pads": [0] * 2 * axes}
    if algorithm == "EXPLICIT":
        return {"pads": given * 2 if len(given) == axes else given[::2] + given[1::2]}
    totals = []
    for size, width, stride in zip(g.sizes(x)[2:], kernel, strides, strict=True):
        if not isinstance(width, int) or not (isinstance(size, int) or 1 in (stride, width)):
            return {"auto_pad": "SAME_UPPER"}
        totals.append(max(width - 1 - ((size - 1) % stride if isinstance(size, int) else 0), 0))
    return {"pads": [total // 2 for total in totals] + [total - total // 2 for total in totals]}


def _settings(g: Writer, op: Op, x: Value, weights: Value) -> dict[str, Any]:
    kernel = g.sizes(weights)[2:]
    strides, dilations = (op.numbers(name, [1] * len(kernel)) for name in ("strides", "dilations"))
    if op.attribute("padding_algorithm", "") == "SAME":  # Paddle then drops the dilation
        dilations = [1] * len(kernel)
    if min(*strides, *dilations, groups := op.integer("groups", 1)) < 1:
        raise Unusable("its strides, dilations and groups must be positive")
    fixed = {"kernel_shape": list(kernel)} if g.count(weights) else {}
    return {
        "strides": strides,
        "dilations": dilations,
        "group": groups,
        **fixed,
        **window_padding(g, op, x, kernel, strides),
    }


@lowering("conv2d depthwise_conv2d conv3d", "Input Filter -> Output")
def convolution(g: Writer, op: Op) -> Value:
    x, weights = g.channels_first(op.input("Input"), op.channels_last()), op.input("Filter")
    result = g("Conv", x, weights, *op.inputs("Bias"), **_settings(g, op, x, weights))
    return g.channels_back(result, op.channels_last())


@lowering("conv2d_transpose depthwise_conv2d_transpose conv3d_transpose", "Input Filter output_size -> Output")
def transposed_convolution(g: Writer, op: Op) -> Value:
    x, weights = g.channels_first(op.input("Input"), op.channels_last()), op.input("Filter")
    settings, wanted = _settings(g, op, x, weights), op.vector("output_size", [])
    if "auto_pad" in settings:
        raise Unusable("SAME padding with a stride needs an input of fixed size; set that in model.shapes")
    if extra := op.numbers("output_padding", []):
        settings["output_padding"] = extra
    if g.count(wanted):  # which lies within one stride of the least size
        settings["output_padding"] = [stride - 1 for stride in settings["strides"]]
    result = g("ConvTranspose", x, weights, *op.inputs("Bias"), **settings)
    for axis in range(g.count(wanted) or 0):
        result = g.slice(result, axis + 2, 0, g("Gather", wanted, axis))
    return g.channels_back(result, op.channels_last())


@lowering("deformable_conv deformable_conv_v1", "Input Offset Filter Mask -> Output", inert="im2col_step")
def deformable_convolution(g: Writer, op: Op) -> Value:
    x, weights, offsets = op.input("Input"), op.input("Filter"), op.input("Offset")
    settings = _settings(g, op, x, weights) | {"offset_group": op.integer("deformable_groups", 1)}
    return g("DeformConv", x, weights, offsets, None, op.optional("Mask"), **settings)


def _patches(g: Writer, x: Value, pads: list[int], *windows: tuple[int, int, int]) -> Value:
    """[rows, channels, window's height, places down, window's width, places across]"""
    x = g("Pad", x, [0, 0, *pads[:2], 0, 0, *pads[2:]]) if any(pads) else x
    for axis, (width, stride, dilation) in zip((2, 4), windows, strict=True):
        starts = g("Range", 0, g("Sub", g.size(x, axis), dilation * (width - 1)), stride)
        x = g("Gather", x, g("Add", g.unsqueeze(g("Range", 0, width * dilation, dilation), 1), starts), axis=axis)
    return x


@lowering("unfold", "X -> Y")
def unfold(g: Writer, op: Op) -> Value:
    x, kernel = op.input(), op.numbers("kernel_sizes")
    windows = zip(kernel, op.numbers("strides"), op.numbers("dilations"), strict=True)
    patches = g.transpose(_patches(g, x, op.numbers("paddings"), *windows), 0, 1, 2, 4, 3, 5)
    return g.reshape(patches, 0, g("Mul", g.size(x, 1), math.prod(kernel)), -1)


@lowering("im2sequence", inert="out_stride")
def image_to_sequence(g: Writer, op: Op) -> Value:
    x, kernel = op.input(), op.numbers("kernels")
    windows = zip(kernel, op.numbers("strides", [1, 1]), (1, 1), strict=True)
    patches = g.transpose(_patches(g, x, op.numbers("paddings", [0] * 4), *windows), 0, 3, 5, 1, 2, 4)
    steps = g.reshape(patches, -1, g("Mul", g.size(x, 1), math.prod(kernel)))
    g.offsets[steps] = g("Mul", g.arange(g("Add", g.size(x, 0), 1)), g("Mul", g.size(patches, 1), g.size(patches, 2)))
    return steps
