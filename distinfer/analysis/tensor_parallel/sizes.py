"""What is known about sizes: those seen on a few batches, and which of them hold for every batch."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from distinfer.analysis.tensor_parallel.structure import is_weight, operator
from distinfer.program.graph import Program, name_of
from distinfer.program.plan import Shape

# Runs the unsharded program on a few small batches, and returns these tensors by name for each.
Probe = Callable[[Sequence[ir.Value]], list[dict[str, NDArray[Any]]]]


class LeftWhole(Exception):
    """Why a block cannot be sharded."""


class Sizes:
    """Goes by name, so it also answers for clones of the program."""

    def __init__(self, program: Program, nodes: Iterable[ir.Node], probe: Probe) -> None:
        inputs = [value for value in program.graph.inputs if isinstance(value.type, ir.TensorType)]
        wanted = list(inputs)
        for node in nodes:
            wanted += filter(None, (*node.inputs, *node.outputs))
        for target in list(filter(None, map(_target_of, wanted))):
            wanted += [target, *_pieces(target)]
        values = [value for value in dict.fromkeys(wanted) if value.name and not _needs_no_probe(value)]
        batches = probe(values)
        names = [name_of(value) for value in values]
        self._batches = len(batches)
        self._shapes = {name: [batch[name].shape for batch in batches] for name in names}
        self._dtypes = {name: ir.DataType.from_numpy(batches[0][name].dtype) for name in names}
        self._vectors = {
            name: [batch[name].tolist() for batch in batches] for name in names if _is_sizes(batches[0][name])
        }
        self._every_axis_varied = all(
            (isinstance(size, int) and size > 0) or len({shape[axis] for shape in self._shapes[name_of(value)]}) > 1
            for value in inputs
            for axis, size in enumerate(value.shape or [None] * self.rank(value))
        )

    def shapes(self, value: ir.Value) -> list[Shape]:
        """One for each batch."""
        if _needs_no_probe(value):
            shape = value.shape if value.const_value is None else value.const_value.shape
            assert shape is not None
            return [tuple(shape.numpy())] * self._batches
        shapes = self._shapes[name_of(value)]
        if len(set(map(len, shapes))) > 1:
            raise LeftWhole("the number of axes of a tensor depends on the batch")
        return shapes

    def rank(self, value: ir.Value) -> int:
        return len(self.shapes(value)[0])

    def along(self, value: ir.Value, axis: int) -> set[int]:
        return {shape[axis] for shape in self.shapes(value)}

    def entries(self, vector: ir.Value, index: int) -> set[int]:
        if vector.const_value is not None:
            return {int(vector.const_value.numpy()[index])}
        return {seen[index] for seen in self._vectors[name_of(vector)]}

    def is_fixed(self, value: ir.Value, axis: int) -> bool:
        """Equal sizes in all batches prove nothing, unless the batches differed along every free axis."""
        if len(self.along(value, axis)) > 1:
            return False
        if self._every_axis_varied or (value.shape is not None and isinstance(value.shape[axis], int)):
            return True
        if (target := _target_of(value)) is None:
            return False
        index = max(self.along(target, 0)) + range(-self.rank(value), 0)[axis]
        found = self.constant_piece(target, index) if index >= 0 else None
        return found is not None and min(self.entries(_pieces(target)[found[0]], found[1])) > 1

    def constant_piece(self, vector: ir.Value, index: int) -> tuple[int, int] | None:
        """If a constant gives this entry of a concatenated vector: which piece it is, and the index in that piece."""
        for position, piece in enumerate(_pieces(vector)):
            length = max(self.along(piece, 0))
            if index < length:
                return None if piece.const_value is None else (position, index)
            index -= length
        return None

    def declare(self, value: ir.Value) -> None:
        """Fills in the type and the number of axes where inference did not find them."""
        value.type = value.type or ir.TensorType(self._dtypes[name_of(value)])
        if value.shape is None:
            value.shape = ir.Shape([None] * self.rank(value))


def _needs_no_probe(value: ir.Value) -> bool:
    """Constants, and weights, which may be far larger than any batch."""
    is_static = value.shape is not None and value.shape.is_static()
    return value.const_value is not None or (is_static and value.dtype != ir.DataType.INT64 and is_weight(value))


def _target_of(value: ir.Value) -> ir.Value | None:
    source = value.producer()
    return source.inputs[1] if source is not None and operator(source) in ("Reshape", "Expand") else None


def _pieces(vector: ir.Value) -> list[ir.Value]:
    source = vector.producer()
    return list(filter(None, source.inputs)) if source is not None and operator(source) == "Concat" else [vector]


def _is_sizes(array: NDArray[Any]) -> bool:
    return array.ndim == 1 and array.dtype == np.int64
