"""One rank's share of a machine: its backends, and how many batches it runs at once."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from distinfer.backends import devices
from distinfer.backends.base import Backend
from distinfer.backends.onnxruntime import OnnxRuntime
from distinfer.cache import Cache
from distinfer.runtime.variant import Variant

if TYPE_CHECKING:
    from distinfer.backends.cuda import Stream

_GPU_LANES = 2  # one computes while the other copies
_SMALL_MODEL_BYTES = 1 << 30
_MOST_CPU_LANES = 16


@dataclass(frozen=True)
class Machine:
    """`gpu` is the kind of GPU. Without one it can plan for a GPU, and not run."""

    cache: Cache
    cores: int
    gpu: str | None = None
    gpu_bytes: int | None = None
    maps_weights: bool = False  # on the CPU, which is slower and needs no memory for them

    @classmethod
    def detect(cls, cache: Cache, cores: int, for_gpu: bool) -> Machine:
        if not for_gpu or not devices.count_gpus():
            return cls(cache, cores)
        from distinfer.backends import cuda

        return cls(cache, cores, cuda.gpu_kind(), cuda.gpu_bytes())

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

    def cpu_backend(self, lanes: int = 1) -> OnnxRuntime:
        # Lanes share one pool of threads, and each lane's own thread works too.
        return OnnxRuntime(self.cache, max(1, self.cores - lanes + 1), self.maps_weights)

    def backends(self, variant: Variant, lanes: int = 1) -> list[Backend]:
        """Best first. The last takes every operator."""
        cpu = self.cpu_backend(lanes)
        found: list[Backend] = []
        if variant.backend == "tensorrt":
            from distinfer.backends.tensorrt.backend import TensorRT

            found.append(TensorRT(self.cache, variant.tensorrt, self.gpu, cpu))
        if variant.backend == "native" or (variant.on_gpu and "native" in devices.installed_backends(True)):
            from distinfer.backends.native.backend import Native

            found.append(Native(self.cache, variant.on_gpu, self.gpu))
        if variant.backend == "openvino":
            from distinfer.backends.openvino import OpenVino

            found.append(OpenVino(self.cache, self.cores, lanes))
        return [*found, cpu]

    def new_stream(self) -> Stream:
        from distinfer.backends import cuda

        return cuda.Stream()
