"""Recognises a Paddle model among files, by the names that its exporters use."""

from collections.abc import Sequence
from pathlib import Path, PurePosixPath

_COMBINED_SUFFIX = ".pdiparams"
_COMBINED_NAMES = ("__params__", "params")
PLAIN_PROGRAM = "__model__"
# The names that a program and its combined parameters have in a copy, which is itself a Paddle model.
COPIED_PROGRAM, COPIED_PARAMETERS = "model.pdmodel", "model.pdiparams"
_BLOCK_TAG = b"\n"  # with which a legacy program starts, and no ONNX model can


def is_json(data: bytes) -> bool:
    return data[:1] != _BLOCK_TAG and data[:64].lstrip().startswith(b"{")


def starts_as_program(data: bytes) -> bool:
    return data[:1] == _BLOCK_TAG or is_json(data)


def is_program(path: Path) -> bool:
    if path.suffix in (".onnx", ".pdmodel", ".json") or path.name == PLAIN_PROGRAM:
        return path.suffix != ".onnx"
    try:
        with open(path, "rb") as file:
            return starts_as_program(file.read(64))
    except OSError:
        return False


def programs_among(names: Sequence[str]) -> list[str]:
    """Of a model that is there in both forms, the legacy one, whose inner tensors have names."""

    def counts(path: PurePosixPath) -> bool:
        if path.suffix == ".json":
            has = {suffix: str(path.with_suffix(suffix)) in names for suffix in (_COMBINED_SUFFIX, ".pdmodel")}
            return has[_COMBINED_SUFFIX] and not has[".pdmodel"]
        if path.name == "model":
            return any(str(path.with_name(name)) in names for name in _COMBINED_NAMES)
        return path.suffix == ".pdmodel" or path.name == PLAIN_PROGRAM

    return [name for name in names if counts(PurePosixPath(name))]


def program_meant_by(path: Path) -> Path:
    """Paddle's users name a model by its files' common prefix, or by either file."""
    prefix = path.with_suffix("") if path.suffix == _COMBINED_SUFFIX else None if path.exists() else path
    found = (Path(f"{prefix}{suffix}") for suffix in (".pdmodel", ".json") if prefix)
    return next((program for program in found if program.is_file()), path)


def combined_names(program: str) -> list[str]:
    """What the file with all parameters may be called. It lies beside the program."""
    return [PurePosixPath(program).stem + _COMBINED_SUFFIX, *_COMBINED_NAMES]
