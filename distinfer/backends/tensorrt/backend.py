"""TensorRT as a backend, which also scores the shapes that its profiles did not foresee."""

from __future__ import annotations

import functools
import math
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from distinfer.backends.base import Backend, BackendRefusal, Kernel, Loaded, OperatorTime
from distinfer.backends.tensorrt.builder import ENGINE_FILE, EngineBuilder, Network
from distinfer.backends.tensorrt.engine import Context, Engine
from distinfer.cache import Cache
from distinfer.job.settings import TensorRT as Options
from distinfer.program.lowering import Lowering
from distinfer.program.plan import GRAPH_FILE, Partition, Profile, Shape, TensorRange
from distinfer.program.support import Pass

if TYPE_CHECKING:
    import onnx_ir as ir

    from distinfer.backends.cuda import Stream

# Not DOUBLE, which the parser would quietly round to FLOAT.
_TYPES = {"FLOAT", "FLOAT16", "INT64", "INT32", "INT8", "UINT8", "BOOL"}


class TensorRT:
    name = "tensorrt"
    on_gpu = True
    needs_shapes = True

    def __init__(self, cache: Cache, options: Options, gpu: str | None, fallback: Backend) -> None:
        self.cache, self.fallback = cache, fallback
        self.builder = EngineBuilder(cache, options, gpu)

    @property
    def identity(self) -> str:
        return self.builder.identity

    @functools.cached_property
    def _network(self) -> Network:
        return Network()

    def accepts(self, node: ir.Node) -> bool:
        from distinfer.program.graph import holds_only

        return not node.domain and holds_only(node, _TYPES) and self._network.parser.supports_operator(node.op_type)

    def passes(self, lowering: Lowering) -> dict[str, Pass]:
        from distinfer.analysis.alarms import watch_indices
        from distinfer.analysis.precision import half_passes
        from distinfer.analysis.quantise import Scheme, quantise_passes

        watch = functools.partial(watch_indices, lowering=lowering)
        return {**quantise_passes(lowering, Scheme()), "watch indices": watch, **half_passes(lowering)}

    def refusals(self, partition: Partition) -> dict[str, str]:
        return Network().parse(self.cache.require(partition.form) / GRAPH_FILE, partition.profiles)

    def load(self, partition: Partition) -> _Partition:
        return _Partition(self, partition)


class _Partition(Loaded):
    """A batch outside every profile runs on the CPU. Once that has cost as long as a build, the engine is widened."""

    def __init__(self, backend: TensorRT, partition: Partition) -> None:
        self._backend, self._partition = backend, partition
        self._lock = threading.Lock()
        self._on_cpu: Kernel | None = None
        self._missed: Profile | None = None
        self._use(partition.profiles)

    def _use(self, profiles: Sequence[Profile]) -> None:
        key = self._backend.builder.engine(self._partition.form, profiles)
        serialized = (self._backend.cache.require(key) / ENGINE_FILE).read_bytes()
        self._engine = Engine(serialized, self._partition, profiles)
        self._patience = self._backend.builder.build_seconds(key)
        self.artefacts = (key,)

    def layers(self) -> Any:
        return self._engine.layers()

    def time_operators(self, arrays: Sequence[Any], stream: Stream | None) -> list[OperatorTime]:
        assert stream is not None
        run = self._kernel(context := Context(self._engine, stream), stream)
        run(arrays)
        times = context.time_layers()
        run(arrays)
        stream.wait()
        return times

    def open(self, stream: Stream | None) -> Kernel:
        assert stream is not None
        return self._kernel(Context(self._engine, stream), stream)

    def _kernel(self, context: Context, stream: Stream) -> Kernel:
        tried = context.engine

        def run(arrays: Sequence[Any]) -> Sequence[Any]:
            nonlocal context, tried
            if tried is not self._engine:
                stream.wait()
                with suppress(BackendRefusal):  # with no memory for the wider engine, this lane keeps its own
                    context = Context(tried := self._engine, stream)
            engine, inputs = context.engine, dict(zip(self._partition.inputs, arrays, strict=True))
            shapes_given = {name: stream.download([inputs[name]])[0] for name in engine.on_host & inputs.keys()}
            shapes = {name: array.shape for name, array in inputs.items()}
            values = {name: tuple(array.ravel().tolist()) for name, array in shapes_given.items()}
            profile = engine.profile_for(shapes, values)
            if profile is None:
                return stream.upload(self._run_outside(stream.download(arrays), shapes, values))
            return context.run(profile, inputs | shapes_given)

        return run

    def _run_outside(self, arrays: Sequence[Any], shapes: dict[str, Shape], values: dict[str, Shape]) -> Sequence[Any]:
        with self._lock:
            self._on_cpu = self._on_cpu or self._backend.fallback.load(self._partition.plain()).open(None)
        started = time.perf_counter()
        outputs = [*self._on_cpu(arrays), *[np.zeros((), np.float32)] * bool(self._partition.alarm)]
        with self._lock:
            self._patience -= time.perf_counter() - started
            if all(math.prod(shape) for shape in shapes.values()):  # empty rows cost the CPU nothing
                self._missed = _widened(self._missed or self._partition.profiles[-1], shapes, values)
            if self._missed and self._patience < 0:
                try:
                    self._use([*self._partition.profiles, self._missed])
                except BackendRefusal:
                    self._patience = math.inf
        return outputs


def _widened(profile: Profile, shapes: dict[str, Shape], values: dict[str, Shape]) -> Profile:
    return {
        name: TensorRange(
            known.shape.widened(shapes[name]),
            known.values.widened(values[name]) if known.values and name in values else known.values,
        )
        for name, known in profile.items()
    }
