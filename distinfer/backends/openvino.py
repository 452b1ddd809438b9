"""OpenVINO on the CPU, for bf16 and int8 on processors that have them."""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from distinfer.backends import devices
from distinfer.backends.base import BackendRefusal, Kernel, Loaded, OperatorTime
from distinfer.cache import Cache
from distinfer.errors import RowFault, one_line
from distinfer.program.lowering import Lowering
from distinfer.program.plan import GRAPH_FILE, Partition
from distinfer.program.support import Pass

# Its model converter sends telemetry when it is imported, and OpenVINO does without it.
sys.modules.setdefault("openvino.tools.ovc", None)  # type: ignore[arg-type]
import openvino  # noqa: E402

if TYPE_CHECKING:
    import onnx_ir as ir

    from distinfer.backends.cuda import Stream

# Not DOUBLE, which it would quietly round to FLOAT.
_TYPES = {"FLOAT", "FLOAT16", "INT64", "INT32", "INT8", "UINT8", "BOOL"}
_OUT_OF_MEMORY = ("Failed to allocate", "bad_alloc")


@functools.cache
def _core() -> Any:
    return openvino.Core()


class OpenVino:
    name = "openvino"
    on_gpu = False
    needs_shapes = False

    def __init__(self, cache: Cache, cores: int, lanes: int) -> None:
        self._cache, self._cores, self._lanes = cache, cores, lanes

    @property
    def identity(self) -> str:
        return f"openvino {openvino.get_version()} on {devices.cpu_kind()}"

    def accepts(self, node: ir.Node) -> bool:
        from distinfer.program.graph import holds_only

        return not node.domain and holds_only(node, _TYPES)

    def passes(self, lowering: Lowering) -> dict[str, Pass]:
        """bf16 is no pass: OpenVINO chooses the operators itself."""
        from distinfer.analysis.alarms import watch_indices, watch_large_integers
        from distinfer.analysis.quantise import Scheme, quantise_passes

        watch = functools.partial(watch_indices, lowering=lowering)
        scheme = Scheme(unsigned=True, seven_bit_weights=devices.cpu_saturates_int8())
        return {**quantise_passes(lowering, scheme), "watch integers": watch_large_integers, "watch indices": watch}

    def refusals(self, partition: Partition) -> dict[str, str]:
        return {}

    def load(self, partition: Partition) -> _Compiled:
        settings = {
            # Left to itself it would take bf16 wherever the processor has it.
            "INFERENCE_PRECISION_HINT": "bf16" if partition.precision == "bf16" else "f32",
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0",
            "NUM_STREAMS": str(self._lanes),
            "INFERENCE_NUM_THREADS": self._cores,
            "ENABLE_HYPER_THREADING": True,
            "ENABLE_CPU_PINNING": False,
            # It would keep kernels for 5,000 shapes, which takes gigabytes where texts have many lengths.
            "CPU_RUNTIME_CACHE_CAPACITY": "64",
        }
        try:
            found = _Compiled(self._cache.require(partition.form) / GRAPH_FILE, settings)
        except RuntimeError as error:
            raise BackendRefusal(_cause(error)) from None
        if (len(found.model.inputs), len(found.model.outputs)) != (len(partition.inputs), len(partition.results)):
            raise BackendRefusal("it reads the graph with other inputs or outputs")
        return found


class _Compiled(Loaded):
    def __init__(self, graph: Path, settings: dict[str, Any]) -> None:
        self._graph, self._settings = graph, settings
        self.model = _core().compile_model(_core().read_model(graph), "CPU", settings)

    def shrink(self) -> None:
        try:
            self.model.release_memory()
        except RuntimeError as error:
            if "busy" not in str(error):  # else another lane is using that memory
                raise

    def time_operators(self, arrays: Sequence[Any], stream: Stream | None) -> list[OperatorTime]:
        request = _Compiled(self._graph, self._settings | {"PERF_COUNT": True}).model.create_infer_request()
        for _ in range(2):
            request.infer(list(arrays))
        found = (
            OperatorTime(own.node_name, own.node_type, own.real_time.total_seconds()) for own in request.profiling_info
        )
        return [own for own in found if own.seconds]

    def open(self, stream: Stream | None) -> Kernel:
        request = self.model.create_infer_request()

        def run(arrays: Sequence[Any]) -> list[Any]:
            try:
                request.infer([np.require(array, requirements=("C", "W")) for array in arrays], True, True)
            except RuntimeError as error:
                if any(sign in str(error) for sign in _OUT_OF_MEMORY):
                    raise MemoryError(_cause(error)) from None
                raise RowFault(f"the model failed: {_cause(error)}") from None
            return [tensor.data.copy() for tensor in request.output_tensors]

        return run


def _cause(error: Exception) -> str:
    return one_line(
        " ".join(line for line in str(error).splitlines() if not line.startswith(("Exception from", "Check '")))
    )
