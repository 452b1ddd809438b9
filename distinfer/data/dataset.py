"""The input's files in the order that the output will have, and the schema that they share."""

import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import accumulate, groupby, pairwise
from urllib.parse import unquote

import pyarrow as pa

from distinfer.data.ahead import ahead
from distinfer.data.arrays import one_value
from distinfer.data.column_types import common_type, map_type, with_wide_dictionaries
from distinfer.data.formats import FORMATS
from distinfer.data.formats.base import Contents, Unreadable, too_large
from distinfer.data.formats.parquet import outgrows_nanoseconds
from distinfer.data.formats.text import BLOCK_BYTES
from distinfer.data.formats.text_types import settled
from distinfer.data.input_file import InputFile
from distinfer.data.listing import Found, find_files
from distinfer.data.storage import Stores
from distinfer.errors import Refused, byte_size, one_line, suggest
from distinfer.job.storage import Input

__all__ = ["Dataset", "InputFile"]

_AT = ("input",)
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
_MOST_NOTES = 5


class Dataset:
    def __init__(self, source: Input, output: str, limit: int | None = None) -> None:
        """With `limit`, it has only its first rows, but the columns and types of all."""
        self.files: list[InputFile] = []
        self._source, self._stores = source, Stores((*source.path, *source.buckets), source)
        # Each with the first file that has it, and apart by whether its types are inferred.
        self._schemas: dict[tuple[pa.Schema, bool], str] = {}
        self._oversized: dict[str, str] = {}
        self._why_text: dict[str, str] = {}
        self._lone_keys: dict[tuple[str, str], str] = {}  # each key and value, with a file that lacks that column
        found, left_out = find_files(source, self._stores, Stores.path_of(output))
        notes, latest, keys_in = list[str](), None, functools.cache(_keys)
        first_header: tuple[str, list[str]] | None = None
        for file, contents in zip(found, self._inspected(found), strict=True):
            stamp, path = contents.stamp, contents.stamp.path
            keys = keys_in(os.path.dirname(path).removeprefix(file.root))
            self.files.append(
                InputFile(
                    stamp, file.format, contents.blocks, contents.nbytes, keys, source, self._stores, contents.layout
                )
            )
            if (file.format, contents.schema) != latest:  # hashing a schema is slow, and neighbours mostly agree
                self._schemas.setdefault((contents.schema.remove_metadata(), FORMATS[file.format].is_text), path)
                latest = (file.format, contents.schema)
                if file.format in ("csv", "tsv") and contents.schema.names:
                    first_header = first_header or (path, contents.schema.names)
                    _require_header(path, contents.schema.names, *first_header)
            for key, value in keys.items():
                if value is not None and not contents.schema.get_all_field_indices(key):
                    self._lone_keys.setdefault((key, value), path)
            for name, size in contents.oversized.items():
                self._oversized.setdefault(name, f"'{name}' in {path}, with {byte_size(size)} a row,")
            for name in contents.why_text.keys() - self._why_text.keys():
                self._why_text[name] = f"{path} has '{one_line(contents.why_text[name], 40)}' in it"
            notes += contents.notes if stamp.size or file.format == "images" else [f"{path} is empty"]
        self.notes = notes[:_MOST_NOTES]
        if len(notes) > _MOST_NOTES:
            self.notes.append(f"and {len(notes) - _MOST_NOTES:,} more such notes on input files")
        self.notes += left_out
        self._key_types = _key_types(self.files, source.types)
        names = (name for schema, _ in self._schemas for name in schema.names)
        self.columns = list(dict.fromkeys([*names, *self._key_types]))
        self.files = self.files if limit is None else list(_first_rows(self.files, limit))
        self.rows = sum(file.rows for file in self.files)
        self._require_known_types()

    def schema(self, columns: Sequence[str]) -> pa.Schema:
        """A file that lacks a column gives nulls for it."""
        return pa.schema([self._field(name) for name in columns])

    def type_advice(self, name: str) -> str:
        """The closing words of a message about a column's type, where that was inferred; else nothing."""
        if name in self._why_text:
            options = "'input.nulls', 'input.decimal', 'input.thousands' or 'input.types'"
            return f". It is text since {self._why_text[name]}; {options} can make it numbers"
        return ". 'input.types' sets the type of a column" if name in self._inferred else ""

    @functools.cached_property
    def _inferred(self) -> set[str]:
        return {*self._key_types, *(name for schema, is_text in self._schemas if is_text for name in schema.names)}

    def _require_known_types(self) -> None:
        for name in self._source.types:
            if name not in self._inferred and self.rows:
                cause = (
                    "has its type from its file"
                    if name in self.columns
                    else f"is unknown; {suggest(name, self.columns)}"
                )
                raise Refused(f"the column '{name}' {cause}", (*_AT, "types", name))

    def _inspected(self, found: Sequence[Found]) -> Iterator[Contents]:
        def inspect(file: Found) -> Contents:
            with self._reading(file.stamp.path, file.format):
                return FORMATS[file.format].inspect(self._stores.holding(file.stamp.path), file.stamp, self._source)

        def kind(file: Found) -> tuple[bool, bool]:
            # A long text has threads for its blocks, and only in this thread does Ctrl-C stop it.
            alone = file.format == "images" or (FORMATS[file.format].is_text and file.stamp.size > BLOCK_BYTES)
            return alone, self._stores.holding(file.stamp.path).is_remote

        for (alone, is_remote), run in groupby(found, kind):
            files = list(run)
            yield from map(inspect, files) if alone else ahead(inspect, files, is_remote)

    @contextmanager
    def _reading(self, path: str, format_name: str) -> Iterator[None]:
        try:
            yield
        except (OSError, pa.ArrowException, Unreadable) as error:
            cause = self._stores.holding(path).explain(error)
            raise Refused(f"cannot read {path} as {format_name}: {cause}", _AT) from None

    def _field(self, name: str) -> pa.Field:
        if name in self._oversized:
            raise Refused(too_large(self._oversized[name], self._source), _AT)
        found, found_in = None, ""
        for own, path in self._fields_named(name):
            kind = with_wide_dictionaries(own.type)
            if found is not None and (kind := common_type(found.type, kind)) is None:
                raise Refused(f"the column '{name}' is {found.type} in {found_in}, but {own.type} in {path}", _AT)
            if found is None or kind != found.type:
                found, found_in = own.with_type(kind), path
        lone = {value: path for (key, value), path in self._lone_keys.items() if key == name}
        if found is None or (lone and pa.types.is_null(found.type)):
            return pa.field(name, self._key_types[name])
        for value, path in lone.items():
            try:
                one_value(value).cast(found.type)
            except pa.ArrowException:
                cause = f"is {found.type} in {found_in}, but '{value}' in the folder of {path}"
                raise Refused(f"the column '{name}' {cause}{self.type_advice(name)}", _AT) from None
        if name in self._int96_columns and self._needs_microseconds:
            found = found.with_type(map_type(found.type, _in_microseconds, pa.list_))
        return found.with_nullable(True)

    def _fields_named(self, name: str) -> list[tuple[pa.Field, str]]:
        """With the path of a file that has it. All text files agree on one."""
        stated, inferred = list[tuple[pa.Field, str]](), list[tuple[pa.Field, str]]()
        for (schema, is_text), path in self._schemas.items():
            if len(places := schema.get_all_field_indices(name)) > 1:
                raise Refused(f"{path} has several columns named '{name}'", _AT)
            (inferred if is_text else stated).extend((schema.field(place), path) for place in places)
        if inferred:
            kind = settled(field.type for field, _ in inferred)
            stated.append((pa.field(name, kind), next((p for f, p in inferred if f.type == kind), inferred[0][1])))
        return stated

    @functools.cached_property
    def _int96_columns(self) -> set[str]:
        return {name for file in self.files if file.format == "parquet" for name in file.layout}

    @functools.cached_property
    def _needs_microseconds(self) -> bool:
        def outgrows(file: InputFile) -> bool:
            with self._reading(file.stamp.path, file.format):
                return outgrows_nanoseconds(file)

        files = [file for file in self.files if file.format == "parquet" and file.layout]
        return any(ahead(outgrows, files, files[0].store.is_remote))


def _in_microseconds(leaf: pa.DataType) -> pa.DataType:
    return pa.timestamp("us", leaf.tz) if pa.types.is_timestamp(leaf) and leaf.unit == "ns" else leaf


def _keys(folders: str) -> dict[str, str | None]:
    parts = (part.partition("=") for part in folders.split("/"))
    return {key: None if value == _HIVE_NULL else unquote(value) for key, equals, value in parts if key and equals}


def _key_types(files: Sequence[InputFile], stated: Mapping[str, str]) -> dict[str, pa.DataType]:
    """A key is an integer only where that loses nothing, so `007` stays text."""
    types: dict[str, pa.DataType] = {}
    for key, value in dict.fromkeys(pair for file in files for pair in file.keys.items()):
        types.setdefault(key, pa.type_for_alias(stated.get(key, "int64")))
        if value is not None and key in stated:
            try:
                one_value(value).cast(types[key])
            except pa.ArrowInvalid:
                raise Refused(f"the folder '{key}={value}' gives no {stated[key]}", (*_AT, "types", key)) from None
        elif value is not None and not (value.isdecimal() and len(value) < 19 and str(int(value)) == value):
            types[key] = pa.string()
    return types


def _require_header(path: str, names: list[str], first: str, first_names: list[str]) -> None:
    """`split` leaves the header in the first piece only, and each other would lose a row to it."""
    if set(names).isdisjoint(first_names):
        raise Refused(
            f"{path} has none of the columns of {first}, and starts with '{one_line(names[0], 40)}'; "
            "give each file the header, or none of them and set 'input.names'",
            _AT,
        )


def _first_rows(files: Sequence[InputFile], limit: int) -> Iterator[InputFile]:
    for file in files:
        ends = [min(end, limit) for end in accumulate(file.blocks, initial=0)]
        yield replace(file, blocks=tuple(b - a for a, b in pairwise(ends)))
        if (limit := limit - file.rows) <= 0:
            return
