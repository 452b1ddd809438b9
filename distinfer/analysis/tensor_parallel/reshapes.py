"""Follows a split axis through Reshape and Flatten.

Reshaping keeps the order of elements, and so does taking a rank's positions along an axis. So a rank can reshape its
own part, provided that an element's position along one axis of the result still tells which rank has it.
"""

from dataclasses import dataclass
from math import gcd, prod

import numpy as np
import onnx_ir as ir

from distinfer.analysis.tensor_parallel.sizes import LeftWhole, Sizes
from distinfer.analysis.tensor_parallel.structure import operand
from distinfer.analysis.tensor_parallel.trace import Split, Trace
from distinfer.program.plan import Shape


@dataclass(frozen=True)
class _Regrouping:
    """With each label repeated `repeats` times, the labels form an array of shape (outer, length, inner).

    The middle axis of that array runs along `axis` of the result.
    """

    axis: int
    repeats: int
    outer: int
    length: int
    inner: int


def reshape(trace: Trace, node: ir.Node) -> None:
    split, sizes = trace.only_first_split(node), trace.sizes
    source, result = operand(node, 0), node.outputs[0]
    choices = []
    for axis in range(-sizes.rank(result), 0):
        pairs = zip(sizes.shapes(source), sizes.shapes(result), strict=True)
        seen = {_regroup(split, before, after, axis) for before, after in pairs}
        if len(seen) == 1 and (only := seen.pop()):
            choices.append(only)
    # Of several new axes, the last holds the features of one head.
    choices = choices[:-1] or choices
    chosen = choices[min(trace.outer_axes_skipped, len(choices) - 1)] if choices else None
    if chosen is None or not _holds_for_any_batch(sizes, node, split, chosen):
        raise LeftWhole(f"{node.op_type} may mix the split axis with one whose size varies")

    grid = np.repeat(split.labels, chosen.repeats).reshape(chosen.outer, chosen.length, chosen.inner)
    labels = grid[0, :, 0]
    trace.tie(grid.ravel(), np.broadcast_to(labels[:, np.newaxis], grid.shape).ravel())
    exact = sizes.is_fixed(result, chosen.axis) and sizes.along(result, chosen.axis) == {len(labels)}
    trace.mark(result, Split(chosen.axis, labels, exact))
    if node.op_type == "Reshape":
        old, new = sizes.rank(source) + split.axis, sizes.rank(result) + chosen.axis
        # A zero in the target copies the size that the input has at the same place.
        if old != new and any(0 in sizes.entries(operand(node, 1), i) for i in (old, new) if i < sizes.rank(result)):
            raise LeftWhole("Reshape copies a size to or from the split axis")
        trace.edit(labels, lambda rewriter, owners: rewriter.shrink_target(node, chosen.axis, owners))


def _regroup(split: Split, before: Shape, after: Shape, axis: int) -> _Regrouping | None:
    old_stride, stride = prod(_behind(before, split.axis)), prod(_behind(after, axis))
    period, span = old_stride * len(split.labels), stride * after[axis]
    covered = min(period, span)
    if span <= old_stride or covered <= stride or max(period, span) % covered or covered % stride:
        return None
    step = gcd(old_stride, stride)
    return _Regrouping(axis, old_stride // step, period // covered, covered // stride, stride // step)


def _holds_for_any_batch(sizes: Sizes, node: ir.Node, split: Split, chosen: _Regrouping) -> bool:
    """The axes that are cut out of the split one must have fixed sizes, or a length could pass for a head size."""
    source, result = operand(node, 0), node.outputs[0]
    kept = 0
    while -kept - 1 > max(split.axis, chosen.axis) and all(
        before[-kept - 1] == after[-kept - 1]
        for before, after in zip(sizes.shapes(source), sizes.shapes(result), strict=True)
    ):
        kept += 1
    is_fixed = sizes.is_fixed(result, chosen.axis)
    if chosen.outer > 1 and not is_fixed:
        return False
    free = [axis for axis in range(chosen.axis + 1, -kept) if not sizes.is_fixed(result, axis)]
    # As in [rows, tokens, heads, -1], one size follows from the others if the axes in front stay.
    front_stays = sizes.rank(result) + chosen.axis >= sizes.rank(source) + split.axis
    follows = is_fixed and front_stays and sizes.along(result, chosen.axis) == {chosen.length}
    return len(free) <= (1 if follows else 0)


def _behind(shape: Shape, axis: int) -> Shape:
    return shape[len(shape) + axis + 1 :]
