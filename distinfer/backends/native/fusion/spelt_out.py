"""Finds GELU and LayerNorm where an exporter has spelt them out."""

import numpy as np
import onnx_ir as ir

from distinfer.analysis.precision import FORMER_OPERATORS
from distinfer.backends.native.fusion import matching as m
from distinfer.backends.native.numbers import gelu
from distinfer.backends.native.trace import evaluate
from distinfer.program.graph import Builder, Program

_SMOOTH = ("Add", "Sub", "Mul", "Div", "Pow", "Erf", "Tanh")
_MOST_NODES = 12
_PROBE = np.linspace(-8, 8, 161)


def drop_idle_casts(program: Program) -> int:
    """Exporters leave casts from a type to itself in the middle of patterns."""
    casts = [node for node in m.nodes_of(program, "Cast") if not node.outputs[0].is_graph_output()]
    idle = [node for node in casts if m.operands(node)[0].dtype == node.attributes["to"].value]
    for node in idle:
        node.outputs[0].replace_all_uses_with(m.operands(node)[0])
        m.drop_unread(node.outputs[0])
    return len(idle)


def fuse_gelu(program: Program) -> int:
    """Exporters order its factors in many ways, so a smooth function of one tensor is judged by its values."""
    build, fired = Builder(program, "gelu"), 0
    for core in m.nodes_of(program, "Erf", "Tanh"):
        last, form = core.outputs[0], "tanh" if core.op_type == "Tanh" else "none"
        for _ in range(4):
            if (node := m.next_node(last, "Add", "Mul", "Div")) is None:
                break
            last = node.outputs[0]
            if x := next((x for x in _upstream(core) if _is_gelu_of(program, x, last, form)), None):
                made = m.fused(build, "Gelu", [x], last, domain="", approximate=form)
                made.meta[FORMER_OPERATORS] = {core.op_type}
                fired += 1
                break
    return fired


def _upstream(core: ir.Node) -> list[ir.Value]:
    """Nearest first."""
    found, node = list[ir.Value](), core
    while len(found) < 6:
        found.append(next(value for value in m.operands(node) if m.scalar(value) is None))
        if (earlier := m.maker(found[-1], *_SMOOTH)) is None or all(m.scalar(v) is not None for v in earlier.inputs):
            break
        node = earlier
    return found


def _is_gelu_of(program: Program, x: ir.Value, result: ir.Value, form: str) -> bool:
    waiting, nodes = [result], set[ir.Node]()
    while waiting:
        if (value := waiting.pop()) is x or m.scalar(value) is not None:
            continue
        if (node := m.maker(value, *_SMOOTH)) is None or len(nodes) > _MOST_NODES:
            return False
        nodes.add(node)
        waiting += node.inputs  # type: ignore[arg-type]
    if x.dtype is None or not x.dtype.is_floating_point():
        return False
    (found,) = evaluate(m.piece(program, result, [x]))(_PROBE.astype(x.dtype.numpy()))
    return np.allclose(found, gelu(_PROBE, form), 0, 1e-5 if x.dtype.itemsize > 2 else 2e-2)


def fuse_layer_norm(program: Program) -> int:
    """c = x - mean(x);  y = c / sqrt(mean(c * c) + epsilon) * scale + bias"""
    build, fired = Builder(program, "layer_norm"), 0
    for divide in m.nodes_of(program, "Div"):
        centred, root = m.operands(divide)
        subtract, sqrt = m.maker(centred, "Sub"), m.maker(root, "Sqrt")
        add = m.maker(sqrt.inputs[0], "Add") if sqrt else None
        if subtract is None or add is None or _mean_of(subtract.inputs[1]) is not (x := subtract.inputs[0]):
            continue
        terms = (m.scalar(small) for variance, small in m.either_way(add) if _is_square(_mean_of(variance), centred))
        if (epsilon := next(terms, None)) is None:
            continue
        last, parameters = divide.outputs[0], []
        for op_type in ("Mul", "Add"):
            node = m.next_node(last, op_type)
            if node is None or (data := m.constant(m.other_operand(node, last))) is None or data.ndim != 1:
                break
            parameters.append(m.other_operand(node, last))
            last = node.outputs[0]
        if parameters:
            m.fused(build, "LayerNormalization", [x, *parameters], last, domain="", epsilon=epsilon)
            fired += 1
    return fired


def _mean_of(value: m.Value) -> m.Value:
    """The tensor of which this is the mean over the last axis."""
    if (node := m.maker(value, "ReduceMean")) is None or not node.attributes.get_int("keepdims", 1):
        return None
    x, given = m.operands(node, 2)
    axes = np.ravel(node.attributes.get_ints("axes", ()) if (data := m.constant(given)) is None else data)
    return x if len(axes) == 1 and m.is_last_axis(int(axes[0]), x) else None


def _is_square(value: m.Value, of: ir.Value) -> bool:
    if power := m.maker(value, "Pow"):
        return power.inputs[0] is of and m.scalar(power.inputs[1]) == 2
    return (product := m.maker(value, "Mul")) is not None and all(factor is of for factor in product.inputs)
