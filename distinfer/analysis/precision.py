"""fp16 as casts in the graph, which is how a strongly typed backend is told.

Products and convolutions run in fp16, and operators that cannot lose much stay in fp16 once their inputs are.
All else keeps fp32: normalisation, softmax, reductions, exponentials, control flow and the job's own steps.
"""

import numpy as np
import onnx_ir as ir

from distinfer.analysis import job_steps
from distinfer.analysis.simplify import remove_unused
from distinfer.program.graph import Builder, Program, name_of, reads, subgraphs

_FLOAT, _HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16
_GAINS = {"MatMul", "Gemm", "Conv", "ConvTranspose", "Einsum"}
_FOLLOWS = {
    *("Add", "Sub", "Mul", "Div", "Neg", "Abs", "Min", "Max", "Clip", "Where"),
    *("Relu", "LeakyRelu", "PRelu", "Sigmoid", "HardSigmoid", "HardSwish", "Tanh", "Erf", "Gelu"),
    *("MaxPool", "AveragePool", "GlobalMaxPool", "Pad", "DepthToSpace", "SpaceToDepth"),
    *("Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "Concat", "Split", "Slice", "Gather"),
    *("Expand", "Tile", "Identity", "Shape"),
}
_LIMITS = np.finfo(np.float16)
_LARGEST_OFFSET = 16.0  # adding more would round away the differences that a normalisation then magnifies


def to_fp16(program: Program) -> int:
    """Returns how many nodes now run in fp16. Inputs and outputs keep their types."""
    graph, build = program.graph, Builder(program, "fp16")
    # Values that are used where no cast can be put in front of the user.
    pinned = {*graph.outputs, *(value for node in graph if subgraphs(node) for value in reads(node))}
    halved: set[ir.Value] = set()
    casts: dict[tuple[ir.Value, ir.DataType], ir.Value] = {}

    def typed(value: ir.Value, dtype: ir.DataType) -> ir.Value:
        if (value, dtype) not in casts:
            is_weight = value.const_value is not None
            casts[value, dtype] = _half_weight(build, value) if is_weight else build.cast(value, dtype)
        return casts[value, dtype]

    converted = 0
    for node in list(graph):
        floats = {i: v for i, v in enumerate(node.inputs) if v is not None and (v.dtype == _FLOAT or v in halved)}
        in_half = not pinned.intersection(node.outputs) and _runs_in_half(node, list(floats.values()), halved)
        for position, value in floats.items():
            if in_half != (value in halved):
                node.replace_input_with(position, typed(value, _HALF if in_half else _FLOAT))
        if in_half:
            converted += 1
            for result in node.outputs:
                if result.dtype == _FLOAT:
                    result.type = ir.TensorType(_HALF)
                    halved.add(result)
    graph.sort()
    remove_unused(program)
    return converted


def _runs_in_half(node: ir.Node, floats: list[ir.Value], halved: set[ir.Value]) -> bool:
    known = all(value.dtype for value in (*reads(node), *node.outputs))
    if node.domain or not floats or not known or name_of(node).startswith(f"{job_steps.PREFIX}/"):
        return False
    computed = [value for value in floats if value.const_value is None]
    if node.op_type not in _GAINS:
        if node.op_type not in _FOLLOWS or not computed or not halved.issuperset(computed):
            return False
        # A square overflows from 256 on, and a computed divisor may be tiny.
        if node.op_type == "Mul" and node.inputs[0] is node.inputs[1]:
            return False
        if node.op_type == "Div" and node.inputs[1] in computed:
            return False
    limit = _LARGEST_OFFSET if node.op_type in ("Add", "Sub") else float(_LIMITS.max) / 2
    return all(_fits_half(value.const_value, limit) for value in floats if value.const_value is not None)


def _fits_half(constant: ir.TensorProtocol, limit: float) -> bool:
    """False for a mask constant such as -1e12, and for an epsilon that would become zero."""
    data = constant.numpy()
    largest = max(-float(data.min(initial=0)), float(data.max(initial=0)))
    return largest == 0 or float(_LIMITS.tiny) <= largest <= limit


def _half_weight(build: Builder, value: ir.Value) -> ir.Value:
    tensor = value.const_value
    assert tensor is not None
    # Converted when saved, one weight at a time, so that a large model is never in memory twice.
    lazy = ir.LazyTensor(lambda: ir.Tensor(tensor.numpy().astype(np.float16)), _HALF, ir.Shape(tensor.shape.numpy()))
    return build.weight(lazy)
