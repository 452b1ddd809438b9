"""Infers the type and shape of every tensor."""

import onnx
import onnx_ir as ir

from distinfer.errors import Refused, one_line
from distinfer.program.graph import Program, values_by_name, weight_bytes

_SHAPE_BYTES = 1024  # larger constants are weights, whose values no shape depends on


def infer_shapes(program: Program) -> int:
    """Returns how many tensors it learnt more about. Those behind an operator that ONNX does not know stay unknown.

    onnx-ir's own pass hides a failure, and later passes must not run on a graph that is not sound.
    """
    graph = program.graph
    weights = [value for value in graph.initializers.values() if weight_bytes([value]) > _SHAPE_BYTES]
    small = [value for value in graph.initializers.values() if weight_bytes([value]) <= _SHAPE_BYTES]
    view = ir.GraphView([*graph.inputs, *weights], graph.outputs, nodes=graph, initializers=small, name="graph")
    proto = onnx.helper.make_model(
        ir.serde.serialize_graph(view),  # type: ignore[arg-type]
        ir_version=program.ir_version,
        opset_imports=[onnx.helper.make_opsetid(*opset) for opset in program.opset_imports.items()],
    )
    try:
        inferred = onnx.shape_inference.infer_shapes(proto, data_prop=True).graph
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        raise Refused(f"the graph's types or shapes contradict each other: {one_line(error)}", ("model",)) from None

    values = values_by_name(program)
    learnt = 0
    for info in (*inferred.value_info, *inferred.output):
        value = values.get(info.name)
        if value is None or value.producer() is None or not info.type.HasField("tensor_type"):
            continue
        before = (value.dtype, value.shape)
        if info.type.tensor_type.elem_type:
            value.type = ir.TensorType(ir.DataType(info.type.tensor_type.elem_type))
        if (shape := ir.serde.deserialize_type_proto_for_shape(info.type)) is not None:
            # ONNX makes up names for unknown sizes, and would make up the same ones for other sizes next time.
            value.shape = ir.Shape([None if str(size).startswith("unk__") else size for size in shape])
        learnt += before != (value.dtype, value.shape)
    return learnt
