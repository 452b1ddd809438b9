"""Whichever TensorRT is installed. The few differences between them are settled here."""

import functools
import importlib
import threading
from typing import Any

from distinfer.backends.devices import TENSORRT_MODULES, tensorrt_module
from distinfer.errors import one_line

trt: Any = importlib.import_module(tensorrt_module() or TENSORRT_MODULES[0])
VERSION = f"{'TensorRT' if trt.__name__ == 'tensorrt' else 'TensorRT-RTX'} {trt.__version__}"


class _Log(trt.ILogger):  # type: ignore[misc]
    """TensorRT reports a failure by returning None and logging why."""

    def __init__(self) -> None:
        trt.ILogger.__init__(self)
        self._errors: list[str] = []
        self._lock = threading.Lock()

    def log(self, severity: Any, message: str) -> None:
        if severity in (trt.ILogger.Severity.ERROR, trt.ILogger.Severity.INTERNAL_ERROR):
            with self._lock:
                self._errors = [*self._errors[:2], message]

    def take_errors(self) -> str:
        with self._lock:
            errors, self._errors = self._errors, []
        return one_line("; ".join(errors)) or "no reason given"


# TensorRT keeps the first logger that it is given for the life of the process.
LOG = _Log()


@functools.cache
def runtime() -> Any:
    # The parser registers the standard plugins, but a worker that finds its engine in the cache never parses.
    if hasattr(trt, "init_libnvinfer_plugins"):
        trt.init_libnvinfer_plugins(LOG, "")
    return trt.Runtime(LOG)


def new_network(builder: Any) -> Any:
    """Strongly typed, so that precision is what the graph says. TensorRT 11 knows no other kind."""
    flag = getattr(trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED", None)
    return builder.create_network(0 if flag is None else 1 << int(flag))


def target_this_gpu(config: Any) -> None:
    """TensorRT-RTX would else build for every RTX card, and for no other."""
    if hasattr(config, "set_compute_capability"):
        config.num_compute_capabilities = 1
        config.set_compute_capability(trt.ComputeCapability.CURRENT, 0)


def new_context(engine: Any) -> Any:
    """TensorRT-RTX needs its runtime configuration to outlive the context, so the pair is returned."""
    if not hasattr(trt, "DynamicShapesKernelSpecializationStrategy"):
        return engine.create_execution_context(), None
    config = engine.create_runtime_config()
    return engine.create_execution_context(config), config
