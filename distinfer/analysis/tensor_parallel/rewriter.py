"""Edits one graph that all ranks share, and keeps aside the constants and sizes in which they differ."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from distinfer.analysis.simplify import remove_unused
from distinfer.analysis.tensor_parallel.sizes import Sizes
from distinfer.analysis.tensor_parallel.structure import is_weight, operand, optional_operand
from distinfer.program.collectives import ALL_REDUCE, DOMAIN
from distinfer.program.graph import Builder, Program, name_of, values_by_name
from distinfer.program.inference import infer_shapes

# The rank that holds each position along an axis.
Owners = NDArray[np.int64]


def deal(count: int, ranks: int) -> Owners:
    """Runs whose lengths differ by one at most."""
    return np.arange(count) * ranks // count


class Rewriter:
    def __init__(self, program: Program, sizes: Sizes, ranks: int) -> None:
        self.build, self.ranks = Builder(program, "shard"), ranks
        self._program, self._sizes = program, sizes
        self._constants: dict[str, Sequence[ir.TensorProtocol]] = {}
        self._lengths: dict[str, tuple[int, list[int]]] = {}
        self._slices: dict[tuple[ir.Value, int, bytes], ir.Value] = {}
        # A value, its successor, and the node that leads from one to the other. Swapped last, as sizes go by name.
        self._handovers: list[tuple[ir.Value, ir.Value, ir.Node | None]] = []

    def positions(self, owners: Owners) -> list[NDArray[np.int64]]:
        return [np.flatnonzero(owners == rank) for rank in range(self.ranks)]

    def per_rank(self, tensors: Sequence[ir.TensorProtocol]) -> ir.Value:
        value = self.build.weight(tensors[0])
        self._constants[name_of(value)] = tensors
        return value

    def declare_split(self, value: ir.Value, axis: int, owners: Owners, exact: bool) -> None:
        self._sizes.declare(value)
        assert value.shape is not None
        value.shape = _resized(value.shape, axis, None)
        if exact:
            self._lengths[name_of(value)] = axis, [len(own) for own in self.positions(owners)]

    def narrow(self, node: ir.Node, position: int, axis: int, owners: Owners) -> None:
        """Gives the node only the rank's own positions of a whole input."""
        node.replace_input_with(position, self._own_part(operand(node, position), axis, owners))

    def narrow_repeating(self, node: ir.Node, position: int, axis: int, owners: Owners) -> None:
        """The same where the owners repeat along the axis, as often as its length at run time allows."""
        build, whole = self.build, operand(node, position)
        length = build("Gather", build("Shape", whole), build.constant(axis))
        starts = build("Unsqueeze", build("Range", build.constant(0), length, build.constant(len(owners))), axes=[1])
        places = build("Reshape", build("Add", starts, self._integers(owners, lambda own: own)), build.constant([-1]))
        node.replace_input_with(position, self._gather(whole, places, axis))

    def shrink_target(self, node: ir.Node, axis: int, owners: Owners) -> None:
        """Scales the split axis in the target shape of a Reshape or Expand. The entries -1, 0 and 1 stay."""
        build, target = self.build, operand(node, 1)
        length = max(self._sizes.along(target, 0))
        if found := self._sizes.constant_piece(target, length + axis):
            concat = target.producer()
            pieces = [target] if concat is None else list(filter(None, concat.inputs))
            position, index = found
            constant = pieces[position].const_value
            assert constant is not None
            whole = constant.numpy()
            if whole[index] <= 1:
                return
            is_split = np.arange(len(whole)) == index
            pieces[position] = self._integers(
                owners, lambda own: np.where(is_split, whole * len(own) // len(owners), whole)
            )
            shrunk = pieces[0] if concat is None else build("Concat", *pieces, axis=0)
        else:
            own, whole_count = self._counts(np.arange(length) == length + axis, owners)
            scaled = build("Div", build("Mul", target, own), whole_count)
            shrunk = build("Where", build("Greater", target, build.constant(1)), scaled, target)
        node.replace_input_with(1, shrunk)

    def report_whole_shape(self, node: ir.Node, is_split: NDArray[np.bool_], owners: Owners) -> None:
        """Makes a Shape answer for the whole tensor, so that whatever is computed from it is right for any reader."""
        own, whole = self._counts(is_split, owners)
        self._sizes.declare(node.outputs[0])
        scaled = self.build.node("Mul", node.outputs[0], whole)
        self._handovers.append((node.outputs[0], self.build("Div", scaled.outputs[0], own), scaled))

    def cut(self, node: ir.Node, axis: int, parts: Sequence[range], owners: Owners) -> None:
        """Replaces a Split or Slice along the split axis. Slice takes its bounds as inputs in every opset."""

        def bound(position: int) -> ir.Value:
            return self._integers(owners, lambda own: np.searchsorted(own, [position]))

        for result, part in zip(node.outputs, parts, strict=True):
            own = self.build(
                "Slice", operand(node, 0), bound(part.start), bound(part.stop), self.build.constant([axis])
            )
            self._handovers.append((result, own, None))

    def drop_attributes(self, node: ir.Node, *names: str) -> None:
        for name in names:
            node.attributes.pop(name, None)

    def all_reduce(self, node: ir.Node) -> None:
        """Sums the node's result over the ranks. The bias of a Gemm moves behind the sum, to be added once."""
        build, partial = self.build, node.outputs[0]
        self._sizes.declare(partial)
        assert partial.dtype is not None
        collective = build.node(ALL_REDUCE, partial, domain=DOMAIN)
        total = collective.outputs[0]
        _copy_type(partial, total)
        if (bias := optional_operand(node, 2)) is not None:
            node.resize_inputs(2)
            if (beta := node.attributes.get_float("beta", 1.0)) != 1:
                bias = build("Mul", bias, build.constant(beta, partial.dtype))
            total = build("Add", total, bias)
        self._handovers.append((partial, total, collective))

    def finish(self) -> list[Program]:
        """One program for each rank."""
        for old, new, reader in self._handovers:
            _copy_type(old, new)
            old.replace_all_uses_with(new, replace_graph_outputs=True)
            if reader is not None:
                reader.replace_input_with(0, old)
            old.name, new.name = new.name, old.name
        self._program.opset_imports[DOMAIN] = 1
        self._program.graph.sort()
        remove_unused(self._program)
        return [self._program_of(rank) for rank in range(self.ranks)]

    def _program_of(self, rank: int) -> Program:
        program = self._program.clone()
        for name, value in values_by_name(program).items():
            if name in self._constants:
                tensor = self._constants[name][rank]
                tensor.name = name
                value.const_value, value.shape = tensor, ir.Shape(tensor.shape.numpy())
            elif name in self._lengths and value.shape is not None:
                axis, lengths = self._lengths[name]
                value.shape = _resized(value.shape, axis, lengths[rank])
        infer_shapes(program)
        return program

    def _own_part(self, whole: ir.Value, axis: int, owners: Owners) -> ir.Value:
        key = (whole, axis, owners.tobytes())
        if key in self._slices:
            return self._slices[key]
        source = whole.producer()
        if whole.const_value is not None:
            part = self.per_rank([_lazy_slice(whole.const_value, axis, own) for own in self.positions(owners)])
        elif source is None or not is_weight(whole):
            part = self._gather(whole, self._integers(owners, lambda own: own), axis)
        else:
            if source.op_type == "Transpose":
                axis = (source.attributes.get_ints("perm") or range(len(whole.shape or ()))[::-1])[axis]
            part = self.build(source.op_type, self._own_part(operand(source, 0), axis, owners), **source.attributes)
        self._slices[key] = part
        return part

    def _gather(self, whole: ir.Value, places: ir.Value, axis: int) -> ir.Value:
        self._sizes.declare(whole)
        return self.build("Gather", whole, places, axis=axis)

    def _counts(self, is_split: NDArray[np.bool_], owners: Owners) -> tuple[ir.Value, ir.Value]:
        """Two vectors whose ratio is the rank's share on the split axis, and one elsewhere."""
        own = self._integers(owners, lambda own: np.where(is_split, len(own), 1))
        return own, self.build.constant(np.where(is_split, len(owners), 1))

    def _integers(self, owners: Owners, of_positions: Callable[[NDArray[np.int64]], Any]) -> ir.Value:
        return self.per_rank([ir.Tensor(np.asarray(of_positions(own), np.int64)) for own in self.positions(owners)])


def _lazy_slice(tensor: ir.TensorProtocol, axis: int, positions: NDArray[np.int64]) -> ir.TensorProtocol:
    # Cut when saved, one weight at a time, so that a large model is never in memory twice.
    shape = _resized(ir.Shape(tensor.shape.numpy()), axis, len(positions))
    return ir.LazyTensor(lambda: ir.Tensor(tensor.numpy().take(positions, axis), tensor.dtype), tensor.dtype, shape)


def _resized(shape: ir.Shape, axis: int, size: int | None) -> ir.Shape:
    sizes: list[int | ir.SymbolicDim | None] = list(shape)
    sizes[axis] = size
    return ir.Shape(sizes)


def _copy_type(source: ir.Value, target: ir.Value) -> None:
    assert source.dtype is not None
    assert source.shape is not None
    target.type, target.shape = ir.TensorType(source.dtype), source.shape.copy()
