"""Reads an ONNX file. Weights in external files stay there until they are needed."""

import os
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx_ir.passes import common

from distinfer.errors import Refused, one_line
from distinfer.models.weight_files import Download, refuse_pointer, weight_files
from distinfer.program.collectives import DOMAIN, is_collective
from distinfer.program.graph import Program
from distinfer.program.inference import infer_shapes

_AT = ("model",)
_DEFAULT_OPSET = 17


def load_onnx(path: Path, download: Download | None = None) -> tuple[Program, dict[str, Path]]:
    """Returns the program and its weight files, by the names that the graph knows them by."""
    try:
        program = _parse(path.read_bytes(), path)
    except OSError as error:
        raise Refused(f"cannot read {path}: {error.strerror}", _AT) from None
    files = _find_weights(program, path, download)
    infer_shapes(program)
    return program, files


def load_onnx_bytes(data: bytes) -> Program:
    program = _parse(data, "the model")
    if _external_weights(program):
        raise Refused("the model keeps its weights in other files, so it must be loaded from its path", _AT)
    infer_shapes(program)
    return program


def _parse(data: bytes, origin: Path | str) -> Program:
    refuse_pointer(data, origin)
    try:
        program = _deserialised(onnx.load_model_from_string(data))
    except (DecodeError, ir.serde.SerdeError):
        raise Refused(f"{origin} is not an ONNX model, or is cut short", _AT) from None
    if not program.graph.outputs and not any(map(is_collective, program.graph)):
        raise Refused(f"{origin} is not an ONNX model, or its graph has no output", _AT)
    _normalise(program)
    return program


def _deserialised(proto: onnx.ModelProto) -> Program:
    """onnx-ir has no type for the maps of a scikit-learn model, so a ZipMap's result goes without one."""
    for info in (*proto.graph.input, *proto.graph.output, *proto.graph.value_info):
        if info.type.HasField("map_type") or info.type.sequence_type.elem_type.HasField("map_type"):
            if info in proto.graph.input:
                raise Refused(f"the input '{info.name}' is a map, which no feed fills", _AT)
            info.ClearField("type")
    return ir.serde.deserialize_model(proto)


def _normalise(program: Program) -> None:
    """Leaves one flat, sorted graph with unique names, whose constants are all initializers."""
    program.ir_version = max(program.ir_version, 4)  # before 4, each initializer had to be an input
    try:
        ir.passes.Sequential(
            common.InlinePass(),
            common.RemoveInitializersFromInputsPass(),
            common.TopologicalSortPass(),
            common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
            common.LiftSubgraphInitializersToMainGraphPass(),
            common.NameFixPass(),
        )(program)
    except ir.passes.PassError as error:
        raise Refused(f"the graph is not valid: {one_line(error.__cause__ or error)}", _AT) from None
    if any(map(is_collective, program.graph.all_nodes())):
        program.opset_imports.setdefault(DOMAIN, 1)
    program.opset_imports.setdefault("", program.opset_imports.pop("ai.onnx", _DEFAULT_OPSET))


def _external_weights(program: Program) -> dict[ir.Value, ir.ExternalTensor]:
    weights = program.graph.initializers.values()
    return {value: value.const_value for value in weights if isinstance(value.const_value, ir.ExternalTensor)}


def _find_weights(program: Program, path: Path, download: Download | None) -> dict[str, Path]:
    external = _external_weights(program)
    files = weight_files(path, sorted({os.path.normpath(tensor.location) for tensor in external.values()}), download)
    for value, tensor in external.items():
        file = files[os.path.normpath(tensor.location)]
        real = file.resolve()
        if real.stat().st_nlink > 1:
            raise Refused(f"the weight file {file} has several hard links, which ONNX does not read; copy it", _AT)
        if real.stat().st_size < (tensor.offset or 0) + tensor.nbytes:
            raise Refused(f"the model's weight file {file} is cut short", _AT)
        value.const_value = ir.ExternalTensor(
            real.name,
            tensor.offset,
            tensor.length,
            tensor.dtype,
            shape=tensor.shape,
            name=tensor.name,
            base_dir=real.parent,
        )
        if tensor.nbytes <= 1024:  # shape inference must see the values of small constants
            value.const_value = ir.Tensor(value.const_value.numpy().copy(), tensor.dtype, name=tensor.name)
    return files
