"""Types of numbers, and the few element-wise functions that NumPy lacks."""

import functools
import math
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

Array = Any  # NumPy's or CuPy's
# A function of single elements, written with NumPy. On a GPU it is traced, and becomes a kernel.
Formula = Callable[..., Array]

FLOAT = np.dtype(np.float32)
HALVES = (np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16))
FLOAT8 = np.dtype(ml_dtypes.float8_e4m3fn)


def is_float(dtype: np.dtype[Any]) -> bool:
    return dtype.kind == "f" or dtype in HALVES


def widened(array: Array) -> Array:
    return array.astype(FLOAT) if array is not None and array.dtype in HALVES else array


def in_fp32(formula: Formula) -> Formula:
    """Halves are computed as fp32, and the result goes back to the first float's type."""

    @functools.wraps(formula)
    def compute(*arrays: Array, **attributes: Any) -> Array:
        result = formula(*map(widened, arrays), **attributes)
        first = next((array.dtype for array in arrays if array is not None and is_float(array.dtype)), None)
        return result.astype(first) if first is not None and first in HALVES and result.dtype == FLOAT else result

    return compute


def erf(x: Array) -> Array:
    if hasattr(x, "call"):  # being traced, which spares a GPU's worker the import
        return x.call("erf")
    from scipy import special

    return special.erf(x)


def gelu(x: Array, approximate: str = "none") -> Array:
    if approximate == "tanh":
        return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return 0.5 * x * (1 + erf(x * math.sqrt(0.5)))


ACTIVATIONS: dict[str, Formula] = {
    "": lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "gelu": gelu,
    "gelu_tanh": functools.partial(gelu, approximate="tanh"),
}
