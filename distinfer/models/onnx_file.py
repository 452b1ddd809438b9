"""Reads an ONNX file. Weights in external files stay there until they are needed."""

import os
from collections.abc import Callable
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx_ir.passes import common

from distinfer.errors import Refused, one_line
from distinfer.program.collectives import DOMAIN, is_collective
from distinfer.program.graph import Program
from distinfer.program.inference import infer_shapes

_AT = ("model",)
_DEFAULT_OPSET = 17


def load_onnx(path: Path, download: Callable[[list[str]], object] | None = None) -> tuple[Program, dict[str, Path]]:
    """Returns the program and its weight files, by the names that the graph knows them by."""
    try:
        program = _deserialised(onnx.load(path, format="protobuf", load_external_data=False))
    except OSError as error:
        raise Refused(f"cannot read {path}: {error.strerror}", _AT) from None
    except (DecodeError, ir.serde.SerdeError):
        with open(path, "rb") as file:
            is_pointer = file.read(23) == b"version https://git-lfs"
        cause = "a Git LFS pointer; run 'git lfs pull'" if is_pointer else "not an ONNX model, or is cut short"
        raise Refused(f"{path} is {cause}", _AT) from None
    if not program.graph.outputs and not any(map(is_collective, program.graph)):
        raise Refused(f"{path} is not an ONNX model, or its graph has no output", _AT)
    _normalise(program)
    weight_files = _find_weights(program, path, download)
    infer_shapes(program)
    return program, weight_files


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


def _find_weights(program: Program, path: Path, download: Callable[[list[str]], object] | None) -> dict[str, Path]:
    external = {
        value: value.const_value
        for value in program.graph.initializers.values()
        if isinstance(value.const_value, ir.ExternalTensor)
    }
    names = sorted({os.path.normpath(tensor.location) for tensor in external.values()})
    if outside := [name for name in names if os.path.isabs(name) or name.split(os.sep)[0] == ".."]:
        raise Refused(f"the weight file '{outside[0]}' lies outside the model's folder", _AT)
    if names and download:
        download(names)
    files = {name: path.parent / name for name in names}
    for value, tensor in external.items():
        file = files[os.path.normpath(tensor.location)]
        real = file.resolve()
        if not real.is_file():
            raise Refused(f"the model's weight file {file} is missing", _AT)
        # The Hub's cache links both the graph and its weights to files in one other folder.
        if not real.is_relative_to(path.parent.resolve()) and real.parent != path.resolve().parent:
            raise Refused(f"the weight file {file} is a link that leads outside the model's folder", _AT)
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
