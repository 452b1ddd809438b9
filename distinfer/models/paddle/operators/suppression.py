"""Non-maximum suppression. Boxes are [images, boxes, 4] and scores [images, classes, boxes]."""

import math

from onnx_ir import DataType, Value

from distinfer.models.paddle.lowering import Op, Results, lowering
from distinfer.models.paddle.sequences import Sequences, count_as_sequences
from distinfer.models.paddle.source import Unusable
from distinfer.models.paddle.writer import Writer


def _candidates(g: Writer, op: Op, scores: Value) -> Value:
    """The scores, with minus infinity for the background."""
    if (background := op.integer("background_label", 0)) < 0:
        return scores
    return g("Where", g.unsqueeze(g("Equal", g.arange(g.size(scores, 1)), background), 1), -math.inf, scores)


def suppressed(g: Writer, boxes: Value, scores: Value, most: int, overlap: float, least: float, eta: float) -> Value:
    """The image, class and number of each box that stays: class by class, the best first."""
    if eta < 1 and overlap > 0.5:
        raise Unusable("a threshold that shrinks, with an eta below 1, is not supported")
    return g("NonMaxSuppression", boxes, scores, g.vector(at_most(g, g.size(scores, 2), most)), [overlap], [least])


def with_last_pixel(g: Writer, boxes: Value, includes_it: bool) -> Value:
    return g("Add", boxes, [0, 0, 1, 1]) if includes_it else boxes


def counts_by_image(g: Writer, images: Value, count: Value) -> Value:
    return g.reduce("ReduceSum", g.cast(g("Equal", g.reshape(images, -1, 1), g.arange(count)), DataType.INT32), 0)


def at_most(g: Writer, size: Value, limit: int) -> Value:
    return size if limit < 0 else g("Min", size, limit)


def _best_of_each_image(g: Writer, op: Op, found: Value, all_scores: Value) -> Value:
    """The positions in `found` of the detections that stay: image by image, the best first."""
    belongs = g("Equal", g.unsqueeze(g.arange(g.size(all_scores, 0)), 1), g("Gather", found, 0, axis=1))
    scores, nothing = g("GatherND", all_scores, found), g.constant(-math.inf, g.dtype(all_scores))
    # One more column, since TopK takes no empty axis.
    table = g("Pad", g("Where", belongs, scores, nothing), [0, 0, 0, 1], nothing)
    best, positions = g.top(table, at_most(g, g.size(table, 1), op.integer("keep_top_k")))
    return g("GatherND", positions, g.nonzero(g("Greater", best, nothing)))


def _detections(g: Writer, op: Op, boxes: Value, chosen: Value, scores: Value) -> tuple[Value, Value, Value]:
    """`chosen` has each detection's image, class and box. `boxes` may have an axis of classes."""
    images, classes, numbers = g.split(chosen, 1, 3)
    corners = g("GatherND", boxes, chosen if g.rank(boxes) == 4 else g("Concat", images, numbers, axis=1))
    rows = g("Concat", g.cast(classes, g.dtype(boxes)), g.unsqueeze(scores, 1), corners, axis=1)
    counts = counts_by_image(g, images, g.size(boxes, 0))
    count_as_sequences(g, rows, counts, is_lod=op.outputs.keys().isdisjoint(("RoisNum", "NmsRoisNum")))
    return rows, g.cast(g("Add", g("Mul", images, g.size(boxes, 1)), numbers), DataType.INT32), counts


def _greedy(g: Writer, op: Op, boxes: Value, scores: Value) -> Value:
    if (most := op.integer("nms_top_k")) >= 0:
        best, positions = g.top(scores, at_most(g, g.size(scores, 2), most))
        nothing = g.expand(g.constant(-math.inf, g.dtype(scores)), g.shape(scores))
        scores = g("ScatterElements", nothing, positions, best, axis=2)
    limits = op.real("nms_threshold", 0.3), op.real("score_threshold"), op.real("nms_eta", 1)
    boxes = with_last_pixel(g, boxes, not op.flag("normalized", True))
    return suppressed(g, boxes, scores, op.integer("keep_top_k"), *limits)


@lowering("multiclass_nms multiclass_nms2 multiclass_nms3", "BBoxes Scores RoisNum -> Out Index NmsRoisNum")
def multiclass_nms(g: Writer, op: Op) -> Results:
    if g.rank(op.input("Scores")) == 2:
        return _among_regions(g, op)
    boxes, scores = op.input("BBoxes"), _candidates(g, op, op.input("Scores"))
    staying = _best_of_each_image(g, op, found := _greedy(g, op, boxes, scores), scores)
    # Paddle lists an image's detections class by class, as they were found.
    marks = g("ScatterElements", g.expand(0, g.size(found, 0)), staying, g.expand(1, g.size(staying, 0)))
    chosen = g("GatherND", found, g.nonzero(marks))
    return _detections(g, op, boxes, chosen, g("GatherND", scores, chosen))


def _among_regions(g: Writer, op: Op) -> Results:
    """Scores are [regions of all images, classes], and a region has a box for each class."""
    regions = Sequences.counted(g, op.input("BBoxes"), op.optional("RoisNum"))
    scores = _candidates(g, op, g.transpose(regions.pad(op.input("Scores"), -math.inf), 0, 2, 1))
    boxes, classes = g.transpose(regions.pad(op.input("BBoxes")), 0, 2, 1, 3), g.size(scores, 1)
    # Each class of each image counts as an image with one class.
    apart = _greedy(g, op, g.reshape(boxes, -1, g.shape(boxes, 2)), g.reshape(scores, -1, 1, g.size(scores, 2)))
    pairs, _, numbers = g.split(apart, 1, 3)
    found = g("Concat", g("Div", pairs, classes), g("Mod", pairs, classes), numbers, axis=1)
    staying = g("Gather", found, _best_of_each_image(g, op, found, scores))
    chosen = g.nonzero(g("ScatterND", g.expand(0, g.shape(scores)), staying, g.expand(1, g.size(staying, 0))))
    rows, _, counts = _detections(g, op, boxes, chosen, g("GatherND", scores, chosen))
    images, labels, numbers = g.split(chosen, 1, 3)
    places = g("Add", g("Mul", g("Add", g("Gather", regions.offsets, images), numbers), classes), labels)
    return rows, g.cast(places, DataType.INT32), counts


def _overlaps(g: Writer, boxes: Value, pixel: int) -> Value:
    """Intersection over union between all boxes along the last axis but one."""
    low, high = g.split(boxes, -1, 2)

    def paired(op_type: str, x: Value) -> Value:
        return g(op_type, g.unsqueeze(x, -2), g.unsqueeze(x, -3))

    def area(sides: Value) -> Value:
        sizes = g("Where", g("Less", sides, 0), 0, g.affine(sides, 1, pixel))
        return g.reduce("ReduceProd", sizes, -1, keep=True)

    shared = area(g("Sub", paired("Min", high), paired("Max", low)))
    union = g("Sub", paired("Add", area(g("Sub", high, low))), shared)
    return g.squeeze(g("Div", shared, g("Max", union, 1e-30)), -1)


@lowering("matrix_nms", "BBoxes Scores -> Out Index RoisNum")
def matrix_nms(g: Writer, op: Op) -> Results:
    """Each score decays by its box's overlap with better ones, less what those have decayed themselves."""
    scores, least = _candidates(g, op, op.input("Scores")), op.real("score_threshold")
    passing = g.reduce("ReduceSum", g.cast(g("Greater", scores, least), DataType.INT64), 2)
    count = g("Max", at_most(g, g.reduce("ReduceMax", passing, 0, 1), op.integer("nms_top_k")), 1)
    best, numbers = g.top(scores, count)
    boxes = g("GatherND", op.input("BBoxes"), g.unsqueeze(numbers, 3), batch_dims=1)
    overlaps = g("Trilu", _overlaps(g, boxes, int(not op.flag("normalized", True))), -1, upper=0)
    worst, sigma = g.unsqueeze(g.reduce("ReduceMax", overlaps, 3), 2), op.real("gaussian_sigma", 2)
    if op.flag("use_gaussian"):
        decay = g("Exp", g("Mul", g("Sub", g("Mul", worst, worst), g("Mul", overlaps, overlaps)), sigma))
    else:
        decay = g("Div", g("Sub", 1, overlaps), g("Max", g("Sub", 1, worst), 1e-30))
    decayed = g("Mul", best, g("Min", g.reduce("ReduceMin", decay, 3), 1))
    found = g.nonzero(g("And", g("Greater", best, least), g("Greater", decayed, op.real("post_threshold", 0))))
    places = g("Gather", found, _best_of_each_image(g, op, found, decayed))
    chosen = g("Concat", g.slice(places, 1, 0, 2), g.unsqueeze(g("GatherND", numbers, places), 1), axis=1)
    return _detections(g, op, op.input("BBoxes"), chosen, g("GatherND", decayed, places))
