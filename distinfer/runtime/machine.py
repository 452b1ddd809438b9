"""One rank's share of a machine: its backends, and how many batches it runs at once."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from distinfer.backends import devices
from distinfer.backends.base import Backend
from distinfer.backends.onnxruntime import OnnxRuntime, Setup
from distinfer.cache import Cache
from distinfer.job.settings import Settings
from distinfer.program.plan import LAST_RESORT
from distinfer.program.support import Pass
from distinfer.runtime.variant import Variant

if TYPE_CHECKING:
    from distinfer.backends.cuda import Stream

_GPU_LANES = 2  # one computes while the other copies
_SMALL_MODEL_BYTES = 1 << 30
_MOST_CPU_LANES = 16


@dataclass(frozen=True)
class Extensions:
    """The user's own code, loaded."""

    operators: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    passes: Mapping[str, Pass] = field(default_factory=dict)


@dataclass(frozen=True)
class Machine:
    """`gpu` is the kind of GPU. Without one it can plan for a GPU, and not run."""

    cache: Cache
    cores: int
    settings: Settings = field(default_factory=Settings)
    extensions: Extensions = field(default_factory=Extensions)
    gpu: str | None = None
    gpu_bytes: int | None = None
    maps_weights: bool = False  # on the CPU, which is slower and needs no memory for them

    @classmethod
    def detect(
        cls,
        cache: Cache,
        cores: int,
        for_gpu: bool,
        settings: Settings | None = None,
        extensions: Extensions | None = None,
    ) -> Machine:
        settings = settings or Settings()
        machine = cls(cache, settings.threads or cores, settings, extensions or Extensions())
        if not for_gpu or not devices.count_gpus():
            return machine
        from distinfer.backends import cuda

        return replace(machine, gpu=cuda.gpu_kind(), gpu_bytes=cuda.gpu_bytes())

    def precisions(self, on_gpu: bool) -> tuple[str, ...]:
        if not on_gpu:
            return ("fp32", "fp16", "int8", *["bf16"] * devices.cpu_has_bf16())
        if not self.gpu:
            return ("fp32", "fp16", "int8", "bf16", "fp8")
        from distinfer.backends import cuda

        return cuda.gpu_precisions()

    def for_rescoring(self, weight_bytes: int) -> Machine:
        """The plain model is seldom needed, and must not double a large one's memory."""
        return replace(self, maps_weights=weight_bytes >= _SMALL_MODEL_BYTES // 2)

    def lanes(self, weight_bytes: int, on_gpu: bool) -> int:
        """Cores that each run a batch of their own beat cores that share one, unless memory is the limit."""
        if on_gpu:
            return _GPU_LANES
        most = _MOST_CPU_LANES if weight_bytes < _SMALL_MODEL_BYTES else 1
        return next(lanes for lanes in range(min(most, self.cores), 0, -1) if self.cores % lanes <= self.cores // 16)

    def cpu_backend(self, lanes: int = 1, uses_providers: bool = False) -> OnnxRuntime:
        # Lanes share one pool of threads, and each lane's own thread works too.
        threads, level = max(1, self.cores - lanes + 1), 0 if self.maps_weights else self.settings.passes.level
        setup = Setup(threads, level, self.settings.onnxruntime, uses_providers, has_cores_to_spare=threads > lanes)
        return OnnxRuntime(self.cache, setup, self.extensions.operators)

    def backends(self, variant: Variant, lanes: int = 1) -> list[Backend]:
        """Best first. The last takes every operator."""
        cpu, names = self.cpu_backend(lanes), [variant.backend]
        if variant.backend == "tensorrt" and "native" in devices.installed_backends(True):
            names.append("native")
        return [*(self._backend(name, variant, lanes, cpu) for name in names if name != LAST_RESORT), cpu]

    def _backend(self, name: str, variant: Variant, lanes: int, cpu: OnnxRuntime) -> Backend:
        if name == "tensorrt":
            from distinfer.backends.tensorrt.backend import TensorRT

            return TensorRT(self.cache, variant.tensorrt, self.gpu, cpu)
        if name == "native":
            from distinfer.backends.native.backend import Native

            return Native(self.cache, variant.on_gpu, self.gpu)
        if name == "openvino":
            from distinfer.backends.openvino import OpenVino

            return OpenVino(self.cache, self.cores, lanes)
        if name == "providers":
            return self.cpu_backend(lanes, uses_providers=True)
        from distinfer.backends.plugins import open_plugin

        return open_plugin(name, self.cache, self.cores)

    def new_stream(self, callers: Any = None) -> Stream:
        from distinfer.backends import cuda

        return cuda.Stream(callers)
