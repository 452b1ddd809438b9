"""The ranges of shapes that tensors take over the batches that will come."""

from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from distinfer.analysis.observer import Example, Observer
from distinfer.program.graph import name_of
from distinfer.program.plan import Profile, Range, Shape, TensorRange


@dataclass(frozen=True)
class Envelope:
    """The smallest, a typical and the largest batch of one family."""

    low: Example
    typical: Example
    high: Example

    @property
    def corners(self) -> tuple[Example, Example, Example]:
        return self.low, self.typical, self.high


@dataclass(frozen=True)
class Workload:
    """`typical` decides how stages are balanced, and `largest` how much memory they need."""

    envelopes: Sequence[Envelope]
    typical: Example
    largest: Example


def input_profile(envelope: Envelope) -> Profile:
    return {
        name: TensorRange(_range([(corner.rows, *corner.row[name].shape) for corner in envelope.corners]))
        for name in envelope.low.row
    }


def profile_of(values: Sequence[ir.Value], envelope: Envelope, observer: Observer, rank: int) -> Profile:
    """Runs nothing where the values are all inputs of the model."""
    inputs = input_profile(envelope)
    inner = [value for value in values if not value.is_graph_input()]
    corners = [observer.sizes(corner, rank) for corner in envelope.corners] if inner else []
    profile = {name_of(value): inputs[name_of(value)] for value in values if value.is_graph_input()}
    for value in inner:
        seen = [found for sizes in corners if (found := sizes(value))]
        shapes, contents = _range([s.shape for s in seen]), [s.values for s in seen if s.values is not None]
        is_shape = len(contents) == len(seen) and shapes.low == shapes.high
        profile[name_of(value)] = TensorRange(shapes, _range(contents) if is_shape else None)
    return profile


def _range(corners: list[Shape]) -> Range:
    return Range(corners[1], corners[1], corners[1]).widened(corners[0]).widened(corners[2])
