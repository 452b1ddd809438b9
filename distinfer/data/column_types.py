"""Finds one type for a column whose files disagree, where one holds all their values unchanged."""

from collections.abc import Callable, Iterator

import pyarrow as pa

from distinfer.data.arrays import is_bytes, is_list, is_text


def map_type(
    kind: pa.DataType,
    change: Callable[[pa.DataType], pa.DataType],
    as_list: Callable[[pa.Field], pa.DataType] = pa.large_list,
) -> pa.DataType:
    """Applies `change` to what the lists, maps and structs hold."""

    def mapped(field: pa.Field) -> pa.Field:
        return field.with_type(map_type(field.type, change, as_list))

    if pa.types.is_struct(kind) and kind.num_fields:
        return pa.struct(map(mapped, kind))
    if pa.types.is_map(kind):
        return pa.map_(mapped(kind.key_field), mapped(kind.item_field), kind.keys_sorted)
    if not is_list(kind):
        return change(kind)
    if (inner := mapped(kind.value_field)).type == kind.value_type:
        return kind
    return pa.list_(inner, kind.list_size) if pa.types.is_fixed_size_list(kind) else as_list(inner)


def leaves(array: pa.Array) -> Iterator[pa.Array]:
    """The flat arrays inside lists, maps and structs."""
    if pa.types.is_struct(array.type):
        yield from (leaf for child in array.flatten() for leaf in leaves(child))
    elif is_list(array.type) or pa.types.is_map(array.type):
        yield from leaves(array.values)
    else:
        yield array


def with_wide_dictionaries(kind: pa.DataType) -> pa.DataType:
    """A part joins the dictionaries of several files, and pandas gives each only the index that it needs itself."""

    def widened(leaf: pa.DataType) -> pa.DataType:
        if not pa.types.is_dictionary(leaf):
            return leaf
        values = pa.string() if pa.types.is_string_view(leaf.value_type) else leaf.value_type
        return pa.dictionary(leaf.index_type if leaf.index_type.bit_width >= 32 else pa.int32(), values, leaf.ordered)

    return map_type(kind, widened)


def common_type(first: pa.DataType, second: pa.DataType) -> pa.DataType | None:
    if first == second or pa.types.is_null(second):
        return first
    if pa.types.is_null(first):
        return second
    if pa.types.is_dictionary(first) or pa.types.is_dictionary(second):
        return common_type(*(kind.value_type if pa.types.is_dictionary(kind) else kind for kind in (first, second)))

    def both(test: Callable[[pa.DataType], bool]) -> bool:
        return test(first) and test(second)

    if both(is_text) or both(is_bytes):
        return pa.large_string() if both(is_text) else pa.large_binary()
    if both(is_list):
        inner = common_type(first.value_type, second.value_type)
        return None if inner is None else (pa.list_ if both(pa.types.is_list) else pa.large_list)(inner)
    if both(pa.types.is_map):
        key, item = common_type(first.key_type, second.key_type), common_type(first.item_type, second.item_type)
        return None if key is None or item is None else pa.map_(key, item)
    if both(pa.types.is_struct):
        mine, theirs = ({field.name: field.type for field in kind} for kind in (first, second))
        fields = {name: common_type(mine.get(name, pa.null()), theirs.get(name, pa.null())) for name in mine | theirs}
        return None if any(kind is None for kind in fields.values()) else pa.struct(fields)
    for whole, fractional in ((first, second), (second, first)):
        if pa.types.is_integer(whole) and whole.bit_width <= 32 and pa.types.is_floating(fractional):
            return pa.float64()
    signed = both(pa.types.is_integer) and pa.uint64() not in (first, second)
    families = (pa.types.is_unsigned_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_timestamp)
    try:
        schemas = [pa.schema([("value", first)]), pa.schema([("value", second)])]
        return (
            pa.unify_schemas(schemas, promote_options="permissive").types[0]
            if signed or any(map(both, families))
            else None
        )
    except pa.ArrowException:
        return None
