"""The ways in which a job could run on a worker, in the order in which they are tried."""

from dataclasses import dataclass, replace

from distinfer.errors import Refused
from distinfer.fleet.order import Host, Kept
from distinfer.job.settings import BACKENDS, Settings
from distinfer.runtime.variant import Variant

GPU_EXTRA = "install distinfer with its 'gpu' extra ('gpu-cuda12' for CUDA 12, 'rtx' for TensorRT-RTX)"
_OPENVINO_EXTRA = "install distinfer with its 'openvino' extra"
_PRECISIONS_ON_A_CPU = {"onnxruntime": ("fp32", "fp16", "int8"), "openvino": ("fp32", "bf16", "int8")}


@dataclass(frozen=True)
class Candidate:
    variant: Variant
    is_rival: bool = True  # timed against one that has passed the check
    is_fallback: bool = True  # tried while none has


def candidates(job: Settings, host: Host, on_gpu: bool, kept: Kept | None = None) -> list[Candidate]:
    found = _on_gpu(job, host) if on_gpu else _on_cpu(job, host)
    if kept is None:
        return found
    same = [c.variant for c in found if c.variant.precision == kept.precision]
    same.sort(key=lambda variant: variant.backend != kept.backend)
    # Where the kept precision is not to be had, only a more exact one may stand in for it.
    exact = [c.variant for c in found if c.variant.precision == "fp32" != kept.precision]
    chosen = [*(replace(variant, careful=kept.careful, ranges=kept.ranges) for variant in same), *exact]
    # With fp32 there is nothing to keep the same, and the fastest backend may be another by now.
    return found if job.precision == "fp32" else [Candidate(variant, is_rival=False) for variant in chosen]


def _backends(job: Settings, host: Host) -> list[str]:
    if job.backend == "auto":
        return list(host.backends)
    if job.backend not in host.backends:
        advice = _OPENVINO_EXTRA if job.backend == "openvino" else GPU_EXTRA
        raise Refused(f"{host.node} lacks the libraries for '{job.backend}'; {advice}", ("backend",))
    return [job.backend]


def _on_gpu(job: Settings, host: Host) -> list[Candidate]:
    exact, backends = job.tensorrt.model_copy(update={"tf32": False}), _backends(job, host)

    def of(precision: str, is_rival: bool = True, is_fallback: bool = True) -> list[Candidate]:
        variants = [Variant(backend, True, precision, exact) for backend in backends if precision in host.precisions]
        found = [Candidate(variant, is_rival, is_fallback) for variant in variants]
        if job.tensorrt.tf32 and found and backends[0] == "tensorrt":
            found[:1] = [
                replace(found[0], variant=replace(variants[0], tensorrt=job.tensorrt)),
                replace(found[0], is_rival=False),
            ]
        return found

    # A precision that fails on the GPU is the user's to change. Passing on the CPU would only hide that.
    may_leave_gpu = job.wanted_device == job.backend == "auto" and job.precision in ("fp32", "auto")
    last = [Candidate(Variant(), is_rival=False)] if may_leave_gpu else []
    if job.precision == "auto":
        narrow = [*of("fp8", is_fallback=False), *of("int8", is_fallback=False)]
        return [*of("fp16"), *narrow, *of("bf16", is_rival=False), *of("fp32", is_rival=False), *last]
    if job.precision not in host.precisions:
        raise Refused(f"the {host.kind} has no {job.precision}; use fp16 or auto", ("precision",))
    return [*of(job.precision), *last]


def _on_cpu(job: Settings, host: Host) -> list[Candidate]:
    # Native computes every precision here, and none quickly. Of the others we know nothing.
    if job.backend == "native" or job.backend not in BACKENDS or job.onnxruntime.providers:
        name = "providers" if job.onnxruntime.providers else job.backend
        return [Candidate(Variant(name, precision=job.precision.replace("auto", "fp32")))]
    backends = [backend for backend in _backends(job, host) if backend in _PRECISIONS_ON_A_CPU]

    def of(precision: str) -> list[Variant]:
        able = [backend for backend in backends if precision in _PRECISIONS_ON_A_CPU[backend]]
        return [Variant(backend, precision=precision) for backend in able if precision in host.precisions]

    if job.precision == "auto":
        first, *others = of("fp32")
        rivals = [*of("bf16"), *reversed(of("int8")), *others]
        return [Candidate(first), *(Candidate(variant, is_fallback=False) for variant in rivals)]
    if variants := of(job.precision):
        return [Candidate(variant) for variant in variants]
    if job.precision == "fp8":
        cause = "fp8 needs a GPU"
    elif job.precision not in host.precisions:
        cause = f"the processor of {host.node} has no {job.precision}"
    elif job.backend == "auto":
        cause = f"{job.precision} on a CPU needs OpenVINO; {_OPENVINO_EXTRA}"
    else:
        cause = f"'{job.backend}' has no {job.precision}"
    raise Refused(f"{cause}; 'auto' takes the fastest precision that there is", ("precision",))
