"""Finds the projections of a graph, and what lies between them."""

from collections.abc import Iterable

import onnx_ir as ir


def operator(node: ir.Node) -> str:
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


def operand(node: ir.Node, position: int) -> ir.Value:
    value = node.inputs[position]
    assert value is not None, "the operator requires this input"
    return value


def optional_operand(node: ir.Node, position: int) -> ir.Value | None:
    return node.inputs[position] if position < len(node.inputs) else None


def is_weight(value: ir.Value) -> bool:
    """A constant, perhaps behind steps that were not folded because it is large or shared."""
    if (source := value.producer()) is not None and operator(source) in ("Transpose", "Cast"):
        return is_weight(operand(source, 0))
    return value.const_value is not None


def is_projection(node: ir.Node) -> bool:
    """A product of activations with a matrix of weights."""
    if operator(node) not in ("MatMul", "Gemm") or node.attributes.get_int("transA") == 1:
        return False
    weight = operand(node, 1)
    return is_weight(weight) and len(weight.shape or ()) == 2 and not is_weight(operand(node, 0))


def downstream(projections: Iterable[ir.Node]) -> set[ir.Node]:
    """The nodes that their results flow through, up to and including the next projections."""
    reached: set[ir.Node] = set()
    pending = list(projections)
    while pending:
        for node in pending.pop().successors():
            if node not in reached:
                reached.add(node)
                if not is_projection(node) and operator(node) != "Shape":
                    pending.append(node)
    return reached


def projections_behind(value: ir.Value) -> set[ir.Node]:
    """The nearest projections that the value's contents come from."""
    reached: set[ir.Node] = set()
    pending = [value]
    while pending:
        node = pending.pop().producer()
        if node is not None and node not in reached and operator(node) != "Shape":
            reached.add(node)
            if not is_projection(node):
                pending += filter(None, node.inputs)
    return set(filter(is_projection, reached))
