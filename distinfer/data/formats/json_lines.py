"""JSON Lines. pyarrow reads a block where it can do so exactly, and Python's own parser reads the others."""

import re
from dataclasses import dataclass
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from distinfer.data.column_types import leaves, map_type
from distinfer.data.formats import json_values
from distinfer.data.formats.base import Contents, Format, ReadBlocks, Unreadable
from distinfer.data.formats.findings import Findings
from distinfer.data.formats.text import BadRecord, Text
from distinfer.data.formats.text_types import LONG_INTEGER, MOST_EXACT
from distinfer.data.input_file import InputFile
from distinfer.data.storage import Stamp, Store
from distinfer.errors import one_line
from distinfer.job.storage import Input


@dataclass(frozen=True, slots=True)
class _Layout:
    names: tuple[str, ...]
    offsets: tuple[int, ...]


class JsonLines(Format):
    is_text = True

    def inspect(self, store: Store, listed: Stamp, options: Input) -> Contents:
        with store.open(listed.path) as source:
            text = Text(source, stamp := store.stamp(listed.path, source), options)
            if re.match(rb"\s*\[", (head := text.head()).data):
                raise Unreadable("it holds a JSON array, not one object a line; `jq -c '.[]'` converts it")
            found = text.scan(head, _whole, partial(_examine, options))
        layout, notes = _Layout(tuple(found.types), tuple(found.offsets)), found.notes(stamp.path)
        return Contents(stamp, pa.schema(found.types), tuple(found.blocks), found.offsets[-1], layout, notes)

    def open(self, file: InputFile, source: pa.NativeFile, wanted: pa.Schema) -> ReadBlocks:
        text = Text(source, file.stamp, file.options)
        schema = pa.schema([field for field in wanted if field.name in file.layout.names])

        def table_of(number: int, data: bytes) -> pa.Table:
            table = _parsed(data, schema)
            if table is None or len(table) != file.blocks[number]:
                table = json_values.table(json_values.parse(data, file.options)[0], schema)
            return table

        return partial(text.parsed, file.layout.offsets, table_of)


def _whole(data: bytes, ended: bool) -> int:
    if ended:
        return len(data)
    # Before a line that starts an object, so that one which spans lines is not cut.
    return data.rfind(b"\n{") + 1 or data.rfind(b"\r{") + 1 or data.rfind(b"\n") + 1


def _parsed(data: bytes, schema: pa.Schema | None) -> pa.Table | None:
    fields = "infer" if schema is None else "ignore"
    try:
        return pa.json.read_json(
            pa.BufferReader(data),
            pa.json.ReadOptions(use_threads=False, block_size=len(data) + 1),
            pa.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior=fields),
        )
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        return None


def _examine(options: Input, data: bytes) -> Findings:
    table = _parsed(data, None)
    kinds = {} if table is None else {name: _exact_type(table[name]) for name in table.column_names}
    if table is not None and all(kind is not None for kind in kinds.values()):
        found = Findings([len(table)], kinds)
    else:
        rows, malformed = json_values.parse(data, options)
        found = Findings([len(rows)], {field.name: field.type for field in json_values.type_of(rows)}, malformed)
    for name in [name for name in found.types if name in options.types]:
        found.types[name] = pa.type_for_alias(options.types[name])
        try:
            _require_convertible(data, name, found.types[name], options)
        except pa.ArrowInvalid as error:
            raise BadRecord(f"here or below, '{name}' is no {options.types[name]}: {one_line(error)}", 0) from None
    return found


def _require_convertible(data: bytes, name: str, kind: pa.DataType, options: Input) -> None:
    schema = pa.schema({name: pa.float64() if kind == pa.float32() else kind})
    if (table := _parsed(data, schema)) is None:
        table = json_values.table(json_values.parse(data, options)[0], schema)
    if kind == pa.float32():  # which would overflow to infinity
        finite = table[name].filter(pc.is_finite(table[name]))
        if len(too_large := finite.filter(pc.is_inf(finite.cast(kind)))):
            raise pa.ArrowInvalid(f"{too_large[0]} is too large")


def _exact_type(column: pa.ChunkedArray) -> pa.DataType | None:
    """None where pyarrow may have rounded an integer, or the nesting is too deep. Dates stay text."""
    if _depth(column.type) > json_values.MOST_DEPTH:
        return None
    for leaf in (leaf for chunk in column.chunks for leaf in leaves(chunk)):
        if leaf.type in (pa.int64(), pa.float64()):
            least, most = (bound.as_py() or 0 for bound in pc.min_max(leaf).values())
            if max(-least, most) >= MOST_EXACT:
                return LONG_INTEGER if column.type == pa.int64() else None
    return map_type(column.type, lambda leaf: pa.string() if pa.types.is_timestamp(leaf) else leaf, pa.list_)


def _depth(kind: pa.DataType) -> int:
    return 1 + max((_depth(kind.field(place).type) for place in range(kind.num_fields)), default=0)
