"""Lets the GPU code run where there is none.

Host memory stands in for CuPy's, NumPy for cuBLASLt and cuDNN, Pillow for nvImageCodec, and ONNX Runtime for an engine.
Generated kernels are compiled for the CPU and really run, and TensorRT's parser and builder stay real. This finds
mistakes in our own handling of buffers, addresses, layouts and graphs, and says nothing of what the libraries do.
"""

import functools
import importlib.machinery
import importlib.util
import sys
import types

from distinfer.backends import devices
from tests.support.stand_in import cublaslt, cudnn, cupy, nccl, nvimgcodec, tensorrt

_NATIVE = ("kernels", "cublaslt", "cudnn_graphs", "arena", "device", "replay", "jpeg")
_WRAPPERS = ("backends.cuda", "comm.nccl", *(f"backends.native.gpu.{name}" for name in _NATIVE))


def _module(name, **members):
    module = types.ModuleType(name)
    module.__spec__ = importlib.machinery.ModuleSpec(name, None, is_package=True)
    vars(module).update(members, __path__=[])
    return module


@functools.cache
def _own_copy(name):
    """Of a module that imports a GPU library, so that a real GPU can be used in the same process."""
    module = importlib.util.module_from_spec(
        spec := importlib.machinery.PathFinder.find_spec(name, _parent(name).__path__)
    )
    sys.modules[name] = module
    spec.loader.exec_module(module)
    return module


def _parent(name):
    return importlib.import_module(name.rpartition(".")[0])


def install(monkeypatch):
    libraries = {
        "cupy": cupy,
        "cupy.cuda": _module("cupy.cuda", nccl=nccl.library()),
        "cupyx": _module("cupyx", empty_pinned=cupy.spoilt),
        "nvmath": _module("nvmath"),
        "nvmath.bindings": _module("nvmath.bindings", cublasLt=cublaslt),
        "cudnn": cudnn,
        "nvidia": _module("nvidia", nvimgcodec=nvimgcodec),
        "nvidia.nvimgcodec": nvimgcodec,
    }
    runtime = tensorrt.install(monkeypatch) if devices.tensorrt_module() else None
    for name, module in libraries.items():
        monkeypatch.setitem(sys.modules, name, module)
    for name in (f"distinfer.{wrapper}" for wrapper in _WRAPPERS):
        monkeypatch.setitem(sys.modules, name, None)
        sys.modules[name] = module = _own_copy(name)
        monkeypatch.setattr(_parent(name), name.rpartition(".")[2], module, raising=False)
    monkeypatch.setattr(devices, "count_gpus", lambda: 1)
    cupy.calls.clear()
    return runtime
