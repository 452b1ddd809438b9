"""Takes a caller's tensors as the model's inputs, without a copy wherever their type is right."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from distinfer.data.feeds.conform import converted
from distinfer.errors import Refused, one_line
from distinfer.program.signature import TensorSpec, fits, is_exotic

_ON_A_GPU = (2, 13)  # DLPack's codes for CUDA memory, plain and managed


def lies_on_gpu(given: Any) -> bool:
    return not isinstance(given, np.ndarray) and getattr(given, "__dlpack_device__", tuple)()[:1] in [
        (c,) for c in _ON_A_GPU
    ]


def to_host(given: Any, spec: TensorSpec) -> np.ndarray:
    """Floats are rounded to the model's type. No other value changes."""
    try:
        array = (
            np.from_dlpack(given)
            if hasattr(given, "__dlpack__") and not isinstance(given, np.ndarray)
            else np.asarray(given)
        )
    except (ValueError, TypeError, BufferError, RuntimeError) as error:
        raise Refused(f"'{spec.name}' is no tensor: {one_line(error)}") from None
    if array.dtype.kind in "OUS" and spec.dtype not in ("object", None):
        raise Refused(f"'{spec.name}' is {spec}, but got {array.dtype}")
    array, lost = converted(array, spec.dtype)
    if lost is not None:
        raise Refused(f"'{spec.name}' has a value that {spec.dtype} cannot hold")
    return array.astype(np.float32) if is_exotic(array.dtype) else array


def to_gpu(given: Any, spec: TensorSpec) -> Any:
    from distinfer.backends import cuda

    array = cuda.from_dlpack(given)
    if spec.dtype not in (None, array.dtype.name):
        raise Refused(f"'{spec.name}' is {spec}, but got {array.dtype} on the GPU")
    return array


def require_offsets(arrays: Mapping[str, Any], lod: str) -> None:
    """A graph would read wrong offsets without a word."""
    if lod in arrays and (packed := arrays.get(lod.removesuffix(".lod"))) is not None:
        offsets = arrays[lod].tolist()
        if arrays[lod].ndim != 1 or offsets[:1] + offsets[-1:] != [0, len(packed)] or offsets != sorted(offsets):
            raise Refused(f"'{lod}' must rise from 0 to {len(packed)}, the length of its tensor")


def require_shapes(arrays: Mapping[str, Any], specs: Mapping[str, TensorSpec]) -> None:
    for name, array in arrays.items():
        if (shape := specs[name].shape) is not None and not fits(shape, array.shape):
            raise Refused(f"'{name}' is {specs[name]}, but got the shape {list(array.shape)}")
