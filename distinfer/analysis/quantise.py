"""int8 and fp8, as Quantize/Dequantize pairs before products and convolutions."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx_ir as ir

from distinfer.analysis import job_steps
from distinfer.analysis.alarms import watch
from distinfer.program.graph import Builder, Program, name_of
from distinfer.program.lowering import QUANTISED, Lowering
from distinfer.program.support import Pass

OPERATORS = ("MatMul", "Gemm", "Conv")
_HEADROOM = {"int8": 1.25, "fp8": 8.0}  # fp8 loses no digits to a wider range
_OPSET = {"int8": 13, "fp8": 19}
_KINDS = {"int8": (ir.DataType.INT8, 127), "fp8": (ir.DataType.FLOAT8E4M3FN, 448)}
_FLOAT = ir.DataType.FLOAT


@dataclass(frozen=True)
class Scheme:
    """What a backend has kernels for. Those of a CPU take unsigned activations."""

    operators: tuple[str, ...] = OPERATORS
    unsigned: bool = False
    any_opset: bool = False
    seven_bit_weights: bool = False


def quantise_passes(lowering: Lowering, scheme: Scheme) -> dict[str, Pass]:
    if lowering.precision not in QUANTISED:
        return {}
    return {lowering.precision: partial(quantise, lowering=lowering, scheme=scheme)}


def quantisable(program: Program, operators: tuple[str, ...] = OPERATORS) -> list[ir.Node]:
    """Those with a weight. In a model that is quantised already, the weight comes from a Dequantize."""
    return [
        node
        for node in program.graph
        if node.op_type in operators and not node.domain and not name_of(node).startswith(f"{job_steps.PREFIX}/")
        if (x := node.inputs[0]) is not None and x.const_value is None and x.dtype == _FLOAT
        if (weight := node.inputs[1]) is not None and weight.const_value is not None
        if node.op_type == "Conv" or len(weight.const_value.shape) == 2
    ]


def quantise(program: Program, lowering: Lowering, scheme: Scheme) -> int:
    """Returns how many nodes now take narrow inputs. A value beyond its calibrated range sounds the alarm."""
    operators = tuple(name for name in scheme.operators if name not in lowering.deny)
    if not any(_name_of_input(node) in lowering.ranges for node in quantisable(program, operators)):
        return 0
    if not scheme.any_opset and program.opset_imports[""] < _OPSET[lowering.precision]:
        _raise_opset(program, _OPSET[lowering.precision])
    build, (kind, steps) = Builder(program, lowering.precision), _KINDS[lowering.precision]
    rounded: dict[ir.Value, ir.Value] = {}

    def paired(value: ir.Value) -> ir.Value:
        if value not in rounded:
            low, high = (_HEADROOM[lowering.precision] * end for end in lowering.ranges[name_of(value)])
            if scheme.unsigned:
                low, high = min(low, 0.0), max(high, 1e-30)
                step, own = (high - low) / 255, ir.DataType.UINT8
                zero = round(-low / step)
            else:
                high = max(-low, high, 1e-30)
                low, step, own, zero = -high, high / steps, kind, 0
            parameters = build.constant(step, _FLOAT), build.constant(zero, own)
            (narrow := build("QuantizeLinear", value, *parameters)).dtype = own
            rounded[value] = result = build("DequantizeLinear", narrow, *parameters)
            result.type, result.shape = value.type, value.shape
            watch(build, value, low - step, high + step)
        return rounded[value]

    nodes = [node for node in quantisable(program, operators) if _name_of_input(node) in lowering.ranges]
    for node in nodes:
        x, weight = node.inputs[:2]
        assert x is not None
        assert weight is not None
        axis = int(node.op_type == "MatMul" or (node.op_type == "Gemm" and not node.attributes.get_int("transB", 0)))
        node.replace_input_with(0, paired(x))
        node.replace_input_with(1, _narrow_weight(build, weight, axis, kind, steps >> scheme.seven_bit_weights))
    program.graph.sort()
    return len(nodes)


def _name_of_input(node: ir.Node) -> str | None:
    return None if node.inputs[0] is None else node.inputs[0].name


def _narrow_weight(build: Builder, weight: ir.Value, axis: int, kind: ir.DataType, steps: int) -> ir.Value:
    """With a scale for each output."""
    assert weight.const_value is not None
    data = weight.const_value.numpy()
    others = tuple(other for other in range(data.ndim) if other != axis)
    scales = np.maximum(np.abs(data).max(others, keepdims=True), np.float32(1e-30)) / np.float32(steps)
    narrow = (np.rint(data / scales) if kind == ir.DataType.INT8 else data / scales).astype(kind.numpy())
    zeros = build.constant(np.zeros(scales.size), kind)
    result = build(
        "DequantizeLinear", build.constant(narrow, kind), build.constant(scales.ravel(), _FLOAT), zeros, axis=axis
    )
    result.type, result.shape = weight.type, weight.shape
    return result


def _raise_opset(program: Program, opset: int) -> None:
    from onnx_ir.passes import common
    from onnxscript import version_converter

    from distinfer.program.inference import infer_shapes

    version_converter.convert_version(program, opset, fallback=True)
    if program.opset_imports[""] != opset:
        raise ValueError(f"the graph cannot be converted to opset {opset}")
    program.ir_version = max(program.ir_version, 9)
    common.NameFixPass()(program)
    infer_shapes(program)
