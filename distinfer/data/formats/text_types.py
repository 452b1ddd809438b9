"""The types that are inferred for text formats. Where values disagree, text holds them all unchanged."""

from collections.abc import Iterable
from functools import reduce

import pyarrow as pa

from distinfer.data.column_types import map_type

# Stands for int64 while values are compared: integers that a float would round.
LONG_INTEGER = pa.decimal128(19)
MOST_EXACT = 2**53


def joined(first: pa.DataType, second: pa.DataType) -> pa.DataType:
    if first == second or pa.types.is_null(second):
        return first
    if pa.types.is_null(first):
        return second
    if pa.types.is_list(first) and pa.types.is_list(second):
        return pa.list_(joined(first.value_type, second.value_type))
    if pa.types.is_struct(first) and pa.types.is_struct(second):
        mine, theirs = ({field.name: field.type for field in kind} for kind in (first, second))
        return pa.struct({n: joined(mine.get(n, pa.null()), theirs.get(n, pa.null())) for n in mine | theirs})
    for wide in (pa.float64(), LONG_INTEGER):
        if (first, second) in ((pa.int64(), wide), (wide, pa.int64())):
            return wide
    return pa.string()


def settled(kinds: Iterable[pa.DataType]) -> pa.DataType:
    """The type in which to read a column, from those that its files suggest."""

    def final(leaf: pa.DataType) -> pa.DataType:
        # Parquet cannot store a struct without fields.
        return pa.int64() if leaf == LONG_INTEGER else pa.string() if pa.types.is_struct(leaf) else leaf

    return map_type(reduce(joined, kinds), final, pa.list_)
