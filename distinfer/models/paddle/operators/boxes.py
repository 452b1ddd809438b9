"""Boxes for detection: anchors, decoding, and pooling inside them."""

import math

import numpy as np
from onnx_ir import Value

from distinfer.models.paddle.lowering import Op, Results, lowering
from distinfer.models.paddle.sequences import Sequences
from distinfer.models.paddle.writer import END, Writer


def _cells(g: Writer, x: Value) -> Value:
    """[height, width, 2]: each cell's x and y."""
    height, width = g.size(x, 2), g.size(x, 3)
    lines = (g.arange(width), g.unsqueeze(g.arange(height), 1))
    return g.cast(g.stack([g.expand(line, height, width) for line in lines], 2), g.dtype(x))


def _extent(g: Writer, x: Value) -> Value:
    """Its width and height."""
    return g.cast(g.vector(g.size(x, 3), g.size(x, 2)), g.dtype(x))


@lowering("yolo_box", "X ImgSize -> Boxes Scores")
def yolo_box(g: Writer, op: Op) -> Results:
    x, classes, stretch = op.input(), op.integer("class_num"), op.real("scale_x_y", 1)
    anchors = g.constant(np.reshape(op.numbers("anchors"), (-1, 1, 1, 2)), g.dtype(x))
    count, weight = g.fixed_size(anchors, 0), op.real("iou_aware_factor", 0.5)
    own = g.slice(x, 1, count, END) if op.flag("iou_aware") else x
    fields = g.transpose(g.reshape(own, 0, count, 5 + classes, g.shape(x, 2)), 0, 1, 3, 4, 2)
    shifts, sizes, presence, scores = g.several(4, "Split", fields, [2, 2, 1, classes], axis=4)
    presence = g("Sigmoid", presence)
    if op.flag("iou_aware"):
        overlap = g("Sigmoid", g.unsqueeze(g.slice(x, 1, 0, count), 4))
        presence = g("Mul", g("Pow", presence, 1 - weight), g("Pow", overlap, weight))

    image = g.unsqueeze(g.cast(g("Gather", op.input("ImgSize"), [1, 0], axis=1), g.dtype(x)), 1, 2, 3)
    cell = g("Div", image, _extent(g, x))
    centres = g("Mul", g("Add", g.affine(g("Sigmoid", shifts), stretch, (1 - stretch) / 2), _cells(g, x)), cell)
    halves = g("Mul", g("Mul", g("Exp", sizes), g("Div", anchors, 2 * op.integer("downsample_ratio", 32))), cell)
    low, high = g("Sub", centres, halves), g("Add", centres, halves)
    if op.flag("clip_bbox", True):
        low, high = g("Max", low, 0), g("Min", high, g("Sub", image, 1))
    is_absent = g("Less", presence, op.real("conf_thresh", 0.01))
    results = (g("Concat", low, high, axis=4), 4), (g("Mul", presence, g("Sigmoid", scores)), classes)
    return tuple(g.reshape(g("Where", is_absent, 0, value), 0, -1, width) for value, width in results)


def _prior_sizes(op: Op) -> list[tuple[float, float]]:
    ratios, flips = [1.0], op.flag("flip", True)
    for ratio in op.numbers("aspect_ratios", []):
        if all(abs(ratio - earlier) >= 1e-6 for earlier in ratios):
            ratios += [ratio, 1 / ratio] if flips else [ratio]
    sizes, greatest, square_second = [], op.numbers("max_sizes", []), op.flag("min_max_aspect_ratios_order")
    for number, least in enumerate(op.numbers("min_sizes")):
        own = [(least * math.sqrt(ratio), least / math.sqrt(ratio)) for ratio in ratios]
        if greatest:
            side = math.sqrt(least * greatest[number])
            own.insert(1 if square_second else len(own), (side, side))
        sizes += own
    return sizes


@lowering("prior_box", "Input Image -> Boxes Variances")
def prior_box(g: Writer, op: Op) -> Results:
    x, image, steps = op.input("Input"), _extent(g, op.input("Image")), [op.real("step_w", 0), op.real("step_h", 0)]
    step = g.constant(steps, g.dtype(x)) if all(steps) else g("Div", image, _extent(g, x))
    centres = g.unsqueeze(g("Mul", g("Add", _cells(g, x), op.real("offset", 0.5)), step), 2)
    halves = g("Div", g.constant(_prior_sizes(op), g.dtype(x)), 2)
    boxes = g("Concat", *(g("Div", g(side, centres, halves), image) for side in ("Sub", "Add")), axis=3)
    variances = g.expand(g.constant(op.numbers("variances"), g.dtype(x)), g.shape(boxes))
    return g("Clip", boxes, 0, 1) if op.flag("clip", True) else boxes, variances


@lowering("box_coder", "PriorBox PriorBoxVar TargetBox -> OutputBox")
def box_coder(g: Writer, op: Op) -> Value:
    target, axis, pixel = op.input("TargetBox"), op.choice("axis", 0, 1), int(not op.flag("box_normalized", True))
    encodes = op.choice("code_type", "encode_center_size", "decode_center_size") == "encode_center_size"
    written = g.constant([op.numbers("variance", []) or [1] * 4], g.dtype(target))
    given = op.input("PriorBox"), op.optional("PriorBoxVar") or written
    prior, variances = (g.unsqueeze(value, 0 if encodes else axis) for value in given)
    (centres, sizes), (of_centres, of_sizes) = centres_and_sizes(g, prior, pixel), g.split(variances, 2, 2)
    first, second = g.split(g.unsqueeze(target, 1) if encodes else target, 2, 2)
    if encodes:
        shifts = g("Div", g("Sub", g("Div", g("Add", first, second), 2), centres), sizes)
        growth = g("Log", g("Abs", g("Div", g.affine(g("Sub", second, first), 1, pixel), sizes)))
        return g("Concat", g("Div", shifts, of_centres), g("Div", growth, of_sizes), axis=2)
    return decoded(g, centres, sizes, g("Mul", first, of_centres), g("Mul", second, of_sizes), pixel)


def centres_and_sizes(g: Writer, boxes: Value, pixel: int) -> tuple[Value, Value]:
    """`pixel` is 1 where a box includes its last pixel."""
    low, high = g.split(boxes, -1, 2)
    sizes = g.affine(g("Sub", high, low), 1, pixel)
    return g("Add", low, g("Div", sizes, 2)), sizes


def decoded(g: Writer, centres: Value, sizes: Value, shifts: Value, growth: Value, pixel: int) -> Value:
    centres, halves = g("Add", g("Mul", shifts, sizes), centres), g("Div", g("Mul", g("Exp", growth), sizes), 2)
    return g("Concat", g("Sub", centres, halves), g.affine(g("Add", centres, halves), 1, -pixel), axis=-1)


@lowering("roi_align", "X ROIs RoisNum -> Out")
def roi_align(g: Writer, op: Op) -> Value:
    images = Sequences.counted(g, boxes := op.input("ROIs"), op.optional("RoisNum"))
    return g(
        "RoiAlign",
        op.input(),
        boxes,
        images.owners(),
        output_height=op.integer("pooled_height", 1),
        output_width=op.integer("pooled_width", 1),
        spatial_scale=op.real("spatial_scale", 1),
        sampling_ratio=max(op.integer("sampling_ratio", -1), 0),
        coordinate_transformation_mode="half_pixel" if op.flag("aligned") else "output_half_pixel",
    )
