"""Reads one model in whichever format it has, with the options that the job gives its loader."""

from collections.abc import Mapping
from pathlib import Path

from distinfer.errors import Refused, suggest
from distinfer.job.model import LoaderOptions
from distinfer.models.onnx_file import load_onnx, load_onnx_bytes
from distinfer.models.paddle.layouts import COPIED_PROGRAM, PLAIN_PROGRAM, is_program, starts_as_program
from distinfer.models.weight_files import Download
from distinfer.program.graph import Program, name_of
from distinfer.program.plan import GRAPH_FILE

_AT = ("model",)


def read_file(
    path: Path, options: LoaderOptions, by_rows: bool, download: Download | None = None
) -> tuple[Program, dict[str, Path]]:
    """Returns the program and its files, by the names that they have in a copy. `by_rows` is as a job reads it."""
    if is_program(path):
        from distinfer.models.paddle.loading import load_paddle  # so that an ONNX model does not pay for the importer

        return load_paddle(path, options, by_rows, download)
    _refuse_paddle_options(options)
    program, weights = load_onnx(path, download, briefly=by_rows)
    return program, {**weights, GRAPH_FILE: path}


def read_bytes(data: bytes, params: bytes | None, options: LoaderOptions) -> Program:
    if not starts_as_program(data):
        _refuse_paddle_options(options.model_copy(update={"params": params}))
        return load_onnx_bytes(data)
    from distinfer.models.paddle.loading import load_paddle_bytes

    require_inputs(options, program := load_paddle_bytes(data, params, options))
    return program


def holds_program(files: Mapping[str, Path]) -> bool:
    return not files.keys().isdisjoint((GRAPH_FILE, COPIED_PROGRAM, PLAIN_PROGRAM))


def read_again(files: Mapping[str, Path], options: LoaderOptions) -> Program:
    """By rows, from the files that `read_file` found or from a copy of them."""
    if GRAPH_FILE in files:
        return load_onnx(files[GRAPH_FILE], briefly=True)[0]
    from distinfer.models.paddle.loading import reload_paddle

    return reload_paddle(files, options)


def require_inputs(options: LoaderOptions, program: Program) -> None:
    inputs = list(map(name_of, program.graph.inputs))
    for name in options.shapes:
        if name not in inputs:
            raise Refused(f"the model has no input '{name}'; {suggest(name, inputs)}", (*_AT, "shapes"))


def _refuse_paddle_options(options: LoaderOptions) -> None:
    for key in LoaderOptions.model_fields:
        if getattr(options, key):
            raise Refused(f"'{key}' is for Paddle models, and this one is ONNX", (*_AT, key))
