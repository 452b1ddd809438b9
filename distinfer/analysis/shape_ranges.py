"""The ranges of shapes that tensors take over the batches that will come."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import mode
from typing import Any

import numpy as np
import onnx_ir as ir

from distinfer.analysis.observer import Arrays, Batch, Example, Observer
from distinfer.errors import Refused, suggest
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


def require_fitting(ranges: Profile, axes: Mapping[str, int | None]) -> None:
    """`axes` has the count of each input's axes, where that is known."""
    if ranges.keys().isdisjoint(axes):
        raise Refused(f"no input of the model has a range; {suggest(next(iter(ranges)), axes)}", ("shapes",))
    for name in ranges.keys() & axes.keys():
        if axes[name] not in (None, given := len(ranges[name].shape.low)):
            is_packed = f"{name}.lod" in ranges.keys() - axes.keys()
            advice = "; these ranges are of packed sequences, and a job pads them, so leave 'shapes' out" * is_packed
            raise Refused(f"'{name}' has {axes[name]} axes, not {given}{advice}", ("shapes", name))


def envelope_of(ranges: Profile, batch: Arrays) -> Envelope:
    """From ranges that the user gives, and values that the model is known to take. Inner ranges follow from these."""
    require_fitting(ranges, {name: array.ndim for name, array in batch.items()})

    def corner(pick: str) -> Batch:
        shapes = {name: getattr(ranges[name].shape, pick) for name in ranges.keys() & batch.keys()}
        return Batch({name: np.resize(array, shapes.get(name, array.shape)) for name, array in batch.items()})

    return Envelope(corner("low"), corner("typical"), corner("high"))


def ranges_seen(runs: Iterable[Arrays]) -> Profile:
    """As Paddle has it: each axis on its own, with its commonest size, and the values of short integer tensors."""
    shapes, values = defaultdict[str, list[Shape]](list), defaultdict[str, list[Shape]](list)
    for name, array in (pair for tensors in runs for pair in tensors.items() if isinstance(pair[1], np.ndarray)):
        shapes[name].append(array.shape)
        if array.dtype.kind == "i" and array.ndim <= 1 and 0 < array.size < 8 and np.abs(array).max() < 2**31:
            values[name].append(tuple(array.ravel().tolist()))

    picks: tuple[Any, ...] = (min, mode, max)

    def over(seen: list[Shape]) -> Range | None:
        if len(set(map(len, seen))) != 1:
            return None
        return Range(*(tuple(map(pick, zip(*seen, strict=True))) for pick in picks))

    return {name: TensorRange(own, over(values[name])) for name, seen in shapes.items() if (own := over(seen))}


def input_profile(envelope: Envelope) -> Profile:
    return {
        name: TensorRange(_range([corner.shapes[name] for corner in envelope.corners])) for name in envelope.low.row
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
