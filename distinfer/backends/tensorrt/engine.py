"""Runs a built engine on buffers in GPU memory."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from distinfer.backends.base import BackendRefusal, OperatorTime
from distinfer.backends.tensorrt.library import LOG, new_context, runtime, trt
from distinfer.errors import JobFailed
from distinfer.program.plan import Partition, Profile, Shape

if TYPE_CHECKING:
    from distinfer.backends.cuda import Stream


class Engine:
    """A deserialised engine, which holds the weights for all lanes."""

    def __init__(self, serialized: bytes, partition: Partition, profiles: Sequence[Profile]) -> None:
        self.native = runtime().deserialize_cuda_engine(serialized)
        if self.native is None:
            raise BackendRefusal(f"the engine does not load: {LOG.take_errors()}")
        self.partition, self.profiles = partition, profiles
        names = (*partition.inputs, *partition.results)
        # TensorRT computes shapes on the host, so it wants the tensors that are shapes there.
        self.on_host = {name for name in names if self.native.get_tensor_location(name) == trt.TensorLocation.HOST}
        self.dtypes = {name: np.dtype(trt.nptype(self.native.get_tensor_dtype(name))) for name in names}

    def layers(self) -> Any:
        inspector = self.native.create_engine_inspector()
        return json.loads(inspector.get_engine_information(trt.LayerInformationFormat.JSON))

    def profile_for(self, shapes: dict[str, Shape], values: dict[str, Shape]) -> int | None:
        for number, profile in enumerate(self.profiles):
            if all(profile[name].shape.holds(shape) for name, shape in shapes.items()) and all(
                (known := profile[name].values) and known.holds(sizes) for name, sizes in values.items()
            ):
                return number
        return None


class _LateBuffers(trt.IOutputAllocator):  # type: ignore[misc]
    """For outputs whose size depends on the data, which TensorRT tells only while it runs."""

    def __init__(self, stream: Stream) -> None:
        trt.IOutputAllocator.__init__(self)
        self._stream = stream
        self._buffers: dict[str, Any] = {}
        self._shapes: dict[str, Shape] = {}

    def reallocate_output(self, name: str, memory: int, size: int, alignment: int) -> int:
        self._buffers[name] = self._stream.empty([max(size, 1)], np.uint8)
        return int(self._buffers[name].data.ptr)

    def reallocate_output_async(self, name: str, memory: int, size: int, alignment: int, stream: int) -> int:
        return self.reallocate_output(name, memory, size, alignment)

    def notify_shape(self, name: str, shape: Any) -> None:
        self._shapes[name] = tuple(shape)

    def take(self, name: str, dtype: np.dtype[Any]) -> Any:
        shape, buffer = self._shapes.pop(name), self._buffers.pop(name, None)
        if not (size := math.prod(shape)):
            return self._stream.empty(shape, dtype)
        return buffer[: size * dtype.itemsize].view(dtype).reshape(shape)


class _LayerClock(trt.IProfiler):  # type: ignore[misc]
    def __init__(self) -> None:
        trt.IProfiler.__init__(self)
        self.times: list[OperatorTime] = []

    def report_layer_time(self, name: str, milliseconds: float) -> None:
        self.times.append(OperatorTime(name, "layer", milliseconds / 1000))


class Context:
    """One lane's use of an engine, with its own memory for activations."""

    def __init__(self, engine: Engine, stream: Stream) -> None:
        self.engine, self._stream = engine, stream
        self._native, self._config = new_context(engine.native)
        if self._native is None:
            raise BackendRefusal(f"no execution context: {LOG.take_errors()}")
        self._profile = 0
        self._late = _LateBuffers(stream)
        self._nothing = stream.empty([1], np.uint8)  # even an empty tensor needs an address

    def run(self, profile: int, inputs: dict[str, Any]) -> list[Any]:
        """`inputs` lie where the engine wants them. Returns as soon as the work is queued."""
        engine, context = self.engine, self._native
        if profile != self._profile:
            _require(context.set_optimization_profile_async(profile, self._stream.handle))
            self._profile = profile
        for name, array in inputs.items():
            _require(context.set_input_shape(name, array.shape))
            self._bind(name, array)
        outputs = {}
        for name in engine.partition.results:
            if -1 in (shape := tuple(context.get_tensor_shape(name))):
                _require(context.set_output_allocator(name, self._late))
                continue
            outputs[name] = (np.empty if name in engine.on_host else self._stream.empty)(shape, engine.dtypes[name])
            self._bind(name, outputs[name])
        _require(context.execute_async_v3(self._stream.handle))
        if engine.on_host:
            self._stream.wait()
            outputs |= {name: self._stream.upload([outputs[name]])[0] for name in engine.on_host & outputs.keys()}
        return [
            outputs[name] if name in outputs else self._late.take(name, engine.dtypes[name])
            for name in engine.partition.results
        ]

    def time_layers(self) -> list[OperatorTime]:
        """The list grows with each run from now on."""
        self._native.profiler = self._clock = _LayerClock()
        return self._clock.times

    def _bind(self, name: str, array: Any) -> None:
        on_host = isinstance(array, np.ndarray)
        address = array.ctypes.data if on_host else (array if array.size else self._nothing).data.ptr
        _require(self._native.set_tensor_address(name, address))


def _require(succeeded: bool) -> None:
    if not succeeded:
        raise JobFailed(f"TensorRT failed: {LOG.take_errors()}")
