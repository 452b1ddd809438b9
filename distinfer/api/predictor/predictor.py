"""The predictor's face."""

from __future__ import annotations

import copy
import functools
import os
import pkgutil
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from distinfer.analysis.observer import Arrays
from distinfer.analysis.shape_ranges import ranges_seen, require_fitting
from distinfer.api.predictor import tensors
from distinfer.api.predictor.building import Outcome, build, is_telling, needs_sample
from distinfer.api.predictor.cutting import cut, require_known, with_every_output
from distinfer.api.predictor.offsets import packed_by_offsets, require_offsets
from distinfer.api.predictor.saving import Saved, find_saved, save_to
from distinfer.backends import devices
from distinfer.cache import Cache
from distinfer.errors import Alarm, JobFailed, Refused, RowFault, byte_size, listing, one_line, suggest
from distinfer.fleet.candidates import GPU_EXTRA
from distinfer.job.model import Model
from distinfer.job.settings import Settings
from distinfer.job.source import validated
from distinfer.models.loading import load_program
from distinfer.models.paddle.shape_ranges import write_shape_ranges
from distinfer.models.shape_ranges import given_ranges
from distinfer.program.graph import Program, name_of, signature_of, values_by_name
from distinfer.program.signature import TensorSpec, is_exotic
from distinfer.runtime import predictor as runtime
from distinfer.runtime.guards import any_beyond
from distinfer.runtime.machine import Extensions, Machine

# Gets an operator's name, its type, and its outputs by name.
Hook = Callable[[str, str, dict[str, Any]], object]
Key = tuple[tuple[str, ...], tuple[str, ...]]  # the tensors that are given, and those that are wanted
Inputs = Mapping[str, Any] | Sequence[Any]  # by name, or in the order of the predictor's inputs
_BYTES = bytes | bytearray | memoryview


class _Fallbacks:
    """Counts the batches that the plain model ran in place of the fast one, over all clones."""

    def __init__(self) -> None:
        self.count, self._lock = 0, threading.Lock()

    def add(self, cause: str) -> None:
        with self._lock:
            self.count += 1
            is_first = self.count == 1
        if is_first:
            warnings.warn(f"the plain model ran a batch, which is slower: {cause}", stacklevel=4)


@dataclass(frozen=True)
class _Ready:
    outcome: Outcome
    engine: runtime.Predictor
    fallbacks: _Fallbacks = field(default_factory=_Fallbacks)

    @functools.cached_property
    def is_plain(self) -> bool:
        return self.engine.plan == self.engine.plan.plain()


class Predictor:
    """Runs a model on arrays. Threads may share one, and take turns; `pool` lets them run at once.

    `model` is what a job's `model` may be, or bytes, or a folder that `save` has written. `settings` are the job
    file's keys that say how a model runs, such as `device`, `precision` and `threads`.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | bytes | Mapping[str, Any],
        params: bytes | None = None,
        *,
        inputs: Sequence[str] | None = None,
        outputs: Sequence[str] | None = None,
        sample: Mapping[str, Any] | Iterable[Inputs] | None = None,
        stream: Any = None,
        **settings: Any,
    ) -> None:
        _require_stream(stream)
        saved = find_saved(model)
        self._open_machine(saved.index.settings | settings if saved else settings, stream)
        source: dict[str, Any] = (
            dict(model) if isinstance(model, Mapping) else {"path": saved.source if saved else model}
        )
        if unknown := sorted(source.keys() - Model.model_fields.keys()):
            raise Refused(f"model: unknown key '{unknown[0]}'; {suggest(unknown[0], Model.model_fields)}")
        path, params = source.pop("path", ""), source.pop("params", params)
        _require_source(path, params)
        self._program = load_program(path, params, **source)
        signature = signature_of(self._program)
        self.tensors: dict[str, TensorSpec] = signature.tensors
        self.inputs = self._specs(inputs or (saved.index.inputs if saved else signature.inputs))
        self.outputs = self._specs(outputs or (saved.index.outputs if saved else signature.outputs))
        self._sequences = {n for n, v in values_by_name(self._program).items() if isinstance(v.type, ir.SequenceType)}
        self._dtypes = {  # in which an array is taken as it is
            name: dtype
            for name, spec in self.tensors.items()
            if spec.dtype not in (None, "object") and spec.is_tensor and not is_exotic(dtype := np.dtype(spec.dtype))
        }
        self._packed = packed_by_offsets(self._program)
        self._key: Key = tuple(self.inputs), tuple(self.outputs)
        self._lanes, self._stream, self._lock = 1, stream, threading.Lock()
        self._ready: dict[Key, _Ready] = {}
        self._shared: dict[Key, _Ready] = {}  # with all clones
        self._stand_ins: dict[Key, tuple[Callable[[Arrays], Arrays], _Fallbacks]] = {}  # until a batch can be a sample
        self._sample = [] if sample is None else list(self._batches(sample, "sample"))
        if self._sample and not any(is_telling(batch, self.settings) for batch in self._sample):
            raise Refused("sample: every batch is empty or constant; give real data")
        self._require_operators()
        if saved and (outcome := self._saved_outcome(saved)):
            engine = runtime.Predictor(outcome.plan.ranks[0], self._machine, outcome.variant, lanes=1, stream=stream)
            self._ready[self._key] = self._shared[self._key] = _Ready(outcome, engine)
            return
        if ranges := given_ranges(self.settings.shapes):
            require_fitting(ranges, {n: None if s.shape is None else len(s.shape) for n, s in self.inputs.items()})
        if self._sample or not needs_sample(self._machine, self._on_gpu):
            self._prepare(self._key, self._sample)

    def _saved_outcome(self, saved: Saved) -> Outcome | None:
        """Where nothing that decides the plan differs. The device is part of the kind of machine."""
        then, now = (
            own.model_dump(mode="json", exclude={"threads", "device"})
            for own in (validated(Settings, saved.index.settings), self.settings)
        )
        is_same = then == now and self._key == (saved.index.inputs, saved.index.outputs)
        if not is_same or self._sample or self._machine.extensions.passes:
            return None
        outcome = saved.outcome_for(self._kind, self._machine.cache)
        return outcome if outcome and (outcome.variant.on_gpu or self.settings.device != "gpu") else None

    def _require_operators(self) -> None:
        extensions = self._machine.extensions
        own = sorted({f"{node.domain}.{node.op_type}" for node in self._program.graph.all_nodes()})
        for name in () if extensions.passes else extensions.operators:  # a pass may bring one in
            if name not in own:
                advice = suggest(str(name), [known for known in own if not known.startswith(".")])
                raise Refused(f"operators: the model has no custom operator '{name}', as 'domain.Type'; {advice}")

    def _open_machine(self, given: dict[str, Any], stream: Any) -> None:
        passes = dict(given.get("passes") or {}) if isinstance(given.get("passes"), Mapping | None) else {}
        added, operators = passes.pop("add", ()), given.pop("operators", None) or {}
        self.settings = validated(Settings, given | ({"passes": passes} if added else {}))
        if not isinstance(operators, Mapping):
            raise Refused("operators: expected a mapping from 'domain.Type' to a function")
        named = _by_name(map(_function, added if isinstance(added, list | tuple) else [added]))
        extensions = Extensions({name: _function(step) for name, step in operators.items()}, named)
        wanted = self.settings.wanted_device
        lacking = (
            [] if wanted == "cpu" else devices.missing_gpu_libraries() if devices.count_gpus() else ["an NVIDIA GPU"]
        )
        if lacking and (wanted == "gpu" or stream is not None):
            raise Refused(f"device: this machine lacks {' and '.join(lacking)}; use the CPU, or {GPU_EXTRA}")
        self._on_gpu = wanted != "cpu" and not lacking
        self._machine = Machine.detect(Cache(), devices.count_cores(), self._on_gpu, self.settings, extensions)
        self._kind = (
            f"{self._machine.gpu or devices.cpu_kind()} with {', '.join(devices.installed_backends(self._on_gpu))}"
        )

    def _specs(self, names: Iterable[str]) -> dict[str, TensorSpec]:
        require_known(names := [names] if isinstance(names, str) else list(names), self.tensors)
        return {name: self.tensors[name] for name in names}

    def _taken(self, inputs: Inputs) -> tuple[dict[str, Any], bool]:
        """In the model's types, and whether any lies on the GPU."""
        if isinstance(inputs, list | tuple) and len(inputs) == len(self.inputs):
            inputs = dict(zip(self.inputs, inputs, strict=True))
        if not isinstance(inputs, Mapping):
            raise Refused(f"a batch is a mapping from names to tensors, or a list of {listing(self.inputs)} in order")
        arrays, on_gpu = dict(inputs), False
        for name, given in inputs.items():
            if type(given) is not np.ndarray or name not in self._dtypes or given.dtype != self._dtypes[name]:
                spec, is_there = self._specs([name])[name], tensors.lies_on_gpu(given)
                take = tensors.to_gpu if is_there else tensors.to_host
                arrays[name] = tensors.to_sequence(given, spec) if name in self._sequences else take(given, spec)
                on_gpu |= is_there
        if self._packed:
            require_offsets(arrays, self._packed)
        return arrays, on_gpu

    def _on_host(self, taken: Mapping[str, Any]) -> Arrays:
        tensors.require_shapes(taken, self.tensors)
        return {name: array.get() if tensors.lies_on_gpu(array) else array for name, array in taken.items()}

    def _batches(self, given: Mapping[str, Any] | Iterable[Inputs], label: str) -> Iterator[Arrays]:
        if hasattr(given, "shape") or not isinstance(given, Iterable):
            raise Refused(f"{label}: expected a mapping from names to tensors, or a list of such batches")
        for inputs in [given] if isinstance(given, Mapping) else given:
            batch = self._on_host(self._taken(inputs)[0])
            if absent := [name for name in self.inputs if name not in batch]:
                raise Refused(f"{label}: a batch lacks {listing(absent)}")
            yield batch

    def _run_first(self, key: Key, arrays: Arrays, on_gpu: bool) -> Arrays:
        sample = [own for own in self._sample if own.keys() >= set(key[0])]
        if key in self._shared or sample or not needs_sample(self._machine, self._on_gpu):
            return self._run(self._prepare(key, sample), arrays, on_gpu)
        if is_telling(batch := self._on_host(arrays), self.settings):
            return self._run(self._prepare(key, [batch]), arrays, on_gpu)
        with self._lock:
            if key not in self._stand_ins:
                self._stand_ins[key] = self._machine.cpu_backend().evaluate(self._part(*key)), _Fallbacks()
            run, fallbacks = self._stand_ins[key]
        fallbacks.add("an empty or constant batch cannot be the sample; give real data as 'sample'")
        return run(batch)

    def _prepare(self, key: Key, sample: Sequence[Arrays]) -> _Ready:
        with self._lock:
            if key not in self._shared:
                part = self._part(*key)
                self._stand_ins.pop(key, None)
                try:
                    built = _Ready(*build(part, self._machine, self._on_gpu, sample, self._stream))
                except RowFault as fault:
                    raise JobFailed(str(fault)) from None
                self._shared[key] = built
                if self._lanes == 1:
                    self._ready[key] = built
            if key not in self._ready:
                self._ready[key] = self._with_own_lanes(self._shared[key])
            return self._ready[key]

    def _part(self, given: Sequence[str], wanted: Sequence[str]) -> Program:
        return cut(self._program, given, [name for name in wanted if name not in given])

    def _with_own_lanes(self, ready: _Ready) -> _Ready:
        return replace(ready, engine=ready.engine.with_lanes(self._lanes, self._stream))

    def run(self, inputs: Inputs, outputs: Sequence[str] | None = None, hook: Hook | None = None) -> dict[str, Any]:
        """Any tensors may be given, and any asked for. Results lie on the GPU if the model and an input do.

        With `hook`, the plain model runs, and the hook sees the outputs of each of its operators in turn.
        """
        wanted = self._key[1] if outputs is None else tuple(self._specs(outputs))
        arrays, on_gpu = self._taken(inputs)
        key = self._key if outputs is None and arrays.keys() == self.inputs.keys() else (tuple(sorted(arrays)), wanted)
        try:
            if hook:
                found = self._run_hooked(self._part(*key), self._on_host(arrays), hook)
            elif all(name in arrays for name in wanted):
                found = {}
            elif ready := self._ready.get(key):
                found = self._run(ready, arrays, on_gpu)
            else:
                found = self._run_first(key, arrays, on_gpu)
        except RowFault as fault:
            tensors.require_shapes(arrays, self.tensors)
            raise JobFailed(str(fault)) from None
        results = {name: found[name] if name in found else arrays[name] for name in wanted}
        return _halved(results) if self.settings.low_precision.io else results

    def _run(self, ready: _Ready, arrays: Arrays, on_gpu: bool) -> Arrays:
        if on_gpu and not ready.outcome.variant.on_gpu:
            arrays, on_gpu = self._on_host(arrays), False
        if ready.is_plain:
            return ready.engine.run(arrays, leave_on_gpu=on_gpu)
        tensors.require_shapes(arrays, self.tensors)
        try:
            if not any_beyond(arrays, ready.outcome.limits):
                found = ready.engine.run(arrays, leave_on_gpu=on_gpu)
                if ready.outcome.variant.precision == "fp32" or tensors.is_finite(found):
                    return found
        except (Alarm, RowFault):
            pass
        found = ready.engine.run(arrays, plain=True, leave_on_gpu=on_gpu)
        ready.fallbacks.add(f"it is unlike the sample that {ready.outcome.variant} passed on; summary() counts such")
        return found

    def _run_hooked(self, part: Program, arrays: Arrays, hook: Hook) -> Arrays:
        found = self._machine.cpu_backend().evaluate(with_every_output(part))(arrays)
        for node in part.graph:
            hook(name_of(node), node.op_type, {value.name: found[value.name] for value in node.outputs if value.name})
        return found

    def clone(self, stream: Any = None) -> Predictor:
        """Another predictor on the same weights, which runs beside this one."""
        _require_stream(stream)
        return self._twin(1, stream)

    def pool(self, size: int) -> Predictor:
        """A predictor on the same weights, which `size` threads can run at once."""
        if size < 1:
            raise Refused("a pool needs a size of 1 or more")
        return self._twin(size, None)

    def _twin(self, lanes: int, stream: Any) -> Predictor:
        twin = copy.copy(self)
        twin._lanes, twin._stream, twin._ready = lanes, stream, {}
        return twin

    def shrink_memory(self) -> None:
        """Gives back the memory for activations, which grows with the largest batch so far."""
        with self._lock:
            for key, ready in self._ready.items():
                ready.engine.shrink()
                self._ready[key] = self._with_own_lanes(ready)
                if self._shared[key] is ready:  # which would keep the old lanes alive
                    self._shared[key] = self._ready[key]
        if self._on_gpu:
            from distinfer.backends import cuda

            cuda.free_unused()

    def _built(self) -> _Ready:
        if self._key not in self._shared:
            raise Refused("this predictor is built for its first batch; run it on real data, or give it a sample")
        return self._shared[self._key]

    @property
    def passes(self) -> dict[str, int]:
        """Those that ran, in order, each with its count of changes."""
        return {report.name: report.changes for report in self._built().outcome.plan.passes}

    def summary(self) -> str:
        ready, machine = self._built(), self._machine
        rows = [
            (kind, f"{name}: {spec}") for kind in ("inputs", "outputs") for name, spec in getattr(self, kind).items()
        ]
        rows.append(("runs", f"{ready.outcome.variant}; {machine.gpu or 'CPU'}, {machine.cores} threads"))
        if count := sum(own.fallbacks.count for own in list(self._shared.values())):
            rows.append(("fallbacks", f"the plain model ran {count} of the batches"))
        rows.append(("passes", ", ".join(f"{name} ({count})" for name, count in self.passes.items())))
        for part in ready.engine.plan.partitions:
            nodes, weights = sum(part.operators.values()), byte_size(part.weight_bytes)
            rows.append(("partition", f"{nodes} nodes and {weights} on {part.backend}"))
        rows += [
            ("check", f"{t.variant}: {t.outcome}, error {t.error:.2g}")
            for t in ready.outcome.tried
            if t.error is not None
        ]
        rows += [("note", note) for note in (*ready.outcome.plan.notes, *ready.engine.notes)]
        rows.append(("settings", self.settings.model_dump_json(exclude_defaults=True)))
        return "\n".join(f"{label:<11}{text}" for label, text in rows)

    def layer_information(self) -> list[Any]:
        """What TensorRT's inspector says of each engine."""
        return [found for loaded in self._built().engine.loaded if loaded and (found := loaded.layers()) is not None]

    def collect_shapes(
        self, batches: Mapping[str, Any] | Iterable[Inputs], path: str | os.PathLike[str] | None = None
    ) -> dict[str, dict[str, list[int]]]:
        """The range of every tensor's shape, as `shapes` takes it. `path` gets it in Paddle's text format."""
        run = self._machine.cpu_backend().evaluate(with_every_output(self._part(*self._key)))
        try:
            ranges = ranges_seen(batch | run(batch) for batch in self._batches(batches, "collect_shapes"))
        except RowFault as fault:
            raise JobFailed(str(fault)) from None
        if path is not None:
            write_shape_ranges(ranges, Path(path))
        shapes = {name: own.shape for name, own in ranges.items()}
        return {name: {"min": [*own.low], "opt": [*own.typical], "max": [*own.high]} for name, own in shapes.items()}

    def save(self, folder: str | os.PathLike[str]) -> None:
        """`Predictor(folder)` then needs no analysis, build or check."""
        ready = self._built()
        entries = [*ready.outcome.entries, *ready.engine.artefacts]
        settings = self.settings.model_dump(mode="json", exclude_defaults=True, exclude={"passes": {"dump"}})
        facts = {"machine": self._kind, "inputs": self._key[0], "outputs": self._key[1], "settings": settings}
        save_to(Path(folder), self._program, ready.outcome, self._machine.cache, entries, **facts)


def _require_source(path: Any, params: Any) -> None:
    if not isinstance(path, str | os.PathLike | _BYTES):
        advice = "; give its SerializeToString()" * hasattr(path, "SerializeToString")
        raise Refused(f"model: expected a path, bytes or a mapping, but got {type(path).__name__}{advice}")
    if params is not None and isinstance(params, _BYTES) != isinstance(path, _BYTES):
        raise Refused("params: give the program and its parameters both as bytes, or both as paths")


def _require_stream(stream: Any) -> None:
    if not isinstance(stream, int | None) and not hasattr(stream, "__cuda_stream__"):
        raise Refused(f"stream: expected a handle or an object with __cuda_stream__, but got {type(stream).__name__}")


def _by_name(passes: Iterable[Any]) -> dict[str, Any]:
    """As 'module:function', which no built-in pass is named, with a number where that repeats."""
    named: dict[str, Any] = {}
    for number, step in enumerate(passes, 1):
        name = f"{getattr(step, '__module__', '')}:{getattr(step, '__name__', type(step).__name__)}"
        named[f"{name} {number}" if name in named else name] = step
    return named


def _function(given: Any) -> Any:
    try:
        return given if callable(given) else pkgutil.resolve_name(given)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise Refused(f"{given!r} is neither a function nor 'module:function': {one_line(error)}") from None


def _halved(results: Arrays) -> Arrays:
    floats = [name for name, array in results.items() if getattr(array, "dtype", None) == np.float32]
    halves = {name: results[name].astype(np.float16) for name in floats}
    for name, array in halves.items():
        if (np.isinf(array) & ~np.isinf(results[name])).any().item():
            raise JobFailed(f"'{name}' has a value that float16 cannot hold")
    return results | halves
