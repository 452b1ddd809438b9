"""One rank's share of a machine: its backends, and how many batches it runs at once."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from distinfer.backends import devices
from distinfer.backends.base import Backend
from distinfer.backends.onnxruntime import OnnxRuntime
from distinfer.cache import Cache
from distinfer.job.schema import TensorRT

if TYPE_CHECKING:
    from distinfer.backends.cuda import Stream

_GPU_LANES = 2  # one computes while the other copies
_SMALL_MODEL_BYTES = 1 << 30
_MOST_CPU_LANES = 16


@dataclass(frozen=True)
class Machine:
    """`gpu` is the kind of GPU. `for_gpu` without one is enough to plan, and not to run."""

    cache: Cache
    cores: int
    for_gpu: bool = False
    gpu: str | None = None
    gpu_bytes: int | None = None

    @classmethod
    def detect(cls, cache: Cache, cores: int, for_gpu: bool) -> Machine:
        if not for_gpu or not devices.count_gpus():
            return cls(cache, cores, for_gpu)
        from distinfer.backends import cuda

        return cls(cache, cores, True, cuda.gpu_kind(), cuda.gpu_bytes())

    def lanes(self, weight_bytes: int, on_gpu: bool) -> int:
        """Cores that each run a batch of their own beat cores that share one, unless memory is the limit."""
        if on_gpu:
            return _GPU_LANES
        most = _MOST_CPU_LANES if weight_bytes < _SMALL_MODEL_BYTES else 1
        return next(lanes for lanes in range(min(most, self.cores), 0, -1) if self.cores % lanes <= self.cores // 16)

    def cpu_backend(self, lanes: int = 1) -> OnnxRuntime:
        # Lanes share one pool of threads, and each lane's own thread works too.
        return OnnxRuntime(self.cache, max(1, self.cores - lanes + 1))

    def backends(self, options: TensorRT, lanes: int = 1) -> list[Backend]:
        """Best first. The last takes every operator."""
        cpu = self.cpu_backend(lanes)
        if not self.for_gpu:
            return [cpu]
        from distinfer.backends.tensorrt.backend import TensorRT as TensorRTBackend

        return [TensorRTBackend(self.cache, options, self.gpu, cpu), cpu]

    def new_stream(self) -> Stream:
        from distinfer.backends import cuda

        return cuda.Stream()
