"""A convolution with what follows it: constant factors and offsets by channel, a residual, and ReLU."""

from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from distinfer.analysis.precision import Role
from distinfer.backends.native.fusion import matching as m
from distinfer.program.graph import Builder, Program

Affine = tuple[NDArray[Any] | float, NDArray[Any] | float]  # a factor and an offset


def fuse_conv(program: Program) -> int:
    build, fired = Builder(program, "conv"), 0
    for node in m.nodes_of(program, "Conv"):
        x, filters, given_bias = m.operands(node, 3)
        data, bias = m.constant(filters), m.constant(given_bias)
        if data is None or (bias is None and given_bias is not None):
            continue
        last, operators = node.outputs[0], {"Conv"}
        factor, offset = np.ones(len(data)), np.zeros(len(data)) if bias is None else bias.astype(np.float64)
        while (after := m.next_node(last, "BatchNormalization", "Mul", "Add")) and (more := _affine(after, last, data)):
            factor, offset, last = factor * more[0], offset * more[0] + more[1], after.outputs[0]
        residual, activation = None, ""
        if (add := m.next_node(last, "Add")) and m.other_operand(add, last) is not last:
            residual, last = m.other_operand(add, last), add.outputs[0]
            operators.add("Add")
        if relu := m.next_node(last, "Relu"):
            activation, last = "relu", relu.outputs[0]
            operators.add("Relu")
        scaled = np.moveaxis(data * factor.reshape(-1, *[1] * (data.ndim - 1)), 1, -1)
        weights = [m.weight(build, part.astype(data.dtype)) for part in (scaled, offset)]
        attributes = {name: attribute.value for name, attribute in node.attributes.items()}
        role = Role(frozenset(operators), halves=(0, 1, 2, 3))
        m.fused(build, "Conv", [x, *weights, residual], last, role, activation=activation, **attributes)
        fired += 1
    program.graph.sort()
    return fired


def _affine(node: ir.Node, x: ir.Value, filters: NDArray[Any]) -> Affine | None:
    if node.op_type == "BatchNormalization":
        parts = [data.astype(np.float64) for value in node.inputs[1:] if (data := m.constant(value)) is not None]
        if len(parts) < 4:
            return None
        scale, bias, mean, variance = parts
        factor = scale / np.sqrt(variance + node.attributes.get_float("epsilon", 1e-5))
        return factor, bias - mean * factor
    if (data := m.constant(m.other_operand(node, x))) is None or data.ndim > filters.ndim:
        return None
    shape = (1,) * (filters.ndim - data.ndim) + data.shape
    if shape[1] != data.size or data.size not in (1, len(filters)):
        return None
    return (data.ravel(), 0) if node.op_type == "Mul" else (1, data.ravel())
