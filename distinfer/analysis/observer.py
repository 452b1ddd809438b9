"""Runs the ranks' programs on the CPU, on examples made of the job's own rows, to see the size of every tensor."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from distinfer.program.graph import Builder, Program, name_of, spec_of
from distinfer.program.merging import merge, merged_name
from distinfer.program.plan import Shape
from distinfer.program.rings import Rings

Arrays = dict[str, NDArray[Any]]
# Opens a program on the CPU, and gives a function from its inputs to its outputs.
Evaluate = Callable[[Program], Callable[[Arrays], Arrays]]
_MOST_DIMENSIONS = 8


@dataclass(frozen=True, eq=False)
class Example:
    """A batch of `rows` copies of one row."""

    row: Arrays
    rows: int

    def batch(self, rows: int) -> Arrays:
        return {name: np.repeat(array[np.newaxis], rows, axis=0) for name, array in self.row.items()}

    @property
    def shapes(self) -> dict[str, Shape]:
        return {name: (self.rows, *array.shape) for name, array in self.row.items()}


@dataclass(frozen=True, eq=False)
class Batch(Example):
    """A batch as it is given, whose inputs need share no axis. `row` holds all of it."""

    rows: int = 0

    def batch(self, rows: int) -> Arrays:
        return self.row

    @property
    def shapes(self) -> dict[str, Shape]:
        return {name: array.shape for name, array in self.row.items()}


@dataclass(frozen=True)
class Seen:
    shape: Shape
    dtype: np.dtype[Any]
    values: Shape | None  # of a tensor that may itself be a shape


class Observer:
    """A large batch would be slow on a CPU. Sizes are linear in the rows, so two small batches tell of it."""

    def __init__(self, programs: Sequence[Program], rings: Rings, evaluate: Evaluate, fewest_rows: int) -> None:
        self._programs, self._rings, self._evaluate, self._fewest = programs, rings, evaluate, fewest_rows
        self._look = functools.cache(self._look_anew)

    def sizes(self, example: Example, rank: int) -> Callable[[ir.Value], Seen | None]:
        """For the program of `rank`. A value that is no tensor gives None."""
        first = self._look(example, self._fewest)
        second = self._look(example, self._fewest + 1) if example.rows > self._fewest else first

        def extended(small: Shape, larger: Shape) -> Shape:
            return tuple(a + (b - a) * (example.rows - self._fewest) for a, b in zip(small, larger, strict=True))

        def seen(value: ir.Value) -> Seen | None:
            if (weight := value.const_value) is not None:
                return Seen(tuple(weight.shape.numpy()), weight.dtype.numpy(), None)
            name = name_of(value) if value.is_graph_input() else merged_name(rank, name_of(value))
            if (a := first.get(name)) is None or (b := second.get(name)) is None:
                return None
            is_shape = a.values is not None and b.values is not None and a.shape == b.shape
            values = extended(a.values or (), b.values or ()) if is_shape else None
            return Seen(extended(a.shape, b.shape) if len(a.shape) == len(b.shape) else b.shape, a.dtype, values)

        return seen

    @functools.cached_property
    def _opened(self) -> tuple[Callable[[Arrays], Arrays], dict[str, ir.Value]]:
        """Most tensors give only their shape, so that a large model's are never in memory together."""
        program = merge(self._programs, self._rings)
        build, by_output = Builder(program, "observe"), {}
        program.graph.outputs.clear()
        for value in [value for node in program.graph for value in node.outputs if value.name]:
            spec = spec_of(value)
            if spec.is_tensor:
                whole = spec.dtype is None or (spec.dtype.startswith("int") and len(spec.shape or ()) <= 1)
                program.graph.outputs.append(output := value if whole else build("Shape", value))
                by_output[name_of(output)] = value
        return self._evaluate(program), by_output

    def _look_anew(self, example: Example, rows: int) -> dict[str, Seen]:
        run, by_output = self._opened
        inputs = example.batch(rows)
        found = {name: _seen(array) for name, array in inputs.items()}
        for name, result in run(inputs).items():
            value = by_output[name]
            if value.name != name and value.dtype:
                found[name_of(value)] = Seen(tuple(result.tolist()), value.dtype.numpy(), None)
            elif isinstance(result, np.ndarray):
                found[name] = _seen(result)
        return found


def _seen(array: NDArray[Any]) -> Seen:
    may_be_a_shape = array.dtype.kind == "i" and array.ndim <= 1 and array.size <= _MOST_DIMENSIONS
    return Seen(array.shape, array.dtype, tuple(array.ravel().tolist()) if may_be_a_shape else None)
