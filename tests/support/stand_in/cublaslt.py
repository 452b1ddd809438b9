"""cublasLtMatmul as NVIDIA's manual describes it: matrices by columns, at bare addresses."""

import enum
import itertools
import types

import ml_dtypes
import numpy as np

from tests.support.stand_in import cupy
from tests.support.stand_in.nccl import memory_at

Epilogue = enum.IntEnum("Epilogue", {"DEFAULT": 1, "RELU": 2, "BIAS": 4, "RELU_BIAS": 6, "GELU": 32, "GELU_BIAS": 36})
MatmulDescAttribute = types.SimpleNamespace(
    TRANSA="i4 a", TRANSB="i4 b", EPILOGUE="u4 epilogue", BIAS_POINTER="u8 bias"
)
MatrixLayoutAttribute = types.SimpleNamespace(BATCH_COUNT="i4 batches", STRIDED_BATCH_OFFSET="i8 offset")
_TYPES = {0: "f4", 1: "f8", 2: "f2", 3: "i1", 10: "i4", 14: ml_dtypes.bfloat16, 28: ml_dtypes.float8_e4m3fn}
_made, _numbers = {}, itertools.count(1)


class cuBLASLtError(Exception):
    pass


def _new(**members):
    _made[number := next(_numbers)] = types.SimpleNamespace(**members)
    return number


def _set(descriptor, attribute, address, size):
    dtype, name = attribute.split()
    assert size == np.dtype(dtype).itemsize
    setattr(_made[descriptor], name, memory_at(address, (), dtype).item())


create, matrix_layout_destroy = _new, _made.pop
matmul_desc_set_attribute = matrix_layout_set_attribute = _set


def matmul_desc_create(compute, scale):
    assert (compute, scale) in ((68, 0), (70, 1), (72, 10))
    return _new(scale=_TYPES[scale], a=0, b=0, epilogue=1, bias=0)


def matrix_layout_create(kind, rows, columns, leading):
    assert leading >= rows > 0 < columns
    return _new(dtype=np.dtype(_TYPES[kind]), rows=rows, columns=columns, leading=leading, batches=1, offset=0)


def _matrix(address, layout):
    own = _made[layout]
    assert address % 256 == 0
    flat = memory_at(address, ((own.batches - 1) * own.offset + own.columns * own.leading,), own.dtype)
    strides = np.multiply([own.offset, 1, own.leading], own.dtype.itemsize)
    return np.ndarray((own.batches, own.rows, own.columns), own.dtype, flat.view(np.uint8), 0, strides)


def matmul(handle, operation, alpha, a, a_layout, b, b_layout, beta, c, c_layout, d, d_layout, algo, *workspace):
    own, a, b, d = _made[operation], _matrix(a, a_layout), _matrix(b, b_layout), _matrix(d, d_layout)
    assert (memory_at(alpha, (), own.scale), memory_at(beta, (), own.scale), a.dtype) == (1, 0, b.dtype)
    assert len(a) == len(b) == len(d)
    if a.dtype.itemsize == 1 and ((own.a, own.b, own.epilogue) != (1, 0, 1) or a.shape[1] % 16):
        raise cuBLASLtError("NOT_SUPPORTED")
    a, b, epilogue = a.swapaxes(1, 2) if own.a else a, b.swapaxes(1, 2) if own.b else b, own.epilogue
    bias = memory_at(own.bias, (d.shape[1], 1), d.dtype) if epilogue & 4 else None
    cupy.calls[f"cublaslt {a.dtype.name} {Epilogue(epilogue).name}"] += 1

    def work():
        y = a.astype(float) @ b.astype(float) + (0 if bias is None else bias.astype(float))
        y = np.fmax(y, 0) if epilogue & 2 else y
        y = y / 2 * (1 + np.tanh(0.7978845608 * (y + 0.044715 * y**3))) if epilogue & 32 else y
        with np.errstate(over="ignore"):
            np.copyto(d, y.reshape(d.shape), "unsafe")

    cupy.queue(work)
