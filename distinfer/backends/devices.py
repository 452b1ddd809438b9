"""What this process has to compute on. Imports no GPU library."""

import ctypes
import importlib.util
import math
import os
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


def missing_gpu_libraries() -> list[str]:
    found = {"CuPy": importlib.util.find_spec("cupy"), "TensorRT": tensorrt_module()}
    return [name for name, module in found.items() if not module]
