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
        if spec.dtype == "object":
            return _strings(np.asarray(given, object), spec)
        array = (
            np.from_dlpack(given)
            if hasattr(given, "__dlpack__") and not isinstance(given, np.ndarray)
            else np.asarray(given)
        )
    except (ValueError, TypeError, BufferError, RuntimeError) as error:
        raise Refused(f"'{spec.name}' is no tensor: {one_line(error)}") from None
    is_real = array.dtype.kind in "biuf" or is_exotic(array.dtype)
    if spec.dtype and not is_real and array.dtype.kind != np.dtype(spec.dtype).kind:
        raise Refused(f"'{spec.name}' is {spec}, but got {array.dtype}")
    array, lost = converted(array, spec.dtype)
    if lost is not None:
        raise Refused(f"'{spec.name}' has a value that {spec.dtype} cannot hold")
    return array.astype(np.float32) if is_exotic(array.dtype) else array


def _strings(array: np.ndarray, spec: TensorSpec) -> np.ndarray:
    """ONNX Runtime would take the repr of anything else."""
    try:
        texts = [item.decode() if isinstance(item, bytes) else item for item in array.flat]
    except UnicodeDecodeError:
        raise Refused(f"'{spec.name}' has bytes that are not UTF-8") from None
    if others := [type(item).__name__ for item in texts if not isinstance(item, str)]:
        raise Refused(f"'{spec.name}' is {spec}, but got {others[0]}")
    return np.array(texts, object).reshape(array.shape)


def to_sequence(given: Any, spec: TensorSpec) -> list[np.ndarray]:
    if not isinstance(given, list | tuple):
        raise Refused(f"'{spec.name}' is a sequence; give a list of arrays")
    return [to_host(item, spec) for item in given]


def to_gpu(given: Any, spec: TensorSpec) -> Any:
    from distinfer.backends import cuda

    array = cuda.from_dlpack(given)
    if spec.dtype not in (None, array.dtype.name):
        raise Refused(f"'{spec.name}' is {spec}, but got {array.dtype} on the GPU")
    return array


def require_shapes(arrays: Mapping[str, Any], specs: Mapping[str, TensorSpec]) -> None:
    for name, array in arrays.items():
        if not isinstance(array, list) and (shape := specs[name].shape) is not None and not fits(shape, array.shape):
            raise Refused(f"'{name}' is {specs[name]}, but got the shape {list(array.shape)}")


def arrays_in(value: Any) -> list[Any]:
    """A tensor itself, those of a sequence, or the values of each map."""
    if isinstance(value, list):
        return [array for item in value for array in arrays_in(item)]
    return [np.array(list(value.values()))] if isinstance(value, dict) else [value]


def is_finite(results: Mapping[str, Any]) -> bool:
    arrays = arrays_in(list(results.values()))
    return all(np.isfinite(array).all().item() for array in arrays if array.dtype.kind == "f")
