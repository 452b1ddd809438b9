"""The ONNX operators that the importer works out at once where their inputs are known."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir


def _slice(x: Any, starts: Any, ends: Any, axes: Any, steps: Any) -> Any:
    index = [slice(None)] * x.ndim
    for axis, *bounds in zip(axes, starts, ends, steps, strict=True):
        index[axis] = slice(*bounds)
    return x[tuple(index)]


def _divide(x: Any, y: Any) -> Any:
    return (x - np.fmod(x, y)) // y if x.dtype.kind in "iu" else x / y


def _axes(axes: Any) -> tuple[int, ...]:
    return tuple(axes.tolist())


# These only move the elements of their data, so they also serve for a shape of which only some sizes are known.
MOVING: dict[str, Callable[..., Any]] = {
    "Identity": lambda x: x,
    "Concat": lambda *parts, axis: np.concatenate(parts, axis),
    "Gather": lambda x, indices, axis=0: np.asarray(np.take(x, indices, axis), x.dtype),
    "Reshape": lambda x, shape: x.reshape([size or x.shape[axis] for axis, size in enumerate(shape)]),
    "Slice": _slice,
    "Squeeze": lambda x, axes: x.squeeze(_axes(axes)),
    "Transpose": lambda x, perm: x.transpose(perm),
    "Unsqueeze": lambda x, axes: np.expand_dims(x, _axes(axes)),
}
EVALUATORS: dict[str, Callable[..., Any]] = {
    **MOVING,
    "Add": np.add,
    "And": np.logical_and,
    "Cast": lambda x, to: x.astype(ir.DataType(to).numpy()),
    "Div": _divide,
    "Equal": np.equal,
    "Expand": lambda x, shape: np.broadcast_to(x, np.broadcast_shapes(x.shape, _axes(shape))),
    "Floor": np.floor,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Max": np.maximum,
    "Min": np.minimum,
    "Mod": np.mod,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Or": np.logical_or,
    "Range": np.arange,
    "ReduceMax": lambda x, axes, keepdims: x.max(_axes(axes), keepdims=bool(keepdims)),
    "ReduceProd": lambda x, axes, keepdims: x.prod(_axes(axes), keepdims=bool(keepdims)),
    "Sub": np.subtract,
    "Where": np.where,
}
