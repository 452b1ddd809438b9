"""Interpolation, padding, and moves between pixels and channels."""

from collections.abc import Sequence

from onnx_ir import DataType, Value

from distinfer.models.paddle.lowering import Op, lowering
from distinfer.models.paddle.source import Unusable
from distinfer.models.paddle.writer import END, Writer

_METHODS = {"nearest": "nearest", "linear": "linear", "bilinear": "linear", "trilinear": "linear", "bicubic": "cubic"}
_PAD_MODES = {"constant": "constant", "reflect": "reflect", "edge": "edge", "replicate": "edge", "circular": "wrap"}


def _coordinates(op: Op) -> dict[str, str]:
    method, own = op.attribute("interp_method", ""), op.type.partition("_")[0]
    if method not in (own, "", "bilinear"):  # the default, whatever the operator
        raise Unusable(f"interp_method = {method!r} is not supported")
    mode, corners, from_edge = _METHODS[method or own], op.flag("align_corners", True), op.choice("align_mode", 1, 0)
    if corners:
        return {"mode": mode, "coordinate_transformation_mode": "align_corners", "nearest_mode": "round_prefer_ceil"}
    centres = mode == "cubic" or (mode == "linear" and not from_edge)
    return {
        "mode": mode,
        "coordinate_transformation_mode": "pytorch_half_pixel" if centres else "asymmetric",
        "nearest_mode": "floor",
    }


@lowering(" ".join(f"{name}_interp {name}_interp_v2" for name in _METHODS), "X OutSize SizeTensor Scale -> Out")
def interpolate(g: Writer, op: Op) -> Value:
    x = g.channels_first(op.input(), op.channels_last())
    axes, settings = g.rank(x) - 2, _coordinates(op)
    written = [op.integer(name, -1) for name in ("out_d", "out_h", "out_w")][-axes:]
    given, factors = op.inputs("SizeTensor OutSize"), [number for number in op.numbers("scale", []) if number > 0]
    scales = op.optional("Scale") or (g.constant(factors, DataType.FLOAT) if factors else None)
    if given or scales is None:
        wanted = g.vector(*(given or written))
    else:
        scales = g.expand(g.cast(g.reshape(scales, -1), DataType.FLOAT), axes)
        # Only the second version steps through the input by the scale. The first steps by the sizes that it gives.
        if op.type.endswith("_v2") or (factors and all(float(number).is_integer() for number in factors)):
            result = g("Resize", x, None, g("Concat", [1.0, 1.0], scales, axis=0), **settings)
            return g.channels_back(g.shaped(result, [*g.sizes(x)[:2], *[None] * axes]), op.channels_last())
        wanted = g.vector(g("Mul", g.cast(g.shape(x, 2), DataType.FLOAT), scales))
    if settings["mode"] == "cubic" and 1 in g.entries(wanted) and not op.flag("align_corners", True):
        raise Unusable("bicubic interpolation to a size of 1 is not supported")
    shape = g.vector(g.shape(x, 0, 2), wanted)
    return g.channels_back(
        g.shaped(g("Resize", x, None, None, shape, **settings), g.entries(shape)), op.channels_last()
    )


@lowering("grid_sampler grid_sample", "X Grid -> Output")
def grid_sample(g: Writer, op: Op) -> Value:
    if g.rank(op.input()) != 4:
        raise Unusable("only two-dimensional grids are supported")
    return g(
        "GridSample",
        op.input(),
        op.input("Grid"),
        mode=op.choice("mode", "bilinear", "nearest"),
        padding_mode=op.choice("padding_mode", "zeros", "border", "reflection"),
        align_corners=int(op.flag("align_corners", True)),
    )


@lowering("affine_grid", "Theta OutputShape -> Output")
def affine_grid(g: Writer, op: Op) -> Value:
    theta, shape, corners = op.input("Theta"), op.vector("OutputShape output_shape"), op.flag("align_corners", True)
    if g.count(shape) != 4:
        raise Unusable("only two-dimensional grids are supported")

    def places(size: Value) -> Value:
        doubled = g("Sub", g.affine(g.arange(size), 2, 1), size)
        return g(
            "Div", *(g.cast(value, g.dtype(theta)) for value in (doubled, g("Max", g("Sub", size, int(corners)), 1)))
        )

    height, width = (g("Gather", shape, axis) for axis in (2, 3))
    columns = (places(width), g.unsqueeze(places(height), 1), g.constant(1, g.dtype(theta)))
    grid = g.stack([g.expand(column, height, width) for column in columns], 2)
    return g("MatMul", grid, g.unsqueeze(g.transpose(theta, 0, 2, 1), 1))


def _padded(g: Writer, op: Op, axes: Sequence[int], pairs: Value) -> Value:
    """`pairs` has what goes before and after each of the axes."""
    x, mode = op.input(), _PAD_MODES[op.choice("mode", *_PAD_MODES)]
    places = [2 * axes.index(axis) + end if axis in axes else -1 for end in (0, 1) for axis in range(g.rank(x))]
    pads = g("Gather", g.vector(pairs, 0), places)
    result = g("Pad", x, pads, op.scalar("pad_value value", g.dtype(x), 0), mode=mode)
    return g.shaped(result, [None if axis in axes else size for axis, size in enumerate(g.sizes(x))])


@lowering("pad", "X pad_value -> Out")
def pad(g: Writer, op: Op) -> Value:
    return _padded(g, op, range(g.rank(op.input())), op.vector("paddings"))


@lowering("pad2d pad3d", "X Paddings -> Out")
def pad_image(g: Writer, op: Op) -> Value:
    first = 1 if op.channels_last() else 2
    axes = (first, first + 1) if op.type == "pad2d" else (first + 2, first + 1, first)
    return _padded(g, op, axes, op.vector("Paddings paddings"))


@lowering("pixel_shuffle")
def pixel_shuffle(g: Writer, op: Op) -> Value:
    x = g.channels_first(op.input(), op.channels_last())
    return g.channels_back(
        g("DepthToSpace", x, blocksize=op.integer("upscale_factor", 1), mode="CRD"), op.channels_last()
    )


@lowering("pixel_unshuffle")
def pixel_unshuffle(g: Writer, op: Op) -> Value:
    x, factor = g.channels_first(op.input(), op.channels_last()), op.integer("downscale_factor", 1)
    blocks = g("SpaceToDepth", x, blocksize=factor)
    return g.channels_back(_shuffled(g, blocks, factor * factor), op.channels_last())


def _shuffled(g: Writer, x: Value, groups: int) -> Value:
    grouped = g.reshape(x, 0, groups, g("Div", g.size(x, 1), groups), -1)
    return g.reshape(g.transpose(grouped, 0, 2, 1, 3), g.shape(x))


@lowering("shuffle_channel channel_shuffle")
def shuffle_channels(g: Writer, op: Op) -> Value:
    x = g.channels_first(op.input(), op.channels_last())
    return g.channels_back(_shuffled(g, x, op.integer("group groups", 1)), op.channels_last())


@lowering("temporal_shift")
def temporal_shift(g: Writer, op: Op) -> Value:
    """One share of the channels comes from the frame before, and another from the frame after."""
    x, frames = g.channels_first(op.input(), op.channels_last()), op.integer("seg_num")
    share = g.fixed_size(x, 1) * op.real("shift_ratio", 0.25)
    clips = g("Pad", g.reshape(x, -1, frames, g.shape(x, 1)), [0, 1, 0, 0, 0] * 2)
    bounds = ((0, 0, int(share)), (2, int(share), int(2 * share)), (1, int(2 * share), END))
    parts = [g.slice(g.slice(clips, 2, low, high), 1, first, first + frames) for first, low, high in bounds]
    return g.channels_back(g.reshape(g("Concat", *parts, axis=2), g.shape(x)), op.channels_last())
