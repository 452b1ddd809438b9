"""Convolutions and attention through cuDNN's graph API. A plan can take a second to build, so plans are cached."""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import cudnn
import cupy
import numpy as np

from distinfer.backends.native.gpu.kernels import dense
from distinfer.backends.native.numbers import FLOAT, Array
from distinfer.backends.native.windows import Window
from distinfer.cache import Cache, digest

# Adds operations on the named tensors to a graph, and returns the result.
Define = Callable[..., Any]
_TYPES = {"float32": "FLOAT", "float16": "HALF", "bfloat16": "BFLOAT16", "int32": "INT32"}
_FAILURES = (cudnn.cudnnGraphNotSupportedError, RuntimeError, ValueError)
_PLAN_FILE = "plan"
_BUILDING = threading.Lock()  # so that a second lane finds the first one's plan


def version() -> str:
    return f"cuDNN {cudnn.backend_version()} with front end {cudnn.__version__}"


class Cudnn:
    """One lane's. Each operation gives None where cuDNN has no engine for it."""

    def __init__(self, stream: int, cache: Cache, gpu: str) -> None:
        self._handle, self._cache, self._identity = cudnn.create_handle(), cache, (version(), gpu)
        cudnn.set_stream(handle=self._handle, stream=stream)
        self._plans: dict[str, Any] = {}

    def conv(self, x: Array, weight: Array, bias: Array, residual: Array, window: Window, relu: bool) -> Array:
        def define(graph: Any, x: Any, weight: Any, bias: Any = None, residual: Any = None) -> Any:
            steps = {"stride": list(window.strides), "dilation": list(window.dilations)}
            y = graph.conv_fprop(x, weight, pre_padding=list(window.before), post_padding=list(window.after), **steps)
            y = y if residual is None else graph.add(a=y, b=residual)
            y = y if bias is None else graph.bias(input=y, bias=bias)
            return graph.relu(input=y) if relu else y

        given = {"x": x, "weight": weight, "bias": None if bias is None else bias.reshape(1, -1, 1, 1)}
        tensors = {name: _channels_last(a) for name, a in (given | {"residual": residual}).items() if a is not None}
        result = cupy.empty((len(x), *window.places, len(weight)), x.dtype).transpose(0, 3, 1, 2)
        return self._run(("conv", window, relu), define, tensors, result, (1, 3, 2, 0))

    def attention(self, q: Array, k: Array, v: Array, bias: Array, lengths: Array, scale: float, causal: bool) -> Array:
        """The result lies in memory with its heads side by side, as the next product takes it."""

        def define(graph: Any, **tensors: Any) -> Any:
            masks = {"use_padding_mask": lengths is not None, "use_causal_mask": causal}
            return graph.sdpa(**tensors, **masks, attn_scale=scale, generate_stats=False)[0]

        rows, heads, queries, _ = q.shape
        tensors = {name: _with_aligned_rows(array) for name, array in (("q", q), ("k", k), ("v", v))}
        if bias is not None:
            tensors["bias"] = dense(bias)
        if lengths is not None:
            # Padded queries are computed too, or their results would be left as they lay in memory.
            tensors["seq_len_q"] = cupy.full((rows, 1, 1, 1), queries, np.int32)
            tensors["seq_len_kv"] = dense(lengths).reshape(rows, 1, 1, 1)
        result = cupy.empty((rows, queries, heads, v.shape[3]), q.dtype).swapaxes(1, 2)
        return self._run(("attention", scale, causal), define, tensors, result, (3, 2, 1, 0))

    def _run(self, what: object, define: Define, tensors: dict[str, Array], result: Array, order: Any) -> Array:
        arrays = [*tensors.values(), result]
        layouts = [(array.shape, _strides(array, order), array.dtype.name) for array in arrays]
        if (key := repr((what, list(tensors), layouts))) not in self._plans:
            with _BUILDING:
                self._plans[key] = self._plan(digest(self._identity, key), define, list(tensors), layouts)
        if (graph := self._plans[key]) is None:
            return None
        workspace = cupy.empty(graph.get_workspace_size() + 1, np.uint8)
        addresses = {uid: array.data.ptr for uid, array in enumerate(arrays, 1)}
        graph.execute(addresses, workspace.data.ptr, handle=self._handle)
        return result

    def _plan(self, key: str, define: Define, names: list[str], layouts: list[Any]) -> Any:
        if folder := self._cache.get(key):
            with suppress(*_FAILURES):
                graph = cudnn.pygraph(handle=self._handle)
                graph.deserialize(self._handle, (folder / _PLAN_FILE).read_bytes())
                return graph
        try:
            graph = describe(define, names, layouts, handle=self._handle)
            graph.build_operation_graph()
            graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
            if layouts[-1][2] == FLOAT.name:  # tensor cores would round it to TF32
                graph.deselect_numeric_notes([cudnn.numerical_note.TENSOR_CORE])
            graph.check_support()
            graph.build_plans()
        except _FAILURES:
            return None
        with suppress(*_FAILURES):
            self._cache.add(lambda folder: (folder / _PLAN_FILE).write_bytes(bytes(graph.serialize())), key)
        return graph


def describe(define: Define, names: list[str], layouts: list[Any], **options: Any) -> Any:
    """The last layout is the result's. Tensors are numbered from 1, which is how a cached plan knows them."""
    types, fp32 = [getattr(cudnn.data_type, _TYPES[name]) for _, _, name in layouts], cudnn.data_type.FLOAT
    graph = cudnn.pygraph(io_data_type=types[-1], intermediate_data_type=fp32, compute_data_type=fp32, **options)
    tensors = {
        name: graph.tensor(name=name, uid=number + 1, dim=list(shape), stride=strides, data_type=types[number])
        for number, (name, (shape, strides, _)) in enumerate(zip(names, layouts, strict=False))
    }
    result = define(graph, **tensors)
    result.set_output(True).set_dim(list(layouts[-1][0])).set_stride(layouts[-1][1]).set_uid(len(layouts))
    result.set_data_type(types[-1])
    graph.validate()
    return graph


def _strides(array: Array, innermost_first: tuple[int, ...]) -> list[int]:
    """An axis of size 1 may have any stride, but cuDNN tells the layout by them."""
    strides, extent = [stride // array.dtype.itemsize for stride in array.strides], 1
    for axis in innermost_first:
        strides[axis] = extent if array.shape[axis] == 1 else strides[axis]
        extent = max(extent, strides[axis] * array.shape[axis])
    return strides


def _channels_last(array: Array) -> Array:
    return dense(array.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)


def _with_aligned_rows(array: Array) -> Array:
    steps = [stride for stride, size in zip(array.strides[:3], array.shape, strict=False) if size > 1]
    is_usable = array.strides[3] == array.dtype.itemsize and all(step > 0 and step % 16 == 0 for step in steps)
    return array if is_usable and array.data.ptr % 16 == 0 else dense(array)
