"""From the text of CSV cells to values. A column is numbers only if all of it is plainly so."""

import functools
import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distinfer.data.arrays import one_value, to_arrow
from distinfer.job.storage import ReaderOptions

_SEPARATOR = one_value("\0")


@functools.cache
def _patterns(decimal: str, thousands: str | None) -> list[tuple[pa.DataType, str]]:
    """Leading zeros, a plus sign, over 15 digits or the form `12e3` mark an id, which a number would change."""
    point, digits = re.escape(decimal), r"0|[1-9]\d{0,14}"
    if thousands:
        digits += rf"|[1-9]\d{{0,2}}(?:\Q{thousands}\E\d{{3}}){{1,4}}"
    integer = rf"-?(?:{digits})"
    fraction = rf"[-+]?(?:(?:{digits}|[1-9]\d*){point}\d+|{point}\d+)(?:[eE][-+]?\d{{1,3}})?"
    number = rf"{integer}(?:[eE][-+]\d{{1,3}})?|{fraction}|-?(?:nan|NaN|inf|Inf|Infinity)"
    return [(pa.int64(), integer), (pa.float64(), number), (pa.bool_(), "true|True|TRUE|false|False|FALSE")]


def inferred(cells: pa.Array, options: ReaderOptions) -> tuple[pa.DataType, str | None]:
    """The type, and for text the first value that is no number."""
    if not len(present := cells.drop_null() if cells.null_count else cells):
        return pa.null(), None
    patterns = _patterns(options.decimal or ".", options.thousands)
    for part in (present[:1], present):  # the first value rules most types out
        # One search through all values is several times faster than one for each.
        as_list = pa.ListArray.from_arrays(to_arrow(np.array([0, len(part)], np.int32)), part)
        text = pc.binary_join(as_list, _SEPARATOR)
        for place, (_, pattern) in enumerate(patterns):
            if pc.match_substring_regex(text, rf"^ *(?:{pattern}) *(?:\x00 *(?:{pattern}) *)*$")[0].as_py():
                patterns = patterns[place:]
                break
        else:
            number = _patterns(options.decimal or ".", options.thousands)[1][1]
            return pa.string(), part.filter(pc.invert(matching(part, number)))[0].as_py()
    return patterns[0][0], None


def matching(cells: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(cells, f"^ *(?:{pattern}) *$")


def converted(cells: pa.Array, kind: pa.DataType, options: ReaderOptions) -> pa.Array:
    """Raises ArrowInvalid, which names the value."""
    if pa.types.is_null(kind):
        return pa.nulls(len(cells))
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind):
        if options.thousands:
            cells = pc.replace_substring(cells, options.thousands, "")
        if options.decimal == ",":
            cells = pc.replace_substring(cells, ",", ".")
    try:
        return cells.cast(kind)
    except pa.ArrowInvalid:
        return pc.utf8_trim_whitespace(cells).cast(kind)
