"""For each operator: given that some inputs are split, how its results are, or why they cannot be."""

from collections.abc import Callable
from itertools import accumulate, pairwise

import numpy as np
import onnx_ir as ir

from distinfer.analysis.tensor_parallel.reshapes import reshape
from distinfer.analysis.tensor_parallel.sizes import LeftWhole
from distinfer.analysis.tensor_parallel.structure import is_projection, operand, optional_operand
from distinfer.analysis.tensor_parallel.trace import Split, Trace

_ELEMENTWISE = (
    *("Add", "Sub", "Mul", "Div", "Pow", "Neg", "Abs", "Sign", "Min", "Max", "Sum", "Mean", "Clip", "Where"),
    *("Sqrt", "Reciprocal", "Exp", "Log", "Sin", "Cos", "Erf", "Tanh", "Cast", "Identity"),
    *("Relu", "LeakyRelu", "PRelu", "Elu", "Selu", "Celu", "Gelu", "Mish", "Swish", "Softplus", "Softsign"),
    *("Sigmoid", "HardSigmoid", "HardSwish", "IsNaN", "IsInf", "Not", "And", "Or"),
    *("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"),
    *(f"com.microsoft.{name}" for name in ("Gelu", "FastGelu", "BiasGelu", "QuickGelu")),
)
_REDUCTIONS = ("ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin", "ReduceL2", "ReduceSumSquare")
_HEADS = -3  # of [rows, heads, tokens, features]


def column_parallel(trace: Trace, node: ir.Node) -> None:
    """Starts a block: each rank computes some of the projection's features."""
    axis = 0 if node.attributes.get_int("transB", 0) else 1
    split = Split(-1, trace.new_labels(max(trace.sizes.along(operand(node, 1), axis))))
    trace.edit(split.labels, lambda rewriter, owners: rewriter.narrow(node, 1, axis, owners))
    if optional_operand(node, 2) is not None:
        trace.align(node, 2, split)
    trace.mark(node.outputs[0], split)


def _row_parallel(trace: Trace, node: ir.Node) -> None:
    """Ends a block: each rank multiplies the features that it has, and the products are summed."""
    axis = 1 if node.attributes.get_int("transB", 0) else 0
    labels = np.resize(trace.only_first_split(node).labels, max(trace.sizes.along(operand(node, 1), axis)))
    trace.edit(labels, lambda rewriter, owners: rewriter.narrow(node, 1, axis, owners))
    trace.edit(labels, lambda rewriter, _: rewriter.all_reduce(node))


def _product(trace: Trace, node: ir.Node) -> None:
    axis = trace.first_split(node).axis
    if is_projection(node) and axis == -1:
        _row_parallel(trace, node)
    elif node.op_type == "MatMul" and axis < -2 and all(trace.sizes.rank(operand(node, i)) > 1 for i in (0, 1)):
        _elementwise(trace, node)
    else:
        raise _along_split_axis(node)


def _elementwise(trace: Trace, node: ir.Node) -> None:
    split = trace.first_split(node)
    for position, value in enumerate(node.inputs):
        if value is not None:
            trace.align(node, position, split)
    for result in node.outputs:
        if result.name:
            trace.mark(result, split)


def _softmax(trace: Trace, node: ir.Node) -> None:
    # Before opset 13, it covers the later axes too.
    axis = _axis(trace, node, default=-1 if trace.opset >= 13 else 1)
    _keep_apart(trace, node, [axis] if trace.opset >= 13 else list(range(axis, 0)))
    _elementwise(trace, node)


def _normalisation(trace: Trace, node: ir.Node) -> None:
    _keep_apart(trace, node, list(range(_axis(trace, node, default=-1), 0)))
    _elementwise(trace, node)


def _concat(trace: Trace, node: ir.Node) -> None:
    if _axis(trace, node, default=0) == trace.first_split(node).axis:
        raise _along_split_axis(node)
    _elementwise(trace, node)


def _transpose(trace: Trace, node: ir.Node) -> None:
    split, rank = trace.only_first_split(node), trace.sizes.rank(node.outputs[0])
    order = list(node.attributes.get_ints("perm") or reversed(range(rank)))
    trace.mark(node.outputs[0], split.moved(order.index(rank + split.axis) - rank))


def _drop_axes(trace: Trace, node: ir.Node) -> None:
    """Squeeze and the reductions."""
    axes = _axes(trace, node, 1, of=operand(node, 0))
    split = _keep_apart(trace, node, axes)
    if node.op_type == "Squeeze" or not node.attributes.get_int("keepdims", 1):
        split = split.moved(split.axis + sum(axis > split.axis for axis in axes))
    trace.mark(node.outputs[0], split)


def _unsqueeze(trace: Trace, node: ir.Node) -> None:
    split, result = trace.only_first_split(node), node.outputs[0]
    added = _axes(trace, node, 1, of=result)
    old_axes = [axis for axis in range(-trace.sizes.rank(result), 0) if axis not in added]
    trace.mark(result, split.moved(old_axes[split.axis]))


def _gather(trace: Trace, node: ir.Node) -> None:
    axis = _axis(trace, node, default=0)
    split = _keep_apart(trace, node, [axis])
    gained = trace.sizes.rank(operand(node, 1)) - 1 if axis > split.axis else 0
    trace.mark(node.outputs[0], split.moved(split.axis - gained))


def _expand(trace: Trace, node: ir.Node) -> None:
    split = trace.only_first_split(node)
    if max(trace.sizes.along(operand(node, 1), 0)) >= -split.axis:
        trace.edit(split.labels, lambda rewriter, owners: rewriter.shrink_target(node, split.axis, owners))
    trace.mark(node.outputs[0], split)


def _shape(trace: Trace, node: ir.Node) -> None:
    split, rank = trace.only_first_split(node), trace.sizes.rank(operand(node, 0))
    reported = range(-rank, 0)[node.attributes.get_int("start", 0) : node.attributes.get_int("end")]
    if split.axis in reported:
        is_split = np.equal(reported, split.axis)
        trace.edit(split.labels, lambda rewriter, owners: rewriter.report_whole_shape(node, is_split, owners))


def _split(trace: Trace, node: ir.Node) -> None:
    split = trace.only_first_split(node)
    if _axis(trace, node, default=0) != split.axis:
        for result in node.outputs:
            trace.mark(result, split)
        return
    if (lengths := optional_operand(node, 1)) is not None:
        _constant(node, lengths)
    ends = accumulate((max(trace.sizes.along(result, split.axis)) for result in node.outputs), initial=0)
    _cut(trace, node, [range(start, end) for start, end in pairwise(ends)])


def _slice(trace: Trace, node: ir.Node) -> None:
    split, source = trace.only_first_split(node), operand(node, 0)
    if optional_operand(node, 3) is not None:
        axes = _axes(trace, node, 3, of=source)
    else:
        axes = list(range(-trace.sizes.rank(source), 0)[: max(trace.sizes.along(operand(node, 1), 0))])
    if split.axis not in axes:
        trace.mark(node.outputs[0], split)
        return
    steps = optional_operand(node, 4)
    if len(axes) > 1 or (steps is not None and _constant(node, steps) != [1]):
        raise _along_split_axis(node)
    (start,), (end,) = _constant(node, operand(node, 1)), _constant(node, operand(node, 2))
    _cut(trace, node, [range(len(split.labels))[start:end]])


def _cut(trace: Trace, node: ir.Node, parts: list[range]) -> None:
    """Takes a fused projection apart."""
    split = trace.only_first_split(node)
    if not split.exact or min(map(len, parts)) < 2:
        raise _along_split_axis(node)
    for result, part in zip(node.outputs, parts, strict=True):
        trace.mark(result, Split(split.axis, split.labels[part.start : part.stop]))
    trace.edit(split.labels, lambda rewriter, owners: rewriter.cut(node, split.axis, parts, owners))


def _rotary_embedding(trace: Trace, node: ir.Node) -> None:
    _require_axis_of_heads(trace, node)
    trace.mark(node.outputs[0], trace.only_first_split(node))


def _attention(trace: Trace, node: ir.Node) -> None:
    if any(value is not None for value in node.inputs[4:]) or any(value.name for value in node.outputs[1:]):
        raise LeftWhole("Attention has a cache or returns its scores")
    _require_axis_of_heads(trace, node)
    known = next(value for value in node.inputs if value in trace.splits)
    heads, key_heads, known_heads = (
        max(trace.sizes.along(value, _HEADS)) for value in (operand(node, 0), operand(node, 1), known)
    )
    labels = np.repeat(np.resize(trace.splits[known].labels, known_heads), heads // known_heads)
    queries = keys = Split(_HEADS, labels)
    if key_heads > 1:
        keys = Split(_HEADS, labels[:: heads // key_heads])
        trace.tie(labels, np.repeat(keys.labels, heads // key_heads))
    for position, split in enumerate((queries, keys, keys, queries)):
        if optional_operand(node, position) is not None:
            trace.align(node, position, split)
    trace.edit(labels, lambda rewriter, _: rewriter.drop_attributes(node, "q_num_heads", "kv_num_heads"))
    trace.mark(node.outputs[0], queries)


def _require_axis_of_heads(trace: Trace, node: ir.Node) -> None:
    # With three axes the number of heads is an attribute, and those must be the same on all ranks.
    if trace.first_split(node).axis != _HEADS or trace.sizes.rank(operand(node, 0)) != 4:
        raise LeftWhole(f"{node.op_type} is not given its heads as an axis of their own")


def _keep_apart(trace: Trace, node: ir.Node, axes: list[int]) -> Split:
    split = trace.only_first_split(node)
    if split.axis in axes:
        raise _along_split_axis(node)
    return split


def _along_split_axis(node: ir.Node) -> LeftWhole:
    return LeftWhole(f"{node.op_type} works along the axis that would be split")


def _axis(trace: Trace, node: ir.Node, default: int) -> int:
    return range(-trace.sizes.rank(operand(node, 0)), 0)[node.attributes.get_int("axis", default)]


def _axes(trace: Trace, node: ir.Node, position: int, of: ir.Value) -> list[int]:
    """From the input at `position`, or from the attribute of older opsets. None at all stands for every axis."""
    every = range(-trace.sizes.rank(of), 0)
    given = optional_operand(node, position)
    axes = node.attributes.get_ints("axes") if given is None else _constant(node, given)
    return [every[axis] for axis in axes or every]


def _constant(node: ir.Node, value: ir.Value) -> list[int]:
    if value.const_value is None:
        raise LeftWhole(f"the axes or bounds of {node.op_type} are computed at run time")
    return [int(entry) for entry in value.const_value.numpy().ravel()]


RULES: dict[str, Callable[[Trace, ir.Node], None]] = {
    **dict.fromkeys(_ELEMENTWISE, _elementwise),
    **dict.fromkeys(("MatMul", "Gemm"), _product),
    **dict.fromkeys(("Softmax", "LogSoftmax"), _softmax),
    **dict.fromkeys(("LayerNormalization", "RMSNormalization"), _normalisation),
    **dict.fromkeys(("Squeeze", *_REDUCTIONS), _drop_axes),
    **dict.fromkeys(("Reshape", "Flatten"), reshape),
    "Attention": _attention,
    "Concat": _concat,
    "Expand": _expand,
    "Gather": _gather,
    "RotaryEmbedding": _rotary_embedding,
    "Shape": _shape,
    "Slice": _slice,
    "Split": _split,
    "Transpose": _transpose,
    "Unsqueeze": _unsqueeze,
}
