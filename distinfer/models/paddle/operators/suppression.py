"""Non-maximum suppression. Boxes are [images, boxes, 4] and scores [images, classes, boxes]."""

import math

from onnx_ir import DataType, Value

from distinfer.models.paddle.lowering import Op, Results, lowering
from distinfer.models.paddle.sequences import offsets_from
from distinfer.models.paddle.source import Unusable
from distinfer.models.paddle.writer import Writer


def _candidates(g: Writer, op: Op, scores: Value) -> Value:
    """The scores, with minus infinity for the background."""
    if g.rank(scores) != 3:
        raise Unusable("scores without an axis of images are not supported")
    if (background := op.integer("background_label", 0)) < 0:
        return scores
    return g("Where", g.unsqueeze(g("Equal", g.arange(g.size(scores, 1)), background), 1), -math.inf, scores)


def _boxes(g: Writer, op: Op) -> Value:
    """Unless they are normalised, a box includes its last pixel."""
    boxes = op.input("BBoxes")
    return boxes if op.flag("normalized", True) else g("Add", boxes, [0, 0, 1, 1])


def _at_most(g: Writer, size: Value, limit: int) -> Value:
    return size if limit < 0 else g("Min", size, limit)


def _best_of_each_image(g: Writer, op: Op, images: Value, scores: Value) -> Value:
    """The positions of those that stay among all images' detections: image by image, the best first."""
    belongs = g("Equal", g.unsqueeze(g.arange(g.size(op.input("BBoxes"), 0)), 1), images)
    # One more column, since TopK takes no empty axis.
    table = g("Pad", g("Where", belongs, scores, -math.inf), [0, 0, 0, 1], g.constant(-math.inf, g.dtype(scores)))
    best, positions = g.top(table, _at_most(g, g.size(table, 1), op.integer("keep_top_k")))
    return g("GatherND", positions, g.nonzero(g("Greater", best, -math.inf)))


def _detections(g: Writer, op: Op, chosen: Value, scores: Value, counts_slot: str) -> Results:
    """`chosen` has each detection's image, class and box."""
    boxes, (images, classes, numbers) = op.input("BBoxes"), g.split(chosen, 1, 3)
    corners = g("GatherND", boxes, g("Concat", images, numbers, axis=1))
    rows = g("Concat", g.cast(classes, g.dtype(boxes)), g.unsqueeze(scores, 1), corners, axis=1)
    counts = g.reduce("ReduceSum", g.cast(g("Equal", images, g.arange(g.size(boxes, 0))), DataType.INT32), 0)
    if counts_slot not in op.outputs:
        g.offsets[rows] = offsets_from(g, counts)
    return rows, g.cast(g("Add", g("Mul", images, g.size(boxes, 1)), numbers), DataType.INT32), counts


@lowering("multiclass_nms multiclass_nms2 multiclass_nms3", "BBoxes Scores RoisNum -> Out Index NmsRoisNum")
def multiclass_nms(g: Writer, op: Op) -> Results:
    scores, overlap = _candidates(g, op, op.input("Scores")), op.real("nms_threshold", 0.3)
    if op.real("nms_eta", 1) < 1 and overlap > 0.5:
        raise Unusable("a threshold that shrinks, with nms_eta below 1, is not supported")
    if (most := op.integer("nms_top_k")) >= 0:
        best, positions = g.top(scores, _at_most(g, g.size(scores, 2), most))
        nothing = g.expand(g.constant(-math.inf, g.dtype(scores)), g.shape(scores))
        scores = g("ScatterElements", nothing, positions, best, axis=2)
    limits = g.vector(_at_most(g, g.size(scores, 2), op.integer("keep_top_k"))), [overlap], [op.real("score_threshold")]
    found = g("NonMaxSuppression", _boxes(g, op), scores, *limits)
    staying = _best_of_each_image(g, op, g("Gather", found, 0, axis=1), g("GatherND", scores, found))
    # Paddle lists an image's detections class by class, as ONNX found them.
    marks = g("ScatterElements", g.expand(0, g.size(found, 0)), staying, g.expand(1, g.size(staying, 0)))
    chosen = g("GatherND", found, g.nonzero(marks))
    return _detections(g, op, chosen, g("GatherND", scores, chosen), "NmsRoisNum")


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
    count = g("Max", _at_most(g, g.reduce("ReduceMax", passing, 0, 1), op.integer("nms_top_k")), 1)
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
    staying = _best_of_each_image(g, op, g("Gather", found, 0, axis=1), g("GatherND", decayed, found))
    places = g("Gather", found, staying)
    chosen = g("Concat", g.slice(places, 1, 0, 2), g.unsqueeze(g("GatherND", numbers, places), 1), axis=1)
    return _detections(g, op, chosen, g("GatherND", decayed, places), "RoisNum")
