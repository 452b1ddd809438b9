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
_SMALL_BYTES = 1024


def load_onnx(path: Path, download: Download | None = None, briefly: bool = False) -> tuple[Program, dict[str, Path]]:
    """Returns the program and its weight files, by the names that the graph knows them by.

    A program that is held only `briefly` also leaves the weights of the graph's own file there.
    """
    try:
        # ONNX reads no weights from a file with several hard links, or whose name is not text.
        can_stay = briefly and path.stat().st_nlink == 1 and path.name.isprintable()
        program = _parse(path.read_bytes(), path, path.name if can_stay else None)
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


def _parse(data: bytes, origin: Path | str, location: str | None = None) -> Program:
    refuse_pointer(data, origin)
    try:
        proto = onnx.load_model_from_string(data)
        program = _deserialised(_pointing_into(data, location, proto) if location else proto)
    except (DecodeError, ir.serde.SerdeError):
        raise Refused(f"{origin} is not an ONNX model, or is cut short", _AT) from None
    if not program.graph.outputs and not any(map(is_collective, program.graph)):
        raise Refused(f"{origin} is not an ONNX model, or its graph has no output", _AT)
    _normalise(program)
    return program


def _pointing_into(data: bytes, location: str, proto: onnx.ModelProto) -> onnx.ModelProto:
    """A copy whose large weights are places in the file that it was parsed from."""
    offset = 0
    for tensor in proto.graph.initializer:
        if len(raw := tensor.raw_data) > _SMALL_BYTES and (found := _place_of(raw, data, offset)) >= 0:
            onnx.external_data_helper.set_external_data(tensor, location, found, len(raw))
            tensor.ClearField("raw_data")
            offset = found + len(raw)
    return onnx.load_model_from_string(proto.SerializeToString())  # a message frees nothing until all of it goes


def _place_of(raw: bytes, data: bytes, start: int) -> int:
    """Searching for the whole of a large weight is slow, and its first bytes mostly tell."""
    found = data.find(raw[:_SMALL_BYTES], start)
    return found if data.startswith(raw, found) else data.find(raw, start)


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
    names = {os.path.normpath(tensor.location) for tensor in external.values()}
    files = weight_files(path, sorted(names - {path.name}), download)
    for value, tensor in external.items():
        file = path.parent / os.path.normpath(tensor.location)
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
        if tensor.nbytes <= _SMALL_BYTES:  # shape inference must see the values of small constants
            value.const_value = ir.Tensor(value.const_value.numpy().copy(), tensor.dtype, name=tensor.name)
    return files
