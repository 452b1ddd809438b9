"""Lists the input's files in the order that the output will have, and finds the schema that they share."""

import glob
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa

from distinfer.data.ahead import ahead
from distinfer.data.column_types import common_type, with_wide_dictionaries
from distinfer.data.formats import FORMATS
from distinfer.errors import Refused, listing, one_line
from distinfer.job.storage import Input

_AT = ("input",)
_LATER_SUFFIXES = {".csv", ".tsv", ".jsonl", ".ndjson"}
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


@dataclass(frozen=True)
class Stamp:
    """A file as it was when listed. One whose stamp differs has changed."""

    path: str
    size: int
    modified_ns: int

    @classmethod
    def of(cls, path: str) -> "Stamp":
        status = os.stat(path)
        return cls(path, status.st_size, status.st_mtime_ns)


@dataclass(frozen=True)
class InputFile:
    stamp: Stamp
    format: str
    blocks: tuple[int, ...]
    nbytes: int
    keys: dict[str, str | None] = field(default_factory=dict)  # from `key=value` folders

    @property
    def rows(self) -> int:
        return sum(self.blocks)


class Dataset:
    def __init__(self, source: Input, output: str) -> None:
        self.files: list[InputFile] = []
        self.notes: list[str] = []
        self._schemas: dict[pa.Schema, str] = {}  # each with the first file that has it
        roots = {path: root for location in source.path for path, root in _expand(location, output)}
        skipped, paths, latest = [], sorted(roots), None
        for path, found in zip(paths, ahead(lambda path: _inspect(path, roots[path], source), paths), strict=True):
            if found is None:
                skipped.append(os.path.basename(path))
            else:
                self.files.append(found[0])
                if found[1] != latest:  # hashing a schema is slow, and neighbours mostly agree
                    self._schemas.setdefault((latest := found[1]).remove_metadata(), path)
        if not self.files:
            others = f", only {listing(skipped, 3)}; other formats are not yet supported" if skipped else ""
            raise Refused(f"no Parquet or Arrow file in {listing(source.path, 3)}{others}", _AT)
        if skipped:
            self.notes.append(f"not read, as they are neither Parquet nor Arrow: {listing(skipped, 3)}")
        self._key_types = _key_types(self.files)
        self.columns = list(dict.fromkeys([*(n for schema in self._schemas for n in schema.names), *self._key_types]))
        self.rows = sum(file.rows for file in self.files)

    def schema(self, columns: Sequence[str]) -> pa.Schema:
        """A file that lacks a column gives nulls for it."""
        return pa.schema([self._field(name) for name in columns])

    def _field(self, name: str) -> pa.Field:
        found, found_in = None, ""
        for schema, path in self._schemas.items():
            if schema.names.count(name) > 1:
                raise Refused(f"{path} has several columns named '{name}'", _AT)
            if name not in schema.names:
                continue
            own = schema.field(name)
            kind = with_wide_dictionaries(own.type)
            if found is not None and (kind := common_type(found.type, kind)) is None:
                raise Refused(f"the column '{name}' is {found.type} in {found_in}, but {own.type} in {path}", _AT)
            if found is None or kind != found.type:
                found, found_in = own.with_type(kind), path
        return pa.field(name, self._key_types[name]) if found is None else found.with_nullable(True)


def _inspect(path: str, root: str, source: Input) -> tuple[InputFile, pa.Schema] | None:
    if (format_name := source.format or _format_of(path, named=path in source.path)) is None:
        return None
    try:
        stamp, contents = Stamp.of(path), FORMATS[format_name].inspect(path)
    except (OSError, pa.ArrowException) as error:
        raise Refused(f"cannot read {path} as {format_name}: {one_line(error)}", _AT) from None
    folders = (part.partition("=") for part in path.removeprefix(root).split(os.sep)[:-1])
    keys = {key: None if value == _HIVE_NULL else unquote(value) for key, equals, value in folders if key and equals}
    return InputFile(stamp, format_name, contents.blocks, contents.nbytes, keys), contents.schema


def _key_types(files: list[InputFile]) -> dict[str, pa.DataType]:
    """A key is an integer only where that loses nothing, so `007` stays text."""
    types = {key: pa.int64() for file in files for key in file.keys}
    for file in files:
        for key, value in file.keys.items():
            if value is not None and not (value.isdecimal() and len(value) < 19 and str(int(value)) == value):
                types[key] = pa.string()
    return types


def _expand(location: str, output: str) -> Iterator[tuple[str, str]]:
    """Files, each with the folder that its location names."""
    if os.path.exists(location):
        matches, root = [location], location if os.path.isdir(location) else os.path.dirname(location)
    else:
        # The part that exists is taken literally, whatever characters it has.
        root = str(next(parent for parent in Path(location).parents if parent.is_dir()))
        found = glob.glob(os.path.relpath(location, root), root_dir=root, recursive=True)
        matches = [os.path.join(root, name) for name in found if not any(map(_is_hidden, Path(name).parts))]
    if not matches:
        raise Refused(f"{location} {'matches no file' if glob.has_magic(location) else 'does not exist'}", _AT)
    real_output = Path(output).resolve()
    for match in matches:
        for path in _walk(match) if os.path.isdir(match) else [match]:
            yield path, root
        real = Path(match).resolve()
        if real_output.is_relative_to(real) or real.is_relative_to(real_output):
            raise Refused(f"the output and the input {match} lie one inside the other", ("output",))


def _walk(folder: str) -> Iterator[str]:
    def unreadable(error: OSError) -> None:
        raise Refused(f"cannot list {error.filename}: {error.strerror}", _AT)

    visited = set()
    for parent, folders, names in os.walk(folder, onerror=unreadable, followlinks=True):
        if (real := os.path.realpath(parent)) in visited:
            raise Refused(f"{parent} is a link to a folder that the input holds already", _AT)
        visited.add(real)
        folders[:] = [name for name in folders if not _is_hidden(name)]
        yield from (os.path.join(parent, name) for name in names if not _is_hidden(name))


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or (name.startswith("_") and "=" not in name)


def _format_of(path: str, named: bool) -> str | None:
    """None for a file in a folder that is plainly no data, such as a README."""
    suffixes = [suffix.lower() for suffix in Path(path).suffixes]
    if suffixes and (name := next((n for n, known in FORMATS.items() if suffixes[-1] in known.suffixes), None)):
        return name
    if later := _LATER_SUFFIXES.intersection(suffixes[-2:]):
        raise Refused(f"{path}: {later.pop()} input is not yet supported; give Parquet or Arrow files only", _AT)
    try:
        with open(path, "rb") as file:
            start = file.read(6)
    except OSError as error:
        raise Refused(f"cannot read {path}: {error.strerror}", _AT) from None
    name = next((name for name, known in FORMATS.items() if start.startswith(known.magic)), None)
    if name and suffixes and not named:  # perhaps a backup, whose rows would be scored twice
        raise Refused(f"{path} holds {name} under another ending; move it, or set 'input.format' to read it", _AT)
    if name is None and named:
        raise Refused(f"{path} is neither a Parquet nor an Arrow file", _AT)
    return name
