"""Collects the range of shapes that tensors take, from examples made of the job's own rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from distinfer.program.graph import Program, name_of
from distinfer.program.plan import Profile, Range, Shape, TensorRange

Arrays = dict[str, NDArray[Any]]
# Opens a program on the CPU, and gives a function from its inputs to its outputs.
Evaluate = Callable[[Program], Callable[[Arrays], Arrays]]
_MOST_DIMENSIONS = 8


@dataclass(frozen=True)
class Example:
    """A batch of `rows` copies of one row."""

    row: Arrays
    rows: int

    def batch(self, rows: int) -> Arrays:
        return {name: np.repeat(array[np.newaxis], rows, axis=0) for name, array in self.row.items()}


@dataclass(frozen=True)
class Envelope:
    """The smallest, a typical and the largest batch of one family."""

    low: Example
    typical: Example
    high: Example

    @property
    def corners(self) -> tuple[Example, Example, Example]:
        return self.low, self.typical, self.high


def input_profile(envelope: Envelope) -> Profile:
    return {
        name: TensorRange(_range([(corner.rows, *corner.row[name].shape) for corner in envelope.corners]))
        for name in envelope.low.row
    }


def inner_profiles(
    program: Program, values: Sequence[ir.Value], envelopes: Sequence[Envelope], evaluate: Evaluate
) -> list[Profile]:
    """Runs the program to see tensors inside it, and declares the types and sizes that it finds for them."""
    outputs = list(program.graph.outputs)
    program.graph.outputs[:] = values
    try:
        run = evaluate(program)
    finally:
        program.graph.outputs[:] = outputs

    profiles = []
    for envelope in envelopes:
        # The largest batch would be slow on a CPU. Sizes are linear in the rows, so two small batches give it.
        fewest = envelope.low.rows
        counts = (fewest, min(fewest + 1, envelope.high.rows))
        seen = [[run(corner.batch(count)) for count in counts] for corner in envelope.corners]
        steps = [corner.rows - fewest for corner in envelope.corners]
        profile = {}
        for value in values:
            pairs = [(first[name_of(value)], second[name_of(value)]) for first, second in seen]
            if isinstance(pairs[0][0], np.ndarray):  # else a sequence, which only the CPU takes
                profile[name_of(value)] = _tensor_range(pairs, steps)
                _declare(value, pairs[0][0])
        profiles.append(profile)
    return profiles


def _tensor_range(pairs: list[tuple[NDArray[Any], NDArray[Any]]], steps: list[int]) -> TensorRange:
    def extended(measure: Callable[[NDArray[Any]], Any]) -> Range:
        lines = [(np.array(measure(first), np.int64), np.array(measure(second), np.int64)) for first, second in pairs]
        return _range([tuple((a + (b - a) * step).tolist()) for (a, b), step in zip(lines, steps, strict=True)])

    shapes, example = extended(np.shape), pairs[0][0]
    may_be_a_shape = example.dtype.kind == "i" and example.ndim <= 1 and example.size <= _MOST_DIMENSIONS
    return TensorRange(shapes, extended(np.ravel) if may_be_a_shape and shapes.low == shapes.high else None)


def _range(corners: list[Shape]) -> Range:
    return Range(corners[1], corners[1], corners[1]).widened(corners[0]).widened(corners[2])


def _declare(value: ir.Value, array: NDArray[Any]) -> None:
    if not value.dtype:
        value.type = ir.TensorType(ir.DataType.from_numpy(array.dtype))
    if value.shape is None:
        value.shape = ir.Shape([None] * array.ndim)
