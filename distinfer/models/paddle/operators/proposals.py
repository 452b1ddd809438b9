"""The regions that the first stage of a two-stage detector proposes."""

import math

from onnx_ir import DataType

from distinfer.models.paddle.lowering import Op, Results, lowering
from distinfer.models.paddle.operators.boxes import centres_and_sizes, decoded
from distinfer.models.paddle.operators.suppression import at_most, counts_by_image, suppressed, with_last_pixel
from distinfer.models.paddle.sequences import Sequences, count_as_sequences, offsets_from
from distinfer.models.paddle.source import Unusable
from distinfer.models.paddle.writer import Writer

_MOST_GROWTH = math.log(1000 / 16)
_LOWEST = -3e38


@lowering(
    "generate_proposals_v2 generate_proposals",
    "Scores BboxDeltas ImShape Anchors Variances -> RpnRois RpnRoiProbs RpnRoisNum",
)
def generate_proposals(g: Writer, op: Op) -> Results:
    pixel, overlap = int(op.flag("pixel_offset", True)), op.real("nms_thresh")
    before, after = (op.integer(f"{when}_nms_topN {when}_nms_top_n") or -1 for when in ("pre", "post"))
    if overlap <= 0:
        raise Unusable("proposals without suppression are not supported")
    scores = g.reshape(g.transpose(op.input("Scores"), 0, 2, 3, 1), 0, -1)
    scores, best = g.top(scores, at_most(g, g.size(scores, 1), before))
    anchors, variances = (g("Gather", g.reshape(op.input(slot), -1, 4), best) for slot in ("Anchors", "Variances"))
    deltas = g.reshape(g.transpose(op.input("BboxDeltas"), 0, 2, 3, 1), 0, -1, 4)
    shifts, growth = g.split(g("Mul", g("GatherND", deltas, g.unsqueeze(best, 2), batch_dims=1), variances), 2, 2)
    boxes = decoded(g, *centres_and_sizes(g, anchors, pixel), shifts, g("Min", growth, _MOST_GROWTH), pixel)
    limits = g.affine(g.unsqueeze(g("Gather", op.input("ImShape"), [1, 0, 1, 0], axis=1), 1), 1, -pixel)
    boxes = g("Max", g("Min", boxes, limits), 0)

    shortest = g.reduce("ReduceMin", centres_and_sizes(g, boxes, pixel)[1], 2)
    scores = g("Where", g("Less", shortest, max(op.real("min_size"), 1)), -math.inf, scores)
    # An image that has no region gets one of zeros.
    spare = g("Where", g("Less", g.reduce("ReduceMax", scores, 1, keep=True), _LOWEST), 0.0, -math.inf)
    scores, boxes = g.unsqueeze(g("Concat", scores, spare, axis=1), 1), g("Pad", boxes, [0, 0, 0, 0, 1, 0])
    found = suppressed(g, with_last_pixel(g, boxes, bool(pixel)), scores, after, overlap, _LOWEST, op.real("eta", 1))
    regions = g("GatherND", boxes, g("Gather", found, [0, 2], axis=1))
    counts = counts_by_image(g, g("Gather", found, 0, axis=1), g.size(boxes, 0))
    count_as_sequences(g, regions, counts, is_lod="RpnRoisNum" not in op.outputs)
    return regions, g.unsqueeze(g("GatherND", scores, found), 1), counts


@lowering("distribute_fpn_proposals", "FpnRois RoisNum -> MultiFpnRois MultiLevelRoIsNum RestoreIndex")
def distribute_proposals(g: Writer, op: Op) -> Results:
    """Gives each region to the level of the feature pyramid that suits its size."""
    regions, lowest, highest = op.input("FpnRois"), op.integer("min_level"), op.integer("max_level")
    if highest - lowest + 1 != len(op.outputs["MultiFpnRois"]):
        raise Unusable("it does not have one result for each level")
    images = Sequences.counted(g, regions, op.optional("RoisNum"))
    sizes = g("Max", centres_and_sizes(g, regions, int(op.flag("pixel_offset", True)))[1], 0)
    side = g("Sqrt", g("Mul", *(g("Gather", sizes, axis, axis=1) for axis in (0, 1))))
    octaves = g("Div", g("Log", g("Add", g("Div", side, op.real("refer_scale")), 1e-6)), math.log(2))
    levels = g("Clip", g("Floor", g("Add", octaves, op.real("refer_level"))), lowest, highest)
    members = [g.squeeze(g.nonzero(g("Equal", levels, level)), 1) for level in range(lowest, highest + 1)]
    counts = [counts_by_image(g, g("Gather", images.owners(), own), g.size(images.lengths, 0)) for own in members]
    parts, numbers = [g("Gather", regions, own) for own in members], g.arange(g.size(regions, 0))
    g.offsets |= {part: offsets_from(g, own) for part, own in zip(parts, counts, strict=True)}
    back = g("ScatterElements", numbers, g("Concat", *members, axis=0), numbers)
    return parts, counts, g.unsqueeze(g.cast(back, DataType.INT32), 1)
