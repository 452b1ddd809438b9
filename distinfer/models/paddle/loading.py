"""Finds the files of a Paddle model, and loads it from them or from bytes."""

import os
import runpy
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from distinfer.errors import Refused, one_line
from distinfer.job.model import LoaderOptions
from distinfer.models.paddle.importer import import_program, require_lowerings
from distinfer.models.paddle.layouts import COPIED_PARAMETERS, COPIED_PROGRAM, PLAIN_PROGRAM, combined_names, is_json
from distinfer.models.paddle.legacy import read_legacy
from distinfer.models.paddle.lowering import Lowering, lowerings_among
from distinfer.models.paddle.operators import LOWERINGS
from distinfer.models.paddle.parameters import Store, mapped, read_parameters
from distinfer.models.paddle.pir import read_pir
from distinfer.models.paddle.source import Source, Unusable, walk
from distinfer.models.weight_files import Download, refuse_pointer, weight_files
from distinfer.program.graph import Program
from distinfer.program.plan import GRAPH_FILE

_AT = ("model",)


def load_paddle_bytes(program: bytes, parameters: bytes | None, options: LoaderOptions) -> Program:
    source = _parse(program, "the program")
    if source.parameters and parameters is None:
        raise Refused("the Paddle program has parameters, but their bytes were not given", _AT)
    return _import(source, lambda: [("the weight data", memoryview(parameters or b""), source.parameters)], options)


def load_paddle(
    path: Path, options: LoaderOptions, by_rows: bool, download: Download | None = None
) -> tuple[Program, dict[str, Path]]:
    """Returns the program and its files, by the names that they have in a copy."""
    source = _parse(bytes(mapped(path)), path)
    files = _find_files(path, source, options, download)

    def stores() -> list[Store]:
        if COPIED_PARAMETERS in files:
            return [(str(files[COPIED_PARAMETERS]), mapped(files[COPIED_PARAMETERS]), source.parameters)]
        return [(str(files[name]), mapped(files[name]), [name]) for name in source.parameters if name in files]

    return _import(source, stores, options, by_rows), files


def reload_paddle(files: Mapping[str, Path], options: LoaderOptions) -> Program:
    """From the files that `load_paddle` found, or a copy of them."""
    options = options.model_copy(
        update={"params": str(files[COPIED_PARAMETERS]) if COPIED_PARAMETERS in files else None}
    )
    return load_paddle(files.get(PLAIN_PROGRAM) or files[COPIED_PROGRAM], options, by_rows=True)[0]


def _parse(data: bytes, origin: Path | str) -> Source:
    refuse_pointer(data, origin)
    try:
        return read_pir(data) if is_json(data) else read_legacy(data)
    except Unusable as fault:
        raise Refused(f"{origin} cannot be read: {fault}", _AT) from None


def _find_files(path: Path, source: Source, options: LoaderOptions, download: Download | None) -> dict[str, Path]:
    if options.params:
        return {COPIED_PROGRAM: path, COPIED_PARAMETERS: Path(options.params)}
    candidates = [name for name in combined_names(path.name) if name not in source.parameters]
    if download:
        download(candidates)
    if combined := [path.parent / name for name in candidates if (path.parent / name).is_file()]:
        return {COPIED_PROGRAM: path, COPIED_PARAMETERS: combined[0]}
    read = {name for operation in walk(source.operations) for name in operation.reads}.union(source.outputs)
    names = [name for name in source.parameters if name in read]
    if names and path.suffix and not os.path.lexists(path.parent / names[0]):
        raise Refused(f"{path} has no {candidates[0]} beside it; name the parameters' file with model.params", _AT)
    if taken := [
        name
        for name in names
        if name in (PLAIN_PROGRAM, COPIED_PARAMETERS, GRAPH_FILE) or name.startswith("distinfer-")
    ]:
        raise Refused(f"a parameter in a file of its own cannot be called '{taken[0]}'", _AT)
    return {**weight_files(path, names, download), PLAIN_PROGRAM: path}


def _import(
    source: Source,
    stores: Callable[[], Sequence[Store]],
    options: LoaderOptions,
    by_rows: bool = False,
) -> Program:
    table = LOWERINGS | (_own_lowerings(options.operators) if options.operators else {})
    require_lowerings(source, table)
    weights = read_parameters(stores(), source.variables, options.uint8_folds)
    return import_program(source, weights, table, options.shapes, by_rows)


def _own_lowerings(path: str) -> dict[str, Lowering]:
    at = (*_AT, "operators")
    try:
        found = lowerings_among(runpy.run_path(path).values())
    except Exception as error:
        raise Refused(f"loading {path} raised {type(error).__name__}: {one_line(error)}", at) from None
    if not found:
        raise Refused(f"{path} has no function that is marked with @lowering", at)
    return found
