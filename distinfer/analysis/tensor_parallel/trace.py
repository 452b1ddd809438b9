"""The state of one attempt to shard a block.

Each column of the block's first projections gets a label. A split tensor has one split axis, and a label for each
position along it. Operators tie together the labels that must share a rank, so the groups left at the end are the
block's units: heads, groups of heads that share keys, or single features. Whole units are then dealt to the ranks,
and a rank holds just its own positions of every split tensor, in their original order.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import lcm

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from distinfer.analysis.tensor_parallel.rewriter import Owners, Rewriter
from distinfer.analysis.tensor_parallel.sizes import LeftWhole, Sizes
from distinfer.analysis.tensor_parallel.structure import is_weight, operand

Labels = NDArray[np.int64]
Edit = Callable[[Rewriter, Owners], None]


@dataclass(frozen=True)
class Split:
    axis: int  # negative, as broadcasting aligns axes from the last
    labels: Labels
    exact: bool = True  # if not, the labels may repeat along the axis, as when rows and heads share it

    def moved(self, axis: int) -> "Split":
        return replace(self, axis=axis)


class Trace:
    def __init__(self, sizes: Sizes, opset: int, outer_axes_skipped: int) -> None:
        self.sizes, self.opset = sizes, opset
        self.outer_axes_skipped = outer_axes_skipped
        self.splits: dict[ir.Value, Split] = {}
        self.nodes: list[ir.Node] = []
        self.narrowed: list[ir.Value] = []  # computed in full, although each rank needs only a part
        self._edits: list[tuple[Labels, Edit]] = []
        self._ties: list[tuple[Labels, Labels]] = []
        self._label_count = 0

    def new_labels(self, count: int) -> Labels:
        self._label_count += count
        return np.arange(self._label_count - count, self._label_count)

    def tie(self, first: Labels, second: Labels) -> None:
        length = lcm(len(first), len(second))
        self._ties.append((np.resize(first, length), np.resize(second, length)))

    def edit(self, labels: Labels, edit: Edit) -> None:
        """Notes a change to make if the whole block succeeds. It is told which rank owns each of these labels."""
        self._edits.append((labels, edit))

    def mark(self, value: ir.Value, split: Split) -> None:
        if value.is_graph_output():
            raise LeftWhole("a tensor inside is an output of the graph")
        self.splits[value] = split

    def only_first_split(self, node: ir.Node) -> Split:
        if any(value in self.splits for value in node.inputs[1:]):
            raise LeftWhole(f"{node.op_type} takes a split tensor as a parameter")
        return self.splits[operand(node, 0)]

    def first_split(self, node: ir.Node) -> Split:
        return next(self.splits[value] for value in node.inputs if value in self.splits)

    def align(self, node: ir.Node, position: int, split: Split) -> None:
        """Makes an input hold the same positions as `split`, unless it is broadcast along that axis."""
        value = operand(node, position)
        if own := self.splits.get(value):
            if own.axis != split.axis:
                raise LeftWhole(f"the inputs of {node.op_type} are split along different axes")
            self.tie(own.labels, split.labels)
            return
        if self.sizes.rank(value) < -split.axis or (seen := self.sizes.along(value, split.axis)) == {1}:
            return
        if any(size == 0 or size % len(split.labels) for size in seen):
            raise LeftWhole(f"an input of {node.op_type} does not line up with the split axis")
        axis = self.sizes.rank(value) + split.axis
        if not is_weight(value):
            self.narrowed.append(value)
        if is_weight(value) or split.exact or self.sizes.is_fixed(value, axis):
            labels = np.resize(split.labels, max(seen))
            self.edit(labels, lambda rewriter, owners: rewriter.narrow(node, position, axis, owners))
        else:
            self.edit(split.labels, lambda rewriter, owners: rewriter.narrow_repeating(node, position, axis, owners))

    def units(self) -> Labels:
        """The number of the unit that each label belongs to."""
        lowest = np.arange(self._label_count)
        while any((lowest[first] != lowest[second]).any() for first, second in self._ties):
            for first, second in self._ties:
                np.minimum.at(lowest, first, lowest[second])
                np.minimum.at(lowest, second, lowest[first])
        return np.unique(lowest, return_inverse=True)[1]

    def apply(self, rewriter: Rewriter, owner_of_label: Owners) -> None:
        for value, split in self.splits.items():
            rewriter.declare_split(value, split.axis, owner_of_label[split.labels], split.exact)
        for labels, edit in self._edits:
            edit(rewriter, owner_of_label[labels])
