"""The program, which is an ONNX model held with onnx-ir, and the helpers that passes share."""

from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from distinfer.program.plan import GRAPH_FILE
from distinfer.program.signature import Signature, TensorSpec

Program = ir.Model
# Operators whose `axes` attribute became an input, and the opset in which it did.
_AXES_INPUT_SINCE = {
    **dict.fromkeys(("Squeeze", "Unsqueeze", "ReduceSum"), 13),
    **dict.fromkeys(("ReduceMean", "ReduceL1", "ReduceL2", "ReduceMin", "ReduceMax"), 18),
}


def name_of(named: ir.Value | ir.Node) -> str:
    assert named.name, "loading names every node and value"
    return named.name


def values_by_name(program: Program) -> dict[str, ir.Value]:
    return ir.convenience.create_value_mapping(program.graph, include_subgraphs=False)


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    graphs: list[ir.Graph] = []
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH:
            graphs.append(attribute.as_graph())
        elif attribute.type == ir.AttributeType.GRAPHS:
            graphs.extend(attribute.as_graphs())
    return graphs


def reads(node: ir.Node) -> list[ir.Value]:
    """The node's inputs, and the outer values that its loop bodies or branches use."""
    values = [value for value in node.inputs if value is not None]
    for graph in subgraphs(node):
        values += [value for inner in graph for value in reads(inner) if value.graph is not graph]
    return list(dict.fromkeys(values))


def attribute_values(node: ir.Node) -> dict[str, Any]:
    return {
        name: own.value.numpy() if own.type == ir.AttributeType.TENSOR else own.value
        for name, own in node.attributes.items()
    }


def weight_bytes(values: Iterable[ir.Value]) -> int:
    return sum(value.const_value.nbytes for value in values if value.const_value is not None)


def extract(program: Program, nodes: Sequence[ir.Node], outputs: Sequence[ir.Value]) -> Program:
    """A program of its own from some nodes. It shares their weights, and takes as inputs all else that they read."""
    inside = set(nodes)
    outer = dict.fromkeys(value for node in nodes for value in reads(node) if value.producer() not in inside)
    view = ir.GraphView(
        [value for value in outer if not value.is_initializer()],
        outputs,
        nodes=nodes,
        initializers=[value for value in outer if value.is_initializer()],
        opset_imports=program.opset_imports,
        name="graph",
    )
    return ir.Model(view.clone(), ir_version=program.ir_version, functions=list(program.functions.values()))


def save(program: Program, folder: Path) -> Path:
    """Weights go in a second file, so that there is no limit of 2 GB and backends can map them."""
    ir.save(program, folder / GRAPH_FILE, external_data="weights", size_threshold_bytes=1024, alignment=1 << 16)
    return folder / GRAPH_FILE


def spec_of(value: ir.Value) -> TensorSpec:
    dtype = value.dtype.numpy().name if value.dtype else None
    shape = None if value.shape is None else tuple(d if isinstance(d, int) and d > 0 else None for d in value.shape)
    is_map = (producer := value.producer()) is not None and producer.op_type == "ZipMap"
    return TensorSpec(name_of(value), dtype, shape, isinstance(value.type, ir.TensorType | None) and not is_map)


def holds_only(node: ir.Node, types: Collection[str]) -> bool:
    """Whether all that it reads and makes are tensors of these types, as far as that is known."""
    values = [*reads(node), *(value for value in node.outputs if value.name)]
    return all(spec_of(value).is_tensor and (not value.dtype or value.dtype.name in types) for value in values)


def has_low_precision(program: Program) -> bool:
    """Whether it computes in halves, or with quantised activations."""
    weights = program.graph.initializers.values()
    in_halves = any(value.dtype == ir.DataType.FLOAT16 and weight_bytes([value]) > 64 for value in weights)
    return in_halves or any("Quantize" in node.op_type for node in program.graph.all_nodes())


def signature_of(program: Program) -> Signature:
    graph = program.graph
    fetchable = [*graph.inputs, *graph.outputs, *(value for node in graph for value in node.outputs if value.name)]
    return Signature(
        inputs={name_of(value): spec_of(value) for value in graph.inputs},
        outputs=tuple(name_of(value) for value in graph.outputs),
        tensors={name_of(value): spec_of(value) for value in fetchable},
        operators=frozenset(node.op_type for node in graph.all_nodes()),
        weight_bytes=weight_bytes(graph.initializers.values()),
        table_rows={name_of(value): min(sizes) for value in graph.inputs if (sizes := _tables_indexed_by(value))},
    )


def _tables_indexed_by(value: ir.Value) -> list[int]:
    sizes = []
    for node, position in value.uses():
        first = node.inputs[0]
        if node.op_type == "Gather" and position == 1 and first is not None and first.const_value is not None:
            sizes.append(first.const_value.shape.numpy()[node.attributes.get_int("axis", 0)])
        elif node.op_type in ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Cast") and position == 0:
            sizes += _tables_indexed_by(node.outputs[0])
    return sizes


class Builder:
    """Appends nodes in the program's own opset, under fresh names. Sort the graph if they belong earlier."""

    def __init__(self, program: Program, prefix: str) -> None:
        self.graph = program.graph
        self.opset = program.opset_imports[""]
        self._prefix = prefix
        self._taken = set(ir.convenience.create_value_mapping(program.graph))
        self._count = 0

    def fresh_name(self, hint: str) -> str:
        while True:
            self._count += 1
            if (name := f"{self._prefix}/{hint}_{self._count}") not in self._taken:
                return name

    def constant(self, data: Any, dtype: ir.DataType = ir.DataType.INT64) -> ir.Value:
        return self.weight(ir.Tensor(np.asarray(data, dtype.numpy()), dtype))

    def weight(self, tensor: ir.TensorProtocol) -> ir.Value:
        tensor.name = self.fresh_name("constant")
        value = ir.val(tensor.name, tensor.dtype, ir.Shape(tensor.shape.numpy()), const_value=tensor)
        self.graph.register_initializer(value)
        return value

    def node(
        self,
        op_type: str,
        *inputs: ir.Value | None,
        outputs: int = 1,
        domain: str = "",
        after: ir.Node | None = None,
        **attributes: Any,
    ) -> ir.Node:
        if "axes" in attributes and self.opset >= _AXES_INPUT_SINCE.get(op_type, 1 << 30):
            inputs = (*inputs, self.constant(attributes.pop("axes")))
        results = [ir.Value(name=self.fresh_name(op_type)) for _ in range(outputs)]
        node = ir.node(op_type, inputs, attributes, domain=domain, outputs=results, name=self.fresh_name(op_type))
        if after is None:
            self.graph.append(node)
        else:
            self.graph.insert_after(after, node)
        return node

    def __call__(self, op_type: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        return self.node(op_type, *inputs, **attributes).outputs[0]

    def cast(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        if value.dtype == dtype:
            return value
        result = self("Cast", value, to=int(dtype))
        result.dtype, result.shape = dtype, None if value.shape is None else value.shape.copy()
        return result
