"""Operators that combine the elements along some axes. Halves are summed in fp32."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from distinfer.backends.native.device import Device
from distinfer.backends.native.numbers import Array, is_float, widened
from distinfer.backends.native.operators.registry import operator

Axes = tuple[int, ...]


def _extreme(name: str) -> Callable[[Device, Array, Axes], Array]:
    def reduce(on: Device, x: Array, axes: Axes) -> Array:
        if x.size:
            return getattr(x, name)(axes, keepdims=True)
        ends = (-math.inf, math.inf) if is_float(x.dtype) else (0, 1) if x.dtype == bool else _limits(x.dtype)
        return on.xp.full(x.sum(axes, keepdims=True).shape, ends[name == "min"], x.dtype)

    return reduce


def _limits(dtype: np.dtype[Any]) -> tuple[int, int]:
    return np.iinfo(dtype).min, np.iinfo(dtype).max


_REDUCTIONS: dict[str, Callable[[Device, Array, Axes], Array]] = {
    "ReduceSum": lambda on, x, axes: x.sum(axes, keepdims=True),
    "ReduceProd": lambda on, x, axes: x.prod(axes, keepdims=True),
    "ReduceMean": lambda on, x, axes: x.sum(axes, keepdims=True) / max(1, math.prod(x.shape[axis] for axis in axes)),
    "ReduceL1": lambda on, x, axes: on.xp.abs(x).sum(axes, keepdims=True),
    "ReduceL2": lambda on, x, axes: on.xp.sqrt((x * x).sum(axes, keepdims=True)),
    "ReduceMax": _extreme("max"),
    "ReduceMin": _extreme("min"),
}


def _register(name: str, reduce: Callable[[Device, Array, Axes], Array]) -> None:
    @operator(name, on_host=("axes",))
    def reduction(
        on: Device, data: Array, axes: Sequence[int] | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Array:
        chosen = tuple(axes or (() if noop_with_empty_axes else range(data.ndim)))
        result = on.xp.asarray(reduce(on, widened(data), chosen)).astype(data.dtype, copy=False)
        return result if keepdims else result.squeeze(chosen)


for _name, _reduce in _REDUCTIONS.items():
    _register(_name, _reduce)


def _register_choice(name: str) -> None:
    @operator(name)
    def choice(on: Device, data: Array, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Array:
        data = widened(on.xp.flip(data, axis) if select_last_index else data)
        found = getattr(data, name.lower())(axis, keepdims=bool(keepdims)).astype(np.int64)
        return data.shape[axis] - 1 - found if select_last_index else found


_register_choice("ArgMax")
_register_choice("ArgMin")


@operator("TopK", on_host=("k",), most_outputs=2)
def top_k(on: Device, data: Array, k: Any, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> list[Array]:
    scores, count = widened(on.xp.moveaxis(data, axis, -1)), int(np.ravel(k)[0])
    if count > scores.shape[-1]:
        raise ValueError(f"cannot choose {count} of {scores.shape[-1]}")
    keys = (-scores if is_float(data.dtype) else ~scores) if largest else scores
    indices = on.xp.moveaxis(on.least(keys, count), -1, axis)
    return [on.xp.take_along_axis(data, indices, axis), indices]


@operator("CumSum", on_host=("axis",))
def cumulative_sum(on: Device, data: Array, axis: Any, *, exclusive: int = 0, reverse: int = 0) -> Array:
    axis = int(np.ravel(axis)[0]) % data.ndim
    sums = on.xp.cumsum(widened(on.xp.flip(data, axis) if reverse else data), axis).astype(data.dtype, copy=False)
    if exclusive:
        sums = on.padded(sums, [(1, -1) if own == axis else (0, 0) for own in range(data.ndim)], 0)
    return on.xp.flip(sums, axis) if reverse else sums


def _register_softmax(name: str) -> None:
    @operator(name)
    def softmax(on: Device, data: Array, *, axis: int | None = None, opset: int) -> Array:
        if opset >= 13:
            return on.softmax(data, -1 if axis is None else axis, log=name == "LogSoftmax")
        # Before, it took all axes from `axis` on as one.
        rows = data.reshape(*data.shape[: 1 if axis is None else axis], -1) if data.size else data
        return on.softmax(rows, -1, log=name == "LogSoftmax").reshape(data.shape)


_register_softmax("Softmax")
_register_softmax("LogSoftmax")
