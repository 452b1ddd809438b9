"""Questions about a graph's structure, and the one way to change it.

A match ignores nodes that read only a tensor's shape. What they keep alive runs once for each shape, and no more.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from distinfer.analysis.precision import ROLE, Role
from distinfer.backends.native.operators.registry import FUSED
from distinfer.program.graph import READS_ONLY_THE_SHAPE, Builder, Program, extract

Value = ir.Value | None


def is_a(node: ir.Node | None, *op_types: str, domain: str = "") -> bool:
    return node is not None and node.domain == domain and node.op_type in op_types


def nodes_of(program: Program, *op_types: str, domain: str = "") -> list[ir.Node]:
    return [node for node in program.graph if is_a(node, *op_types, domain=domain)]


def operands(node: ir.Node, count: int = 0) -> list[Any]:
    """With None for those that are left out."""
    return [*node.inputs, *[None] * (count - len(node.inputs))]


def readers(value: ir.Value) -> list[ir.Node]:
    return [node for node in value.consumers() if node.op_type not in READS_ONLY_THE_SHAPE]


def is_private(value: ir.Value) -> bool:
    return len(readers(value)) == 1 and not value.is_graph_output()


def maker(value: Value, *op_types: str) -> ir.Node | None:
    node = None if value is None else value.producer()
    return node if is_a(node, *op_types) else None


def private_maker(value: Value, *op_types: str) -> ir.Node | None:
    return maker(value, *op_types) if value is not None and is_private(value) else None


def next_node(value: ir.Value, *op_types: str) -> ir.Node | None:
    """The only reader, if it is of such a type."""
    return node if is_private(value) and is_a(node := readers(value)[0], *op_types) else None


def other_operand(node: ir.Node, value: ir.Value) -> Any:
    return node.inputs[node.inputs[0] is value]


def either_way(node: ir.Node) -> Iterator[tuple[Any, Any]]:
    yield node.inputs[0], node.inputs[1]
    yield node.inputs[1], node.inputs[0]


def constant(value: Value) -> NDArray[Any] | None:
    return None if value is None or value.const_value is None else value.const_value.numpy()


def scalar(value: Value) -> float | None:
    data = constant(value)
    return float(data.item()) if data is not None and data.size == 1 and data.ndim <= 1 else None


def is_last_axis(axis: int, value: ir.Value) -> bool:
    return axis == -1 or (value.shape is not None and axis == len(value.shape) - 1)


def piece(program: Program, result: ir.Value, given: Iterable[ir.Value] = ()) -> ir.Graph:
    """All that computes `result`, from `given` and from whichever inputs of the program it needs."""
    needed, stops, nodes = {result}, set(given), list[ir.Node]()
    for node in reversed(program.graph):
        if any(value in needed and value not in stops for value in node.outputs):
            nodes.append(node)
            needed.update(value for value in node.inputs if value is not None)
    return extract(program, nodes[::-1], [result]).graph


def weight(build: Builder, data: NDArray[Any]) -> ir.Value:
    return build.weight(ir.Tensor(np.ascontiguousarray(data)))


def fused(
    build: Builder,
    op_type: str,
    inputs: Sequence[Value],
    result: ir.Value,
    role: Role | None = None,
    outputs: int = 1,
    domain: str = FUSED,
    **attributes: Any,
) -> ir.Node:
    """Adds a node, right after the one that makes `result`, whose first output takes that tensor's place."""
    node = build.node(op_type, *inputs, outputs=outputs, domain=domain, after=result.producer(), **attributes)
    node.meta[ROLE] = role
    take_over(node.outputs[0], result)
    return node


def take_over(new: ir.Value, old: ir.Value) -> None:
    """Also drops the nodes that only served `old`, so that later matches count no dead reader."""
    new.type, new.shape = old.type, old.shape
    new.name, old.name = old.name, f"{new.name}/replaced"
    old.replace_all_uses_with(new, replace_graph_outputs=True)
    drop_unread(old)


def drop_unread(value: Value) -> None:
    waiting = [value]
    while waiting:
        node = found.producer() if (found := waiting.pop()) is not None else None
        if (
            node is not None
            and node.graph is not None
            and not any(v.uses() or v.is_graph_output() for v in node.outputs)
        ):
            waiting += node.inputs
            node.graph.remove(node, safe=True)


def read_shape_from(new: ir.Value, alike: Iterable[ir.Value]) -> None:
    """For tensors inside a match that have its result's shape."""
    for value in alike:
        for node in [node for node in value.consumers() if node.op_type in READS_ONLY_THE_SHAPE]:
            node.replace_input_with(0, new)
        drop_unread(value)
