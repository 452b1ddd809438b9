"""Operators that make, reshape and pick from tensors. Where they can, they give views and move nothing."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from distinfer.backends.native.device import Device
from distinfer.backends.native.numbers import Array
from distinfer.backends.native.operators.registry import operator

Ints = Sequence[int]


@operator("Shape")
def shape_of(on: Device, data: Array, *, start: int = 0, end: int | None = None) -> Array:
    return np.array(data.shape[start:end], np.int64)


@operator("Size")
def size_of(on: Device, data: Array) -> Array:
    return np.array(data.size, np.int64)


@operator("Identity")
def identity(on: Device, data: Array) -> Array:
    return data


@operator("Dropout", only=lambda node: len(node.inputs) < 3)
def dropout(on: Device, data: Array, ratio: Any = None, *, seed: int = 0) -> Array:
    return data


@operator("ConstantOfShape", on_host=("shape",))
def constant_of_shape(on: Device, shape: Ints, *, value: Array = None) -> Array:
    value = np.zeros(1, np.float32) if value is None else value
    return on.xp.full(tuple(shape), value.item(), value.dtype)


@operator("Range", on_host=("start", "limit", "delta"))
def range_of(on: Device, start: Any, limit: Any, delta: Any, *, dtype: np.dtype[Any], stash_type: int = 1) -> Array:
    count = max(0, -((start - limit) // delta) if isinstance(start, int) else math.ceil((limit - start) / delta))
    return (start + delta * on.xp.arange(count)).astype(dtype)


@operator("Reshape", on_host=("shape",))
def reshape(on: Device, data: Array, shape: Ints, *, allowzero: int = 0) -> Array:
    return data.reshape([data.shape[axis] if not (size or allowzero) else size for axis, size in enumerate(shape)])


@operator("Flatten")
def flatten(on: Device, data: Array, *, axis: int = 1) -> Array:
    return data.reshape(math.prod(data.shape[:axis]), math.prod(data.shape[axis:]))


@operator("Squeeze", on_host=("axes",))
def squeeze(on: Device, data: Array, axes: Ints | None = None) -> Array:
    return data.squeeze(tuple(axes) if axes else None)


@operator("Unsqueeze", on_host=("axes",))
def unsqueeze(on: Device, data: Array, axes: Ints) -> Array:
    return on.xp.expand_dims(data, axes if isinstance(axes, int) else tuple(axes))


@operator("Transpose")
def transpose(on: Device, data: Array, *, perm: Ints | None = None) -> Array:
    return data.T if perm is None else data.transpose(tuple(perm))


@operator("Expand", on_host=("shape",))
def expand(on: Device, data: Array, shape: Ints) -> Array:
    return on.xp.broadcast_to(data, np.broadcast_shapes(data.shape, tuple(shape)))


@operator("Tile", on_host=("repeats",))
def tile(on: Device, data: Array, repeats: Ints) -> Array:
    return on.xp.tile(data, tuple(repeats))


@operator("Concat")
def concat(on: Device, *parts: Array, axis: int) -> Array:
    # Part by part: for many parts CuPy would upload their addresses, which a CUDA graph cannot replay.
    others = {(*part.shape[:axis], *part.shape[axis:][1:]) for part in parts}
    if len(others) > 1:
        raise ValueError(f"cannot join the shapes {[list(part.shape) for part in parts]}")
    shape, sizes = list(parts[0].shape), [part.shape[axis] for part in parts]
    shape[axis] = sum(sizes)
    result = on.xp.empty(tuple(shape), parts[0].dtype)
    for place, part in zip(_pieces(result, sizes, axis), parts, strict=True):
        place[...] = part
    return result


def _pieces(data: Array, sizes: Ints, axis: int) -> list[Array]:
    ends, before = [0, *itertools.accumulate(sizes)], (slice(None),) * (axis % data.ndim)
    return [data[(*before, slice(start, stop))] for start, stop in itertools.pairwise(ends)]


@operator("Split", on_host=("split",), most_outputs=1 << 30)
def split_of(
    on: Device, data: Array, split: Ints | None = None, *, axis: int = 0, num_outputs: int = 0, outputs: int
) -> list[Array]:
    if split and sum(split) != data.shape[axis]:
        raise ValueError(f"cannot split {data.shape[axis]} into {list(split)}")
    return _pieces(data, split or [-(-data.shape[axis] // outputs)] * outputs, axis)


@operator("Slice", on_host=("starts", "ends", "axes", "steps"))
def slice_of(
    on: Device, data: Array, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None
) -> Array:
    index = [slice(None)] * data.ndim
    for axis, start, end, step in zip(
        axes or itertools.count(), starts, ends, steps or itertools.repeat(1), strict=False
    ):
        size = data.shape[axis]
        # Unlike Python, ONNX starts a backward slice at the first element at the earliest.
        index[axis] = slice(max(-size, min(start, size)), max(-size - 1, min(end, size)), step)
    return data[tuple(index)]


@operator("Pad", on_host=("pads", "constant_value", "axes"), only=lambda node: _mode_of(node) == "constant")
def pad(
    on: Device,
    data: Array,
    pads: Ints,
    constant_value: Any = None,
    axes: Ints | None = None,
    *,
    mode: str = "constant",
    value: float = 0,
) -> Array:
    widths = [(0, 0)] * data.ndim
    for axis, before, after in zip(axes or itertools.count(), pads, pads[len(pads) // 2 :], strict=False):
        widths[axis] = (before, after)
    return on.padded(data, widths, value if constant_value is None else np.ravel(constant_value)[0].item())


def _mode_of(node: ir.Node) -> str:
    return node.attributes.get_string("mode", "constant")


@operator("Trilu", on_host=("k",))
def trilu(on: Device, data: Array, k: Any = None, *, upper: int = 1) -> Array:
    distance = on.xp.arange(data.shape[-1]) - on.xp.arange(data.shape[-2])[:, None] - int(np.ravel(k or 0)[0])
    return on.xp.where(distance >= 0 if upper else distance <= 0, data, on.xp.zeros((), data.dtype))


@operator("Gather")
def gather(on: Device, data: Array, indices: Array, *, axis: int = 0) -> Array:
    return on.xp.take(data, indices, axis)


@operator("GatherElements")
def gather_elements(on: Device, data: Array, indices: Array, *, axis: int = 0) -> Array:
    axis %= data.ndim
    covered = tuple(slice(None if own == axis else size) for own, size in enumerate(indices.shape))
    return on.xp.take_along_axis(data[covered], indices, axis)


@operator("GatherND")
def gather_nd(on: Device, data: Array, indices: Array, *, batch_dims: int = 0) -> Array:
    leading = [
        on.xp.arange(size).reshape(size, *[1] * (indices.ndim - 2 - axis))
        for axis, size in enumerate(data.shape[:batch_dims])
    ]
    return data[(*leading, *(indices[..., axis] for axis in range(indices.shape[-1])))]
