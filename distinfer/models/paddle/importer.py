"""From a Paddle program and its weights to a program of ours."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType, Value
from onnx_ir.passes import common

from distinfer.errors import Refused, listing
from distinfer.models.paddle.emitter import IR_VERSION, Kind, Size
from distinfer.models.paddle.lowering import Lowering
from distinfer.models.paddle.names import mask_name, offsets_name
from distinfer.models.paddle.scope import OperationFault, Scope
from distinfer.models.paddle.sequences import Sequences, offsets_from
from distinfer.models.paddle.source import Source, Unusable, declared_shape, walk
from distinfer.models.paddle.writer import Writer
from distinfer.program.collectives import is_collective
from distinfer.program.graph import Program

_AT = ("model",)


def require_lowerings(source: Source, table: Mapping[str, Lowering]) -> None:
    if unknown := sorted({operation.type for operation in walk(source.operations)} - table.keys()):
        raise Refused(
            f"the model uses Paddle operators that are not supported: {listing(unknown, len(unknown))}; "
            "model.operators can name a file that lowers them",
            _AT,
        )


def import_program(
    source: Source,
    weights: Mapping[str, np.ndarray],
    table: Mapping[str, Lowering],
    shapes: Mapping[str, Sequence[int]],
    by_rows: bool,
) -> Program:
    """A tensor with LoD is packed, with its offsets beside it, or `by_rows` is padded, with one sequence a row."""
    scope = Scope(source, g := Writer(), table)
    scope.values.update({name: g.weight(array, name) for name, array in weights.items()})
    try:
        for name in source.inputs:
            scope.values[name] = _input(g, source, name, shapes.get(name), by_rows)
        fed_offsets = set(g.offsets.values())
        scope.run(source.operations)
        g.label = "output"
        outputs = {name: scope.read(name) for name in source.outputs}
        fetchable = _pad_sequences(scope) if by_rows else {}
        for name, value in outputs.items():
            g.main.outputs.append(_named(g, fetchable.get(name, value), name))
            offsets = g.offsets.get(value)
            if offsets and not by_rows and offsets not in g.hidden_offsets:
                g.main.outputs.append(_named(g, offsets, offsets_name(name)))
            if offsets and by_rows and offsets not in fed_offsets:
                _take_single_rows(g)
    except (Unusable, OperationFault) as fault:
        raise Refused(f"the Paddle program cannot be imported: {fault}", _AT) from fault.__cause__
    program = ir.Model(g.main, ir_version=IR_VERSION)
    _prune(program, list(fetchable.values()))
    return program


def _input(g: Writer, source: Source, name: str, shape: Sequence[int] | None, by_rows: bool) -> Value:
    declared = source.variables.get(name)
    if declared is None or declared.dtype is None or declared.is_array:
        raise Unusable(f"the input '{name}' is not a tensor of a supported type")
    if declared.lod_levels > 1:
        raise Unusable(f"the input '{name}' has {declared.lod_levels} levels of LoD, and only one is supported")
    if source.inputs.count(name) > 1 or name in source.parameters:
        raise Unusable(f"the input '{name}' is fed twice, or is also a parameter")
    given = declared.shape if shape is None else declared_shape(shape)
    if len(given) != len(declared.shape):
        raise Refused(f"'{name}' has {len(declared.shape)} axes, not {len(given)}", (*_AT, "shapes", name))
    sizes: list[Size] = [f"{name}_axis_{axis}" if size is None else size for axis, size in enumerate(given)]
    if not declared.lod_levels or not sizes:
        return g.input(Kind(declared.dtype, tuple(sizes)), name)
    steps, rows = f"{name}_steps", f"{name}_rows"
    if not by_rows:
        packed = g.input(Kind(declared.dtype, (steps, *sizes[1:])), name)
        g.offsets[packed] = g.input(Kind(DataType.INT64, (f"{name}_offsets",)), offsets_name(name))
        return packed
    g.label = "input"
    padded = g.input(Kind(declared.dtype, (rows, steps, *sizes[1:])), name)
    mask = g.input(Kind(DataType.INT64, (rows, steps)), mask_name(name))
    return Sequences(g, offsets_from(g, g.reduce("ReduceSum", mask, 1))).pack(padded)


def _named(g: Writer, value: Value, name: str) -> Value:
    if value.name == name and not value.is_initializer():
        return value
    for other in (*g.main.inputs, *g.main.initializers.values(), *(v for node in g.main for v in node.outputs)):
        if other.name == name and other.is_graph_input():
            raise Unusable(f"'{name}' is an input, and with other values an output")
        if other.name == name:
            other.name = g.fresh_name()
    (result := g.copy(value)).name = name
    return result


def _pad_sequences(scope: Scope) -> dict[str, Value]:
    """Gives the name of each inner tensor with LoD to its padded form, in which steps of one number are scalars."""
    g, padded = scope.writer, {}
    for name, packed in scope.values.items():
        if packed in g.offsets and packed.name == name:
            rows = Sequences.of(g, packed, Sequences.of(g, packed).longest).pad(packed)
            padded[name] = g.copy(g.squeeze(rows, 2) if g.sizes(packed)[1:] == (1,) else rows)
            packed.name, padded[name].name = g.fresh_name(), name
    return padded


def _take_single_rows(g: Writer) -> None:
    """Where the model itself decides a sequence's length, padding could not be told from its values."""
    for value in g.main.inputs:
        if value.shape and not isinstance(value.shape[0], int):
            value.shape = ir.Shape([1, *value.shape[1:]])


def _prune(program: Program, fetchable: list[Value]) -> None:
    """Drops what lowerings made and did not need. Other ranks wait for a collective, even one without a result."""
    graph, count = program.graph, len(program.graph.outputs)
    collectives = list(filter(is_collective, graph))
    sends = [node for node in collectives if not node.outputs]
    for node in sends:
        node.resize_outputs(1)
    graph.outputs.extend([*fetchable, *(node.outputs[0] for node in collectives)])
    common.RemoveUnusedNodesPass()(program)
    del graph.outputs[count:]
    for node in sends:
        node.resize_outputs(0)
    if not graph.outputs and not collectives:
        raise Refused("the Paddle program has no output; export it for inference", _AT)
