"""fp16 and bf16 as casts in the graph, which is how a strongly typed backend is told.

Products and convolutions run in halves, and operators that cannot lose much stay in halves once their inputs are.
All else keeps fp32: normalisation, softmax, reductions, exponentials, control flow and the job's own steps.
"""

from dataclasses import dataclass
from functools import partial

import ml_dtypes
import onnx_ir as ir

from distinfer.analysis import job_steps
from distinfer.program.graph import Builder, Program, name_of, reads, subgraphs
from distinfer.program.lowering import QUANTISED, Lowering
from distinfer.program.support import Pass

ROLE, FORMER_OPERATORS = "role", "former operators"  # keys of a node's `meta`
_GAINS = {"MatMul", "Gemm", "Conv", "ConvTranspose", "Einsum"}
_FOLLOWS = {
    *("Add", "Sub", "Mul", "Div", "Neg", "Abs", "Min", "Max", "Clip", "Where"),
    *("Relu", "LeakyRelu", "PRelu", "Sigmoid", "HardSigmoid", "HardSwish", "Tanh", "Erf", "Gelu"),
    *("MaxPool", "AveragePool", "GlobalMaxPool", "Pad", "DepthToSpace", "SpaceToDepth"),
    *("Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "Concat", "Split", "Slice", "Gather"),
    *("Expand", "Tile", "Identity", "Shape"),
}
_LARGEST_OFFSET = 16.0  # adding more would round away the differences that a normalisation then magnifies
_FLOAT = ir.DataType.FLOAT
_INNER = "/inner"
_HALVES = {"fp16": ir.DataType.FLOAT16, "bf16": ir.DataType.BFLOAT16}


@dataclass(frozen=True)
class Role:
    """How a fused operator takes part. The inputs that are not among its `halves` may be of either type."""

    operators: frozenset[str]  # that it stands for
    halves: tuple[int, ...] = ()
    offsets: tuple[int, ...] = ()
    gives_half: bool = True
    only_for_products: bool = False  # it gains nothing itself


def half_passes(lowering: Lowering, around_quantised: bool = False) -> dict[str, Pass]:
    name = "fp16" if around_quantised and lowering.precision in QUANTISED else lowering.precision
    return {name: partial(to_half, half=_HALVES[name], lowering=lowering)} if name in _HALVES else {}


def to_half(program: Program, half: ir.DataType, lowering: Lowering) -> int:
    """Returns how many nodes now run in halves. Inputs and outputs keep their types."""
    graph, build = program.graph, Builder(program, half.name.lower())
    for position, value in enumerate(graph.outputs):  # so that a product at the end need not stay in fp32
        if value.dtype == _FLOAT and value.producer() is not None:
            graph.outputs[position] = result = build("Identity", value)
            result.type, result.shape = value.type, value.shape
            value.name, result.name = f"{value.name}{_INNER}", value.name
    # Values that are used where no cast can be put in front of the user.
    pinned = {*graph.outputs, *(value for node in graph if subgraphs(node) for value in reads(node))}
    sensitive = {name + ending for name in lowering.sensitive for ending in ("", _INNER)}
    halved: set[ir.Value] = set()
    casts: dict[tuple[ir.Value, ir.DataType], ir.Value] = {}

    def typed(value: ir.Value, dtype: ir.DataType) -> ir.Value:
        if (value, dtype) not in casts:
            is_weight = value.const_value is not None
            casts[value, dtype] = _half_weight(build, value, half) if is_weight else build.cast(value, dtype)
        return casts[value, dtype]

    converted = 0
    for node in list(graph):
        role: Role | None = node.meta.get(ROLE)
        floats = {i: v for i, v in enumerate(node.inputs) if v is not None and (v.dtype == _FLOAT or v in halved)}
        typed_inputs = {i: value for i, value in floats.items() if role is None or i in role.halves}
        results = node.outputs[:1] if role else node.outputs
        in_half = (
            bool(floats)
            and pinned.isdisjoint(results)
            and sensitive.isdisjoint(value.name for value in (*typed_inputs.values(), *results))
            and _wants_half(node, role, floats, halved, lowering)
            and all(_fits(node, role, position, value, half) for position, value in typed_inputs.items())
        )
        for position, value in typed_inputs.items():
            if in_half != (value in halved):
                node.replace_input_with(position, typed(value, half if in_half else _FLOAT))
        if in_half:
            converted += 1
            for result in results:
                if result.dtype == _FLOAT:
                    result.type = ir.TensorType(half)
                    halved.add(result)
    graph.sort()
    return converted


def _wants_half(
    node: ir.Node, role: Role | None, floats: dict[int, ir.Value], halved: set[ir.Value], lowering: Lowering
) -> bool:
    operators = role.operators if role else {node.op_type, *node.meta.get(FORMER_OPERATORS, ())}
    if not operators.isdisjoint(lowering.deny):
        return False
    if role:
        has_use = not role.only_for_products or not operators.isdisjoint(lowering.allow) or _feeds_product(node)
        return role.gives_half and has_use and node.outputs[0].dtype == _FLOAT
    known = all(value.dtype for value in (*reads(node), *node.outputs))
    if node.domain or subgraphs(node) or not known or name_of(node).startswith(f"{job_steps.PREFIX}/"):
        return False
    if node.op_type in _GAINS or (node.op_type in lowering.allow and node.op_type != "Cast"):
        return True
    computed = [value for value in floats.values() if value.const_value is None]
    if node.op_type not in _FOLLOWS or not computed or not halved.issuperset(computed):
        return False
    # A square overflows from 256 on, and a computed divisor may be tiny.
    is_square = node.op_type == "Mul" and node.inputs[0] is node.inputs[1]
    return not is_square and not (node.op_type == "Div" and node.inputs[1] in computed)


def _feeds_product(node: ir.Node) -> bool:
    return any(
        reader.op_type in _GAINS
        or ((role := reader.meta.get(ROLE)) and role.halves)
        or (reader.op_type in ("Reshape", "Transpose") and _feeds_product(reader))
        for reader in node.outputs[0].consumers()
    )


def _fits(node: ir.Node, role: Role | None, position: int, value: ir.Value, half: ir.DataType) -> bool:
    """False for a mask constant such as -1e12, and for an epsilon that would become zero."""
    if value.const_value is None:
        return True
    limits, data = ml_dtypes.finfo(half.numpy()), value.const_value.numpy()  # type: ignore[no-untyped-call]
    is_offset = position in role.offsets if role else node.op_type in ("Add", "Sub")
    largest = max(-float(data.min(initial=0)), float(data.max(initial=0)))
    return largest == 0 or float(limits.tiny) <= largest <= (_LARGEST_OFFSET if is_offset else float(limits.max) / 2)


def _half_weight(build: Builder, value: ir.Value, half: ir.DataType) -> ir.Value:
    tensor = value.const_value
    assert tensor is not None
    # Converted when saved, one weight at a time, so that a large model is never in memory twice.
    lazy = ir.LazyTensor(lambda: ir.Tensor(tensor.numpy().astype(half.numpy())), half, ir.Shape(tensor.shape.numpy()))
    return build.weight(lazy)
