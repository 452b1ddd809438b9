"""A model in bfloat16 as one in fp32, since the CPU's reference has no such arithmetic."""

import numpy as np
import onnx_ir as ir

from distinfer.program.graph import Program

_NARROW, _FLOAT = ir.DataType.BFLOAT16, ir.DataType.FLOAT


def widen(program: Program) -> None:
    for graph in program.graphs():
        for value in (*graph.inputs, *graph.initializers.values(), *(v for node in graph for v in node.outputs)):
            if value.dtype == _NARROW:
                value.type = ir.TensorType(_FLOAT)  # a new one, since a clone shares its types
                value.const_value = None if value.const_value is None else _widened(value.const_value)
        for node in graph:
            for name, attribute in list(node.attributes.items()):
                if name in ("to", "dtype", "output_dtype") and attribute.value == int(_NARROW):
                    node.attributes[name] = ir.AttrInt64(name, int(_FLOAT))
                elif attribute.type == ir.AttributeType.TENSOR and attribute.value.dtype == _NARROW:
                    node.attributes[name] = ir.AttrTensor(name, _widened(attribute.value))


def _widened(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    shape = ir.Shape(tensor.shape.numpy())
    return ir.LazyTensor(lambda: ir.Tensor(tensor.numpy().astype(np.float32)), _FLOAT, shape, name=tensor.name)
