"""Matrix products through cuBLASLt, which counts by columns: our a @ b is its b' times a'."""

import functools
import math
from typing import Any

import cupy
import numpy as np
from nvmath.bindings import cublasLt as lt

from distinfer.backends.native.gpu.kernels import dense
from distinfer.backends.native.numbers import FLOAT, FLOAT8, HALVES, Array

Unsupported = lt.cuBLASLtError
_INT8, _INT32, _DOUBLE = np.dtype(np.int8), np.dtype(np.int32), np.dtype(np.float64)
_TYPES = {FLOAT: 0, _DOUBLE: 1, HALVES[0]: 2, _INT8: 3, _INT32: 10, HALVES[1]: 14, FLOAT8: 28}  # cudaDataType
_COMPUTE_TYPES = {FLOAT: 68, _DOUBLE: 70, _INT32: 72}  # none of which rounds to TF32
_EPILOGUES = {"": "", "relu": "RELU", "gelu_tanh": "GELU"}
_WORKSPACE_BYTES = 32 << 20
_MOST_KEPT = 4096


class Products:
    """One lane's. Descriptors are made once for each shape."""

    def __init__(self, stream: int) -> None:
        self._stream, self._handle = stream, lt.create()
        self._workspace = cupy.empty(_WORKSPACE_BYTES, np.uint8)
        self._layout = functools.lru_cache(_MOST_KEPT)(_Layout)
        self._operation = functools.cache(_operation)

    def __call__(self, a: Array, b: Array, bias: Array = None, activation: str = "", kind: Any = None) -> Array:
        """`a` and `b` agree in all axes but their last two. `kind` is their type, where that has 8 bits."""
        (a, a_turned), (b, b_turned) = _stored(a), _stored(b)
        given = a.dtype if kind is None else kind
        summed = _INT32 if given == _INT8 else _DOUBLE if given == _DOUBLE else FLOAT
        result = cupy.empty((*a.shape[:-1], b.shape[-1]), given if kind is None else summed)
        epilogue = "_".join(filter(None, (_EPILOGUES[activation], "" if bias is None else "BIAS"))) or "DEFAULT"
        operation = self._operation(summed, b_turned, a_turned, epilogue)
        if bias is not None:
            bias = dense(bias)
            _set(lt.matmul_desc_set_attribute, operation, lt.MatmulDescAttribute.BIAS_POINTER, bias.data.ptr, np.uint64)
        first, second, third = (
            self._layout(dtype, *(x.shape[-2:] if turned else x.shape[:-3:-1]), math.prod(x.shape[:-2])).handle
            for x, turned, dtype in ((b, b_turned, given), (a, a_turned, given), (result, False, result.dtype))
        )
        one, zero, into = np.ones(1, summed), np.zeros(1, summed), (result.data.ptr, third)
        operands = (one.ctypes.data, b.data.ptr, first, a.data.ptr, second, zero.ctypes.data, *into, *into)
        lt.matmul(self._handle, operation, *operands, 0, self._workspace.data.ptr, _WORKSPACE_BYTES, self._stream)
        return result


def _stored(x: Array) -> tuple[Array, bool]:
    """Dense, either as it is or with its last two axes swapped."""
    swapped = x.swapaxes(-1, -2)
    if swapped.flags.c_contiguous and not x.flags.c_contiguous:
        return dense(swapped).swapaxes(-1, -2), True
    return dense(x), False


class _Layout:
    def __init__(self, dtype: np.dtype[Any], rows: int, columns: int, batches: int) -> None:
        self.handle = lt.matrix_layout_create(_TYPES[dtype], rows, columns, rows)
        self._destroy = lt.matrix_layout_destroy
        if batches > 1:
            attributes, setter = lt.MatrixLayoutAttribute, lt.matrix_layout_set_attribute
            _set(setter, self.handle, attributes.BATCH_COUNT, batches, np.int32)
            _set(setter, self.handle, attributes.STRIDED_BATCH_OFFSET, rows * columns, np.int64)

    def __del__(self) -> None:
        self._destroy(self.handle)


def _operation(summed: np.dtype[Any], first_turned: bool, second_turned: bool, epilogue: str) -> int:
    operation, attributes = lt.matmul_desc_create(_COMPUTE_TYPES[summed], _TYPES[summed]), lt.MatmulDescAttribute
    _set(lt.matmul_desc_set_attribute, operation, attributes.TRANSA, first_turned, np.int32)
    _set(lt.matmul_desc_set_attribute, operation, attributes.TRANSB, second_turned, np.int32)
    _set(lt.matmul_desc_set_attribute, operation, attributes.EPILOGUE, lt.Epilogue[epilogue], np.uint32)
    return int(operation)


def _set(setter: Any, descriptor: int, attribute: Any, value: int, dtype: Any) -> None:
    held = np.array([value], dtype)
    setter(descriptor, attribute, held.ctypes.data, held.nbytes)
