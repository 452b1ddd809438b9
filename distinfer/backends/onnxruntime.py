"""ONNX Runtime on the CPU: the default there, the reference for checks, and the last resort for any operator."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import onnxruntime
from onnxruntime.capi import onnxruntime_pybind11_state as status

from distinfer.backends.base import Kernel
from distinfer.cache import Cache
from distinfer.errors import Refused, RowFault, one_line
from distinfer.program.lowering import Lowering
from distinfer.program.plan import GRAPH_FILE, LAST_RESORT, Partition
from distinfer.program.support import Pass

if TYPE_CHECKING:
    import onnx_ir as ir

    from distinfer.backends.cuda import Stream

_RUN_ERRORS = (status.Fail, status.InvalidArgument, status.RuntimeException)
_LOAD_ERRORS = (*_RUN_ERRORS, status.InvalidGraph, status.InvalidProtobuf, status.NotImplemented)
_OUT_OF_MEMORY = ("Failed to allocate memory", "bad_alloc")
_FATAL_ONLY = 4


class Session:
    """One saved graph. Several threads may run it at once."""

    artefacts: tuple[str, ...] = ()

    def __init__(self, graph: Path, threads: int, optimise: bool = True) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = _FATAL_ONLY
        # Idle threads that spin would take cores from reading and tokenising.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        # Without VNNI, its quickest integer products saturate.
        options.add_session_config_entry("session.x64quantprecision", "1")
        if not optimise:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
            # Weights then stay mapped from their file, so a model need not fit in memory to be checked.
            options.add_session_config_entry("session.disable_prepacking", "1")
        try:
            self._session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
        except _LOAD_ERRORS as error:
            cause = _cause(error).replace(f"Load model from {graph} failed:", "")
            raise Refused(f"ONNX Runtime cannot load the graph: {cause}", ("model",)) from None
        self._inputs = [value.name for value in self._session.get_inputs()]
        self._outputs = [value.name for value in self._session.get_outputs()]

    def open(self, stream: Stream | None) -> Kernel:
        return self.run

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        try:
            return list(self._session.run(self._outputs, dict(zip(self._inputs, inputs, strict=True))))
        except _RUN_ERRORS as error:
            if any(sign in str(error) for sign in _OUT_OF_MEMORY):
                raise MemoryError(_cause(error)) from None
            raise RowFault(f"the model failed: {_cause(error)}") from None

    def run_named(self, inputs: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(self._outputs, self.run([inputs[name] for name in self._inputs]), strict=True))


def _cause(error: Exception) -> str:
    return one_line(str(error).split(" : ", 3)[-1])


class OnnxRuntime:
    name = LAST_RESORT
    on_gpu = False
    needs_shapes = False

    def __init__(self, cache: Cache, threads: int, maps_weights: bool = False) -> None:
        self._cache, self._threads, self._maps_weights = cache, threads, maps_weights

    @property
    def identity(self) -> str:
        return f"onnxruntime {onnxruntime.__version__}"

    def accepts(self, node: ir.Node) -> bool:
        return True

    def passes(self, lowering: Lowering) -> dict[str, Pass]:
        from distinfer.analysis.precision import half_passes
        from distinfer.analysis.quantise import Scheme, quantise_passes

        return quantise_passes(lowering, Scheme(unsigned=True)) | half_passes(lowering)

    def refusals(self, partition: Partition) -> dict[str, str]:
        return {}

    def load(self, partition: Partition) -> Session:
        return Session(self._cache.require(partition.form) / GRAPH_FILE, self._threads, not self._maps_weights)

    def evaluate(self, program: ir.Model) -> Callable[[dict[str, Any]], dict[str, Any]]:
        """The program as it stands, with none of ONNX Runtime's own rewriting."""
        from distinfer.program.graph import save

        with self._cache.scratch() as folder:
            return Session(save(program, folder), self._threads, optimise=False).run_named
