"""What this process has to compute on. Imports no GPU library."""

import ctypes
import functools
import importlib.util
import itertools
import math
import os
import platform
from contextlib import suppress
from pathlib import Path

# Full TensorRT first. The last is what TensorRT-RTX's two wheels install without their metapackage.
TENSORRT_MODULES = ("tensorrt", "tensorrt_rtx", "tensorrt_rtx_bindings")


def count_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # a container's quota; "max" where there is none
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores


def count_gpus() -> int:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int()
    return 0 if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)) else count.value


def tensorrt_module() -> str | None:
    return next((name for name in TENSORRT_MODULES if importlib.util.find_spec(name)), None)


def _installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ImportError:  # its package is absent too
        return False


def installed_backends(on_gpu: bool) -> tuple[str, ...]:
    """Best first."""
    if on_gpu:
        found = {"tensorrt": bool(tensorrt_module()), "native": _installed("nvmath") and _installed("cudnn")}
    else:
        found = {"onnxruntime": True, "openvino": _installed("openvino"), "native": True}
    return tuple(name for name, is_there in found.items() if is_there)


def missing_gpu_libraries() -> list[str]:
    found = {"CuPy": _installed("cupy"), "TensorRT or cuDNN": installed_backends(True)}
    return [name for name, module in found.items() if not module]


def decodes_jpeg_on_gpu() -> bool:
    return _installed("nvidia.nvimgcodec")


def cpu_kind() -> str:
    return _cpu_facts().get("model name", platform.machine())


def cpu_has_bf16() -> bool:
    return _cpu_has("avx512_bf16", "amx_bf16", "bf16")


def cpu_saturates_int8() -> bool:
    """Without VNNI, an x86 processor sums pairs of products in 16 bits."""
    return _cpu_has("sse2") and not _cpu_has("avx512_vnni", "avx_vnni")


def _cpu_has(*flags: str) -> bool:
    facts = _cpu_facts()
    return not set(flags).isdisjoint(facts.get("flags", facts.get("Features", "")).split())


@functools.cache
def _cpu_facts() -> dict[str, str]:
    with suppress(OSError), open("/proc/cpuinfo") as file:
        lines = (line.partition(":") for line in itertools.takewhile(str.strip, file))
        return {key.strip(): value.strip() for key, _, value in lines}
    return {}
