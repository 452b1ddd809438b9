"""From the text of CSV cells to values. A column is numbers only if all of it is plainly so."""

import functools
import re
from collections.abc import Iterator, Sequence
from itertools import accumulate

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distinfer.data.arrays import one_value, to_arrow
from distinfer.data.formats.dialect import Dialect

_SEPARATOR = one_value(b"\xff")[0]  # which no UTF-8 holds


@functools.cache
def _patterns(decimal: str, thousands: str | None) -> dict[pa.DataType, str]:
    """Leading zeros, a plus sign, over 15 digits or the form `12e3` mark an id, which a number would change."""
    point, digits = re.escape(decimal), r"0|[1-9]\d{0,14}"
    if thousands:
        digits += rf"|[1-9]\d{{0,2}}(?:{re.escape(thousands)}\d{{3}}){{1,4}}"
    integer = rf"-?(?:{digits})"
    fraction = rf"[-+]?(?:(?:{digits}|[1-8]\d{{15}}){point}\d+|{point}\d+)(?:[eE][-+]?\d{{1,3}})?"
    number = rf"{integer}(?:[eE][-+]\d{{1,3}})?|{fraction}|-?(?:nan|NaN|inf|Inf|Infinity)"
    bare = {pa.int64(): integer, pa.float64(): number, pa.bool_(): "true|True|TRUE|false|False|FALSE"}
    return {kind: f" *(?:{pattern}) *" for kind, pattern in bare.items()}


def inferred(columns: Sequence[pa.Array], dialect: Dialect) -> list[tuple[pa.DataType, str | None]]:
    """For each column its type, and if that is text the first value that is no number."""
    present = [column.drop_null() if column.null_count else column for column in columns]
    # One search through each column's joined values is several times faster than one for each value.
    ends = to_arrow(np.array([0, *accumulate(map(len, present))], np.int32))
    texts = pc.binary_join(pa.ListArray.from_arrays(ends, pa.concat_arrays(present).view(pa.binary())), _SEPARATOR)
    patterns = _patterns(dialect.decimal, dialect.thousands)
    fits = {
        kind: pc.match_substring_regex(texts, rf"^{pattern}(?:\xff{pattern})*$").to_pylist()
        for kind, pattern in patterns.items()
    }
    number = re.compile(patterns[pa.float64()], re.ASCII)

    def verdict(place: int, cells: pa.Array) -> tuple[pa.DataType, str | None]:
        if not len(cells):
            return pa.null(), None
        if kinds := [kind for kind in patterns if fits[kind][place]]:
            return kinds[0], None
        return pa.string(), next(value for cell in cells if not number.fullmatch(value := cell.as_py()))

    return [verdict(place, cells) for place, cells in enumerate(present)]


def points_in(numbers: pa.Array) -> Iterator[str | None]:
    """If any has a point: the first where each may group thousands, and else None."""
    if len(pointed := numbers.filter(pc.match_substring(numbers, "."))):
        may_group = pc.all(pc.match_substring_regex(pointed, r"^ *[-+]?[1-9]\d{0,2}\.\d{3} *$")).as_py()
        yield pointed[0].as_py().strip() if may_group else None


def is_convertible(cells: pa.Array, kind: pa.DataType, dialect: Dialect) -> bool:
    """A cast alone would wrap `0xFF` round, take `1,5` for 15 where commas group digits, and overflow to infinity."""
    try:
        values = converted(cells, kind, dialect)
    except pa.ArrowInvalid:
        return False
    if not (pa.types.is_integer(kind) or pa.types.is_floating(kind)):
        return True
    misread = ["[xX]"]
    if dialect.decimal == "," and dialect.thousands != ".":
        misread.append(r"\.")
    if dialect.thousands:
        mark = re.escape(dialect.thousands)
        cells = pc.utf8_trim_whitespace(cells)
        # Groups of two are Indian, and never the last.
        misread += [rf"{mark}(?:\d?(?:\D|$)|\d\d(?:[^\d{mark}]|$)|\d{{4}})", rf"(?:^[-+]?0?|\d{{4}}){mark}"]
    if pc.any(pc.match_substring_regex(cells, "|".join(misread))).as_py():
        return False
    return not pc.any(pc.match_substring_regex(cells.filter(pc.is_inf(values)), r"\d")).as_py()


def converted(cells: pa.Array, kind: pa.DataType, dialect: Dialect) -> pa.Array:
    """Raises ArrowInvalid, which names the value."""
    if pa.types.is_null(kind):
        return pa.nulls(len(cells))
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind):
        if dialect.thousands:
            cells = pc.replace_substring(cells, dialect.thousands, "")
        if dialect.decimal == ",":
            cells = pc.replace_substring(cells, ",", ".")
    try:
        return cells.cast(kind)
    except pa.ArrowInvalid:
        return pc.utf8_trim_whitespace(cells).cast(kind)
