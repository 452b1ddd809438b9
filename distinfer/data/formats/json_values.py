"""Reads the JSON that pyarrow refuses or rounds: NaN, integers beyond 64 bits, and values of mixed type."""

import json
import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import pyarrow as pa

from distinfer.data.formats.text import BadRecord
from distinfer.data.formats.text_types import LONG_INTEGER, MOST_EXACT
from distinfer.job.storage import Input

_GAP = re.compile(r"[\s\ufeff\x1a]*")
_LINE = re.compile(r"[^\r\n]*")
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
MOST_DEPTH = 32  # Parquet allows 100 levels, and a list takes two


class _Number(str):
    """A number as it is written."""

    __slots__ = ()


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError("a key stands twice")
    return found


_DECODER = json.JSONDecoder(object_pairs_hook=_object, parse_int=_Number, parse_float=_Number, parse_constant=_Number)


def parse(data: bytes, options: Input) -> tuple[list[dict[str, Any]], int]:
    """The objects, and how many malformed lines were skipped."""
    text, rows, malformed, end = data.decode(), [], 0, 0
    while (start := _end_of(_GAP, text, end)) < len(text):
        try:
            row, end = _DECODER.raw_decode(text, start)
            if not isinstance(row, dict):
                raise ValueError("expected {...}")
            if _SURROGATE.search(text, start, end):
                json.dumps(row, ensure_ascii=False).encode()  # half a pair is no text
            rows.append(row)
        except (ValueError, RecursionError) as error:
            if options.malformed != "skip":
                cause = getattr(error, "msg", None) or getattr(error, "reason", error)
                advice = "set input.malformed=skip to leave such lines out"
                raise BadRecord(f"not a JSON object ({cause}); {advice}", len(text[:start].encode())) from None
            malformed, end = malformed + 1, _end_of(_LINE, text, start)
    return rows, malformed


def _end_of(pattern: re.Pattern[str], text: str, start: int) -> int:
    return found.end() if (found := pattern.match(text, start)) else start


def type_of(values: Sequence[Any], depth: int = 0) -> pa.DataType:
    """The type that holds all the values. Without any, that of rows is a struct."""
    values = [value for value in values if value is not None]
    if depth > MOST_DEPTH:
        raise BadRecord(f"here or below, a value is nested more than {MOST_DEPTH} deep", 0)
    if (kinds := set(map(type, values))) == {dict} or not depth:
        members = defaultdict(list)
        for name, member in (pair for value in values for pair in value.items()):
            members[name].append(member)
        return pa.struct({name: type_of(found, depth + 1) for name, found in members.items()})
    if kinds == {list}:
        return pa.list_(type_of([item for value in values for item in value], depth + 1))
    if kinds == {_Number}:
        return _number_type(values)
    return pa.null() if not kinds else pa.bool_() if kinds == {bool} else pa.string()


def _number_type(numbers: Sequence[str]) -> pa.DataType:
    integers = [int(number[:21]) for number in numbers if number.lstrip("-").isdecimal()]  # 21 places are too many
    least, most = min(integers, default=0), max(integers, default=0)
    if max(-least, most) < MOST_EXACT:
        return pa.int64() if len(integers) == len(numbers) else pa.float64()
    return LONG_INTEGER if len(integers) == len(numbers) and least >= -(2**63) and most < 2**63 else pa.string()


def table(rows: Sequence[dict[str, Any]], schema: pa.Schema) -> pa.Table:
    """Raises ArrowInvalid for a value that its type cannot hold."""
    if not schema:
        return pa.table({"rows": pa.nulls(len(rows))}).select([])
    return pa.table([_array([row.get(field.name) for row in rows], field.type) for field in schema], schema=schema)


def _array(values: Sequence[Any], kind: pa.DataType) -> pa.Array:
    if pa.types.is_null(kind):
        return pa.nulls(len(values))
    if not pa.types.is_nested(kind):
        texts = [value if value is None or isinstance(value, str) else _written(value) for value in values]
        return pa.array(texts, pa.string()).cast(kind)
    nulls = pa.array([value is None for value in values], pa.bool_())
    if pa.types.is_struct(kind):
        members = [_array([(value or {}).get(field.name) for value in values], field.type) for field in kind]
        return pa.StructArray.from_arrays(members, fields=list(kind), mask=nulls)
    offsets = pa.array([0, *accumulate(len(value or ()) for value in values)], pa.int32())
    items = _array([item for value in values for item in value or ()], kind.value_type)
    return pa.ListArray.from_arrays(offsets, items, mask=nulls).cast(kind)


def _written(value: Any) -> str:
    if isinstance(value, dict):
        return f"{{{','.join(f'{_written(name)}:{_written(member)}' for name, member in value.items())}}}"
    if isinstance(value, list):
        return f"[{','.join(map(_written, value))}]"
    return value if isinstance(value, _Number) else json.dumps(value, ensure_ascii=False)
