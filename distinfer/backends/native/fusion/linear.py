"""Products with a weight, with their bias and activation; those on one input side by side; and pooling."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from distinfer.analysis.precision import FORMER_OPERATORS, ROLE, Role
from distinfer.backends.native.fusion import matching as m
from distinfer.backends.native.operators.registry import FUSED
from distinfer.program.graph import Builder, Program

_PRODUCTS = frozenset({"MatMul", "Gemm"})
_NARROW = (ir.DataType.INT8, ir.DataType.FLOAT8E4M3FN)


def fuse_linear(program: Program) -> int:
    build, fired = Builder(program, "linear"), 0
    for node in m.nodes_of(program, *_PRODUCTS):
        x, matrix, given_bias = m.operands(node, 3)
        flags = {name: attribute.value for name, attribute in node.attributes.items()}
        if flags.get("transA") or flags.get("alpha", 1) != 1 or flags.get("beta", 1) != 1:
            continue
        output_axis = 0 if flags.get("transB") else 1
        quantised = _quantised(x, matrix, output_axis)
        data = quantised[2] if quantised else m.constant(matrix)
        if data is None or data.ndim != 2 or x.dtype is None:
            continue
        outputs, alike, operators = data.shape[output_axis], [node.outputs[0]], set(_PRODUCTS)
        add = m.next_node(alike[-1], "Add") if given_bias is None else None
        if add and _vector(addend := m.other_operand(add, alike[-1]), outputs) is not None:
            given_bias = addend
            alike.append(add.outputs[0])
            operators.add("Add")
        if (bias := _vector(given_bias, outputs)) is None and given_bias is not None:
            continue
        activation = _take_activation(alike, operators)
        biases = [] if bias is None else [m.weight(build, bias)]
        if quantised:
            x, step, data, factors = quantised
            rows = data.view(np.uint8) if data.dtype != np.int8 else data
            inputs = [x, m.weight(build, rows.T if output_axis else rows), m.weight(build, factors), *biases]
            role = Role(frozenset(operators))
            made = m.fused(build, "QuantisedLinear", inputs, alike[-1], role, step=step, activation=activation)
        else:
            inputs = [x, _transposed(build, matrix) if output_axis else matrix, *biases]
            role = Role(frozenset(operators), halves=(0, 1, 2), offsets=(2,))
            made = m.fused(build, "Linear", inputs, alike[-1], role, activation=activation)
        m.read_shape_from(made.outputs[0], alike[:-1])
        fired += 1
    program.graph.sort()
    return fired


def _vector(value: m.Value, size: int) -> NDArray[Any] | None:
    data = m.constant(value)
    return data if data is not None and data.shape == (size,) else None


def _take_activation(alike: list[ir.Value], operators: set[str]) -> str:
    """Also one behind a reshape, which then has nothing more to do."""
    reshape = m.next_node(alike[-1], "Reshape")
    if (node := m.next_node(reshape.outputs[0] if reshape else alike[-1], "Relu", "Gelu")) is None:
        return ""
    operators |= {node.op_type, *node.meta.get(FORMER_OPERATORS, ())}
    is_tanh = node.attributes.get_string("approximate") == "tanh"
    name = node.op_type.lower() + "_tanh" * is_tanh
    if reshape:
        node.op_type = "Identity"
        node.attributes.clear()
    else:
        alike.append(node.outputs[0])
    return name


def _quantised(x: ir.Value, matrix: ir.Value, output_axis: int) -> tuple[ir.Value, float, Any, Any] | None:
    """Where both sides are quantised about zero: the real input, its step, the narrow weight and the factors."""
    back, stored = m.maker(x, "DequantizeLinear"), m.maker(matrix, "DequantizeLinear")
    forth = m.maker(back.inputs[0], "QuantizeLinear") if back else None
    if back is None or forth is None or stored is None or (data := m.constant(stored.inputs[0])) is None:
        return None
    zeros = [m.operands(node, 3)[2] for node in (forth, back, stored)]
    if any(zero is not None and ((n := m.constant(zero)) is None or n.astype(np.float32).any()) for zero in zeros):
        return None
    step, scales, kind = m.scalar(forth.inputs[1]), m.constant(stored.inputs[1]), forth.outputs[0].dtype
    if step is None or step != m.scalar(back.inputs[1]) or scales is None or data.ndim != 2:
        return None
    by_output = scales.size == 1 or stored.attributes.get_int("axis", 1) % 2 == output_axis
    if kind not in _NARROW or kind.numpy() != data.dtype or not by_output:
        return None
    factors = np.broadcast_to(scales.astype(np.float32).ravel() * np.float32(step), data.shape[output_axis])
    return m.operands(forth)[0], step, data, factors


def _lazy(build: Builder, parts: Sequence[ir.Value], shape: Sequence[int], combine: Any) -> ir.Value:
    """Made when it is saved, one weight at a time, so that a large model is never in memory twice."""
    tensors = [part.const_value for part in parts if part.const_value is not None]

    def make() -> ir.TensorProtocol:
        return ir.Tensor(np.ascontiguousarray(combine([tensor.numpy() for tensor in tensors])))

    return build.weight(ir.LazyTensor(make, tensors[0].dtype, ir.Shape(shape)))


def _shape(value: ir.Value) -> tuple[int, ...]:
    assert value.const_value is not None
    return tuple(value.const_value.shape.numpy())


def _transposed(build: Builder, matrix: ir.Value) -> ir.Value:
    return _lazy(build, [matrix], _shape(matrix)[::-1], lambda parts: parts[0].T)


def merge_linears(program: Program) -> int:
    """Such as queries, keys and values. Their results are views of one, which attention reads in place."""
    build, groups = Builder(program, "merged"), dict[Any, list[ir.Node]]()
    for node in m.nodes_of(program, "Linear", "QuantisedLinear", domain=FUSED):
        settings = tuple((name, attribute.value) for name, attribute in node.attributes.items())
        groups.setdefault((node.op_type, node.inputs[0], len(node.inputs), settings), []).append(node)
    merged = [nodes for nodes in groups.values() if len(nodes) > 1]
    for nodes in merged:
        first, sizes = nodes[0], [_shape(m.operands(node)[1])[0] for node in nodes]
        columns = zip(*(m.operands(node)[1:] for node in nodes), strict=True)
        joined = [_lazy(build, parts, [sum(sizes), *_shape(parts[0])[1:]], np.concatenate) for parts in columns]
        attributes = {name: attribute.value for name, attribute in first.attributes.items()}
        whole = build.node(first.op_type, first.inputs[0], *joined, domain=FUSED, **attributes)
        operators = frozenset().union(*(node.meta[ROLE].operators for node in nodes))
        whole.meta[ROLE], whole.outputs[0].type = replace(first.meta[ROLE], operators=operators), first.outputs[0].type
        split = build.node("Split", whole.outputs[0], outputs=len(nodes), axis=-1, split=sizes)
        for part, node in zip(split.outputs, nodes, strict=True):
            m.take_over(part, node.outputs[0])
    program.graph.sort()
    return len(merged)


def fuse_pooling(program: Program) -> int:
    """[rows, 1, tokens] times [rows, tokens, width], as `mean_pool` has it."""
    build, fired = Builder(program, "pooling"), 0
    for node in m.nodes_of(program, "MatMul"):
        weights, tokens = m.operands(node)
        ranks = [len(value.shape or ()) for value in (weights, tokens)]
        if ranks == [3, 3] and weights.shape[1] == 1 and weights.dtype == ir.DataType.FLOAT:
            m.fused(build, "WeightedSum", [weights, tokens], node.outputs[0], Role(frozenset(), gives_half=False))
            fired += 1
    return fired
