"""Between Arrow arrays and tensors."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distinfer.runtime.rows import Array, Ragged, Tensors


def is_list(kind: pa.DataType) -> bool:
    checks = (pa.types.is_list, pa.types.is_large_list, pa.types.is_fixed_size_list, pa.types.is_list_view)
    return any(check(kind) for check in (*checks, pa.types.is_large_list_view))


def is_text(kind: pa.DataType) -> bool:
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_string_view(kind))


def is_bytes(kind: pa.DataType) -> bool:
    checks = (pa.types.is_binary, pa.types.is_large_binary, pa.types.is_binary_view, pa.types.is_fixed_size_binary)
    return any(check(kind) for check in checks)


def is_number(kind: pa.DataType) -> bool:
    checks = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_decimal)
    return any(check(kind) for check in checks)


def plain_type(kind: pa.DataType) -> pa.DataType:
    """The type under an extension or a dictionary."""
    kind = kind.storage_type if isinstance(kind, pa.BaseExtensionType) else kind
    return kind.value_type if pa.types.is_dictionary(kind) else kind


def plain(array: pa.Array) -> pa.Array:
    array = array.storage if isinstance(array.type, pa.BaseExtensionType) else array
    return array.dictionary_decode() if pa.types.is_dictionary(array.type) else array


def element_type(kind: pa.DataType) -> tuple[pa.DataType, int]:
    """What nested lists hold, and how deep they are."""
    kind, depth = plain_type(kind), 0
    while is_list(kind):
        kind, depth = plain_type(kind.value_type), depth + 1
    return kind, depth


def nulls_of(array: pa.Array) -> Array:
    return values_of(pc.is_null(array)) if array.null_count else np.zeros(len(array), bool)


def values_of(array: pa.Array) -> Array:
    """A flat array as NumPy sees it. A null becomes zero or the empty string."""
    if pa.types.is_null(array.type):
        return np.zeros(len(array), np.int8)
    if is_text(array.type):
        return np.array([text or "" for text in texts_of(array)], object)
    if pa.types.is_decimal(array.type):
        return np.array([number or 0 for number in array.to_pylist()], object)
    if pa.types.is_float16(array.type):
        array = array.cast(pa.float32())
    if pa.types.is_boolean(array.type):
        return values_of(array.cast(pa.uint8())).view(bool)
    if array.null_count:
        array = array.fill_null(to_arrow(np.zeros(1, np.int8)).cast(array.type)[0])
    # Through DLPack, because `to_numpy` imports pandas, which takes longer than a small job.
    return np.from_dlpack(array)


def to_arrow(values: Array) -> pa.Array:
    """A flat array as Arrow sees it, without a copy where the layouts agree."""
    if values.dtype == object:
        return pa.array(values, pa.string())
    data = np.packbits(values, bitorder="little") if values.dtype == bool else np.ascontiguousarray(values)
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [None, pa.py_buffer(data)])


def one_value(value: str | bytes) -> pa.Array:
    """`pa.array` and `pa.scalar` would import pandas."""
    data, kind = (value, pa.binary()) if isinstance(value, bytes) else (value.encode(errors="replace"), pa.string())
    return pa.Array.from_buffers(kind, 1, [None, pa.py_buffer(np.array([0, len(data)], np.int32)), pa.py_buffer(data)])


def nested(values: pa.Array, shapes: Array) -> pa.Array:
    """Plain lists, one level for each axis. Fixed-size lists with a null row do not open in every reader."""
    for axis in reversed(range(shapes.shape[1])):
        lengths = np.repeat(shapes[:, axis], shapes[:, :axis].prod(axis=1))
        offsets = np.concatenate([[0], np.cumsum(lengths)])
        values = pa.ListArray.from_arrays(to_arrow(offsets).cast(pa.int32()), values)
    return values


def as_ragged(tensors: Tensors) -> Ragged:
    return tensors if isinstance(tensors, Ragged) else Ragged.of_dense(tensors)


def texts_of(array: pa.Array) -> list[Any]:
    """Each row's text: None for a null, and the bytes themselves where they are not UTF-8."""
    array = plain(array)
    try:
        return list((array.cast(pa.large_string()) if is_bytes(array.type) else array).to_pylist())
    except (pa.ArrowInvalid, UnicodeDecodeError):
        if len(array) == 1:
            return [array.cast(pa.large_binary())[0].as_py()]
        return texts_of(array[: len(array) // 2]) + texts_of(array[len(array) // 2 :])
