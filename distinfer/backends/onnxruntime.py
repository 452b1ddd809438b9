"""ONNX Runtime: the default on a CPU, the reference for checks, the last resort, and the way to other accelerators."""

from __future__ import annotations

import functools
import json
import math
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import onnxruntime
from onnxruntime.capi import onnxruntime_pybind11_state as status

from distinfer.backends.base import Kernel, Loaded, OperatorTime
from distinfer.cache import Cache
from distinfer.errors import Refused, RowFault, one_line, suggest
from distinfer.job.settings import OnnxRuntimeOptions
from distinfer.program.lowering import Lowering
from distinfer.program.plan import GRAPH_FILE, LAST_RESORT, Partition
from distinfer.program.support import Pass

if TYPE_CHECKING:
    import onnx_ir as ir

    from distinfer.backends.cuda import Stream
    from distinfer.backends.custom import Operators

_RUN_ERRORS = (status.Fail, status.InvalidArgument, status.RuntimeException)
_LOAD_ERRORS = (*_RUN_ERRORS, status.InvalidGraph, status.InvalidProtobuf, status.NotImplemented)
_OUT_OF_MEMORY = ("Failed to allocate memory", "bad_alloc")
_FATAL_ONLY = 4
_LEVELS = ("ORT_DISABLE_ALL", "ORT_ENABLE_BASIC", "ORT_ENABLE_ALL")
_CPU = "CPUExecutionProvider"
_RACE_AFTER = 20  # times as long as loading took
_RACE_RUNS, _RACE_GAIN = 5, 1.15
_LARGEST_RACED = 256 << 20


@dataclass(frozen=True)
class Setup:
    """At `level` 0 nothing is rewritten, and weights stay mapped from their file, so they need not fit in memory."""

    threads: int = 1
    level: int = 2
    options: OnnxRuntimeOptions = field(default_factory=OnnxRuntimeOptions)
    uses_providers: bool = False
    has_cores_to_spare: bool = False


def _open(graph: Path, setup: Setup, side_by_side: bool = False, profile: Path | None = None) -> Any:
    options, wishes = onnxruntime.SessionOptions(), setup.options
    options.intra_op_num_threads = options.inter_op_num_threads = setup.threads
    options.log_severity_level = _FATAL_ONLY
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, _LEVELS[setup.level])
    # Idle threads that spin would take cores from reading and tokenising.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # Without VNNI, its quickest integer products saturate.
    options.add_session_config_entry("session.x64quantprecision", "1")
    options.add_session_config_entry("session.disable_prepacking", str(int(not setup.level)))
    options.enable_cpu_mem_arena = bool(setup.level)  # a reference would keep its largest batch's memory
    if side_by_side:
        options.execution_mode = onnxruntime.ExecutionMode.ORT_PARALLEL
        options.intra_op_num_threads = max(1, setup.threads // 2)
    if profile:
        options.enable_profiling, options.profile_file_prefix = True, str(profile)
    named = {name: own for name, own in wishes.providers.items() if setup.uses_providers}
    try:
        for library in wishes.libraries:
            options.register_custom_ops_library(library)
        providers = [*named.items(), *[(_CPU, dict[str, str]())] * (_CPU not in named)]
        session = onnxruntime.InferenceSession(graph, options, providers, disabled_optimizers=set(wishes.disable))
    except status.NoSuchFile:
        raise Refused(f"{graph} has left the cache; open the model again") from None
    except _LOAD_ERRORS as error:
        cause = _cause(error).replace(f"Load model from {graph} failed:", "")
        raise Refused(f"ONNX Runtime cannot load the graph: {cause}", ("model",)) from None
    if absent := named.keys() - set(session.get_providers()):  # it would go on without them
        raise Refused(f"'{min(absent)}' does not start on this machine", ("onnxruntime", "providers"))
    session.disable_fallback()
    return session


class Session(Loaded):
    """One saved graph. Several threads may run it at once."""

    def __init__(self, graph: Path, setup: Setup, may_race: bool = False) -> None:
        started, self._graph, self._setup = time.perf_counter(), graph, setup
        self.side_by_side = setup.options.branches is True and setup.level > 0
        self._session = _open(graph, setup, self.side_by_side)
        self.inputs = [value.name for value in self._session.get_inputs()]
        self._outputs = [value.name for value in self._session.get_outputs()]
        self._until_race = _RACE_AFTER * (time.perf_counter() - started) if may_race else math.inf

    def open(self, stream: Stream | None) -> Kernel:
        return self.run if self._until_race == math.inf else self._run_until_race

    def run(self, inputs: Sequence[Any], session: Any = None) -> list[Any]:
        try:
            return (session or self._session).run(self._outputs, dict(zip(self.inputs, inputs, strict=True)))  # type: ignore[no-any-return]
        except _RUN_ERRORS as error:
            if any(sign in str(error) for sign in _OUT_OF_MEMORY):
                raise MemoryError(_cause(error)) from None
            raise RowFault(f"the model failed: {_cause(error)}") from None

    def run_named(self, inputs: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(self._outputs, self.run([inputs[name] for name in self.inputs]), strict=True))

    def _run_until_race(self, inputs: Sequence[Any]) -> list[Any]:
        """Once it has been in use for long, it tries whether independent branches are faster side by side."""
        started = time.perf_counter()
        outputs = self.run(inputs)
        self._until_race -= time.perf_counter() - started
        if self._until_race < 0 and self._graph.exists():
            self._until_race, rival = math.inf, _open(self._graph, self._setup, side_by_side=True)
            pairs = [(self._seconds(inputs, None), self._seconds(inputs, rival)) for _ in range(_RACE_RUNS)]
            if min(own for own, _ in pairs) > _RACE_GAIN * min(other for _, other in pairs):
                self._session, self.side_by_side = rival, True
        return outputs

    def _seconds(self, inputs: Sequence[Any], session: Any) -> float:
        started = time.perf_counter()
        self.run(inputs, session)
        return time.perf_counter() - started

    def shrink(self) -> None:
        """Only a new session gives all of the arena back."""
        self._session = _open(self._graph, self._setup, self.side_by_side)

    def time_operators(self, arrays: Sequence[Any], stream: Stream | None) -> list[OperatorTime]:
        with tempfile.TemporaryDirectory() as folder:
            session = _open(self._graph, self._setup, profile=Path(folder, "profile"))
            for _ in range(2):
                self.run(arrays, session)
            events = json.loads(Path(session.end_profiling()).read_bytes())
        began = [event["ts"] for event in events if event["name"] == "model_run"][-1]
        return [
            OperatorTime(event["name"].removesuffix("_kernel_time"), event["args"]["op_name"], event["dur"] / 1e6)
            for event in events
            if event["name"].endswith("_kernel_time") and event["ts"] >= began
        ]


class _WithOperators(Loaded):
    def __init__(self, backend: OnnxRuntime, graph: Path, setup: Setup, partition: Partition) -> None:
        import onnx_ir as ir

        self._backend, self._setup, self._partition = backend, setup, partition
        self._load = functools.partial(ir.load, graph)
        self._run = backend.opened(self._load(), setup)

    def time_operators(self, arrays: Sequence[Any], stream: Stream | None) -> list[OperatorTime]:
        from distinfer.backends.custom import Pieces
        from distinfer.program.graph import save

        times: list[OperatorTime] = []

        def call(name: str, /, *operands: Any, **attributes: Any) -> Any:
            started = time.perf_counter()
            results = self._backend.operators[name](*operands, **attributes)
            times.append(OperatorTime(name, name.rpartition(".")[2], time.perf_counter() - started))
            return results

        def run(piece: ir.Model, values: dict[str, Any]) -> dict[str, Any]:
            with self._backend.cache.scratch() as folder:
                session = Session(save(piece, folder), self._setup)
                times.extend(session.time_operators([values[name] for name in session.inputs], None))
                return session.run_named(values)

        timed = {name: functools.partial(call, name) for name in self._backend.operators}
        pieces = Pieces(self._load(), timed, lambda piece: functools.partial(run, piece))
        pieces(dict(zip(self._partition.inputs, arrays, strict=True)))
        return times

    def open(self, stream: Stream | None) -> Kernel:
        return lambda arrays: list(self._run(dict(zip(self._partition.inputs, arrays, strict=True))).values())


def _cause(error: Exception) -> str:
    return one_line(str(error).split(" : ", 3)[-1])


class OnnxRuntime:
    on_gpu = False  # other providers copy to and from their device themselves
    needs_shapes = False

    def __init__(self, cache: Cache, setup: Setup, operators: Operators | None = None) -> None:
        self.cache, self._setup, self.operators = cache, setup, operators or {}
        self.name = "providers" if setup.uses_providers else LAST_RESORT
        known = onnxruntime.get_available_providers()
        for name in setup.options.providers if setup.uses_providers else ():
            if name not in known:
                cause = f"this build of ONNX Runtime has no '{name}'; {suggest(name, known)}"
                raise Refused(cause, ("onnxruntime", "providers"))

    @property
    def identity(self) -> str:
        return f"{self.name} {onnxruntime.__version__}, {self._setup.options.model_dump_json()}"

    def accepts(self, node: ir.Node) -> bool:
        return True

    def passes(self, lowering: Lowering) -> dict[str, Pass]:
        from distinfer.analysis.precision import half_passes
        from distinfer.analysis.quantise import Scheme, quantise_passes

        return quantise_passes(lowering, Scheme(unsigned=True)) | half_passes(lowering)

    def refusals(self, partition: Partition) -> dict[str, str]:
        return {}

    def load(self, partition: Partition) -> Loaded:
        graph, setup = self.cache.require(partition.form) / GRAPH_FILE, self._setup
        if any(name.rpartition(".")[2] in partition.operators for name in self.operators):
            return _WithOperators(self, graph, setup, partition)
        is_open = setup.options.branches is None and setup.has_cores_to_spare and not setup.uses_providers
        return Session(graph, setup, is_open and setup.level > 0 and partition.weight_bytes <= _LARGEST_RACED)

    def evaluate(self, program: ir.Model) -> Callable[[dict[str, Any]], dict[str, Any]]:
        """The program as it stands, with none of ONNX Runtime's own rewriting."""
        return self.opened(program, replace(self._setup, level=0))

    def opened(self, program: ir.Model, setup: Setup) -> Callable[[dict[str, Any]], dict[str, Any]]:
        from distinfer.backends.custom import Pieces, is_custom
        from distinfer.program.graph import save

        if any(is_custom(node, self.operators) for node in program.graph):
            return Pieces(program, self.operators, lambda piece: self.opened(piece, setup))
        with self.cache.scratch() as folder:
            return Session(save(program, folder), setup).run_named
