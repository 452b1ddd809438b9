"""The native backend, on the CPU or on a GPU."""

from __future__ import annotations

import time
import weakref
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx_ir as ir

from distinfer.backends.base import BackendRefusal, Kernel, Loaded, OperatorTime
from distinfer.backends.native.device import HOST, Device
from distinfer.backends.native.numbers import Array
from distinfer.backends.native.operators import registry
from distinfer.backends.native.trace import NativeGraph
from distinfer.cache import Cache
from distinfer.errors import JobFailed, RowFault, one_line
from distinfer.program.lowering import Lowering
from distinfer.program.plan import GRAPH_FILE, Partition
from distinfer.program.support import Pass

if TYPE_CHECKING:
    from distinfer.backends.cuda import Stream
    from distinfer.backends.native.gpu.arena import Arena
    from distinfer.backends.native.gpu.device import Gpu

_MOST_SHAPES = 128


class Native:
    """`gpu` is the kind of GPU. With `on_gpu` and none, it can only plan."""

    name = "native"
    needs_shapes = False

    def __init__(self, cache: Cache, on_gpu: bool, gpu: str | None) -> None:
        self._cache, self.on_gpu, self._gpu = cache, on_gpu, gpu
        self._lanes = weakref.WeakKeyDictionary["Stream", "weakref.ref[Gpu]"]()

    @property
    def identity(self) -> str:
        if not (self.on_gpu and self._gpu):
            return f"native with NumPy {np.__version__}{', for a GPU' * self.on_gpu}"
        from distinfer.backends.native.gpu import cudnn_graphs

        return f"native on {self._gpu}, {cudnn_graphs.version()}"

    def accepts(self, node: ir.Node) -> bool:
        return registry.accepts(node)

    def passes(self, lowering: Lowering) -> dict[str, Pass]:
        from distinfer.backends.native.fusion.passes import native_passes

        return native_passes(lowering, self.on_gpu)

    def refusals(self, partition: Partition) -> dict[str, str]:
        return {}

    def load(self, partition: Partition) -> _Loaded:
        return _Loaded(self, NativeGraph(ir.load(self._cache.require(partition.form) / GRAPH_FILE).graph))

    def lane(self, stream: Stream | None) -> tuple[Device, Arena | None]:
        """All partitions of a lane share its libraries' handles and its arena."""
        if not self.on_gpu:
            return HOST, None
        from distinfer.backends.native.gpu.device import Gpu

        assert stream is not None
        # Only the kernels hold it, so its memory goes when they do.
        gpu = (stream in self._lanes and self._lanes[stream]()) or Gpu(stream, self._cache, str(self._gpu))
        self._lanes[stream] = weakref.ref(gpu)
        return gpu, gpu.arena


class _Loaded(Loaded):
    def __init__(self, backend: Native, graph: NativeGraph) -> None:
        self._backend, self._graph = backend, graph

    def open(self, stream: Stream | None) -> Kernel:
        try:
            with stream or nullcontext():
                device, arena = self._backend.lane(stream)
                self._graph.upload_weights(device)
        except Exception as error:  # the libraries share no base class
            raise BackendRefusal(one_line(error)) from error
        return _Kernel(self._graph, device, arena)

    def time_operators(self, arrays: Sequence[Array], stream: Stream | None) -> list[OperatorTime]:
        """Waits after each, so a GPU's times include the launch that a CUDA graph spares."""
        device, found, last = self._backend.lane(stream)[0], list[OperatorTime](), 0.0

        def after(node: ir.Node) -> None:
            nonlocal last
            if stream and self._backend.on_gpu:
                stream.wait()
            found.append(OperatorTime(str(node.name), node.op_type, time.perf_counter() - last))
            last = time.perf_counter()

        with np.errstate(all="ignore"):
            if trace := self._graph.trace(device, arrays, self._graph.known_inputs(device, arrays))[1]:
                last = time.perf_counter()
                trace(device, arrays, after)
        return found


class _Kernel:
    """Keeps a trace for each of the shapes that came last."""

    def __init__(self, graph: NativeGraph, device: Device, arena: Arena | None) -> None:
        self._graph, self._device, self._arena = graph, device, arena
        self._traces: OrderedDict[object, Any] = OrderedDict()

    def __call__(self, arrays: Sequence[Array]) -> list[Array]:
        try:
            with np.errstate(all="ignore"):
                return [result.copy("C") for result in self._run(arrays)]
        except (ValueError, IndexError) as error:
            raise RowFault(f"the model failed: {one_line(error)}") from error
        except MemoryError:
            if self._arena:
                self._arena.release()
            raise
        except Exception as error:
            raise JobFailed(f"the native backend failed: {type(error).__name__}: {one_line(error)}") from error

    def _run(self, arrays: Sequence[Array]) -> Sequence[Array]:
        known = self._graph.known_inputs(self._device, arrays)
        key = (*(array.shape for array in arrays), *(array.tobytes() for array in known.values()))
        if key in self._traces:
            self._traces.move_to_end(key)
            return self._traces[key](self._device, arrays)  # type: ignore[no-any-return]
        results, trace = self._graph.trace(self._device, arrays, known)
        if trace and self._arena:
            from distinfer.backends.native.gpu.replay import Replay

            self._traces[key] = Replay(trace, self._arena)
        elif trace:
            self._traces[key] = trace
        if len(self._traces) > _MOST_SHAPES:
            _, oldest = self._traces.popitem(last=False)
            if self._arena:
                self._arena.tenants.pop(oldest, None)
        return results
