"""Finds what each node has to compute with, and what it lacks."""

import importlib.metadata
import os
import platform
import socket
from contextlib import suppress
from dataclasses import dataclass, replace

import distinfer
from distinfer.backends import devices
from distinfer.cache import Cache
from distinfer.errors import Refused, one_line
from distinfer.fleet.candidates import GPU_EXTRA
from distinfer.models.hugging_face.export import EXPORT_EXTRA, missing_export_libraries

_LIBRARIES = (
    *("onnxruntime", "pyarrow", "ray", "tokenizers", "openvino", "torch", "transformers"),
    *(f"{name}{cuda}" for name in ("tensorrt-cu", "nvidia-cudnn-cu", "nvidia-nccl-cu") for cuda in (12, 13)),
    *("cupy-cuda12x", "cupy-cuda13x", "tensorrt-rtx-cu13-libs", "nvmath-python"),
)


@dataclass(frozen=True)
class NodeReport:
    name: str
    version: str
    python: str
    cpu: str
    cores: int
    gpus: int
    gpu: str | None  # its kind
    backends: dict[str, tuple[str, ...]]  # by device
    libraries: dict[str, str]
    advice: tuple[str, ...]


@dataclass(frozen=True)
class Diagnosis:
    here: NodeReport
    cluster: str | None
    nodes: list[NodeReport]
    silent: dict[str, str]  # the cluster's nodes that gave no report, each with the cause


def doctor(cluster: str | None = None) -> Diagnosis:
    """Of this machine, and of each node of the Ray cluster at `cluster`, or else at RAY_ADDRESS."""
    here, address = examine_node(), cluster or os.environ.get("RAY_ADDRESS")
    if missing := missing_export_libraries():
        lack = f"models without an ONNX file need {' and '.join(missing)} where they are submitted; {EXPORT_EXTRA}"
        here = replace(here, advice=(*here.advice, lack))
    if address in (None, "", "local"):
        return Diagnosis(here, None, [], {})
    from distinfer.api.survey import on_each_node

    reports, silent = on_each_node(str(address), examine_node)
    mismatch = f"install distinfer {here.version}, as the submitting machine has"
    nodes = [node if node.version == here.version else replace(node, advice=(mismatch,)) for node in reports]
    return Diagnosis(here, address, nodes, silent)


def examine_node() -> NodeReport:
    gpus, kind, advice = devices.count_gpus(), None, []
    backends = {"cpu": devices.installed_backends(False)}
    if gpus and (missing := devices.missing_gpu_libraries()):
        advice.append(f"the GPU needs {' and '.join(missing)}; {GPU_EXTRA}")
    elif gpus:
        try:
            from distinfer.backends import cuda

            kind, backends["gpu"] = cuda.gpu_kind(), devices.installed_backends(True)
        except Exception as error:  # CuPy's own, such as for a driver that is older than its CUDA
            advice.append(f"CuPy cannot use the GPU ({one_line(error, 200)}); {GPU_EXTRA}")
    if not gpus and devices.cpu_has_bf16() and "openvino" not in backends["cpu"]:
        advice.append("this processor computes in bf16; to use that, install distinfer with its 'openvino' extra")
    try:
        with Cache().scratch():
            pass
    except (Refused, OSError) as error:
        advice.append(
            str(error) if isinstance(error, Refused) else f"cannot write the cache ({error}); set DISTINFER_CACHE"
        )
    versions = {}
    for name in _LIBRARIES:
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    if gpus and versions.get("tokenizers", "").startswith("0."):
        advice.append("tokenizers 1.0 feeds a GPU ten times as fast; keep the 'export' extra in another environment")
    return NodeReport(
        name=socket.gethostname(),
        version=distinfer.__version__,
        python=platform.python_version(),
        cpu=devices.cpu_kind(),
        cores=devices.count_cores(),
        gpus=gpus,
        gpu=kind,
        backends=backends,
        libraries=versions,
        advice=tuple(advice),
    )
