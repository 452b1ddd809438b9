"""The predictor's face."""

from __future__ import annotations

import copy
import functools
import os
import pkgutil
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from distinfer.analysis.observer import Arrays
from distinfer.analysis.shape_ranges import ranges_seen
from distinfer.api.predictor import tensors
from distinfer.api.predictor.building import Outcome, build, needs_sample
from distinfer.api.predictor.cutting import cut, with_every_output
from distinfer.api.predictor.saving import find_saved, save_to
from distinfer.backends import devices
from distinfer.cache import Cache
from distinfer.errors import Alarm, JobFailed, Refused, RowFault, byte_size, one_line, suggest
from distinfer.fleet.candidates import GPU_EXTRA
from distinfer.job.model import Model
from distinfer.job.settings import Settings
from distinfer.job.source import validated
from distinfer.models.locate import load_program
from distinfer.models.paddle.shape_ranges import write_shape_ranges
from distinfer.program.graph import Program, name_of, signature_of
from distinfer.program.signature import TensorSpec
from distinfer.runtime import predictor as runtime
from distinfer.runtime.guards import batch_is_beyond
from distinfer.runtime.machine import Extensions, Machine

# Gets an operator's name, its type, and its outputs by name.
Hook = Callable[[str, str, dict[str, Any]], object]
Key = tuple[tuple[str, ...], tuple[str, ...]]  # the tensors that are given, and those that are wanted


@dataclass(frozen=True)
class _Ready:
    outcome: Outcome
    engine: runtime.Predictor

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
        sample: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
        stream: Any = None,
        **settings: Any,
    ) -> None:
        saved = find_saved(model)
        self._open_machine(saved.index.settings | settings if saved else settings, stream)
        source: dict[str, Any] = (
            dict(model) if isinstance(model, Mapping) else {"path": saved.source if saved else model}
        )
        if unknown := sorted(source.keys() - Model.model_fields.keys()):
            raise Refused(f"model: unknown key '{unknown[0]}'; {suggest(unknown[0], Model.model_fields)}")
        path, params = source.pop("path", ""), source.pop("params", params)
        self._program = load_program(path, params, **source)
        signature = signature_of(self._program)
        self.tensors: dict[str, TensorSpec] = signature.tensors
        self.inputs = self._specs(inputs or (saved.index.inputs if saved else signature.inputs))
        self.outputs = self._specs(outputs or (saved.index.outputs if saved else signature.outputs))
        self._dtypes = {name: np.dtype(spec.dtype) for name, spec in self.tensors.items() if spec.dtype}
        self._lods = [name for name in signature.inputs if name.endswith(".lod")]
        self._key: Key = tuple(self.inputs), tuple(self.outputs)
        self._lanes, self._stream, self._lock = 1, stream, threading.Lock()
        self._ready: dict[Key, _Ready] = {}
        self._shared: dict[Key, _Ready] = {}  # with all clones
        batches = [sample] if isinstance(sample, Mapping) else sample or []
        self._sample = [self._on_host(batch) for batch in batches]
        is_as_saved = saved and not (settings.keys() - {"threads"} or inputs or outputs or sample)
        if saved and is_as_saved and (outcome := saved.outcome_for(self._kind, self._machine.cache)):
            engine = runtime.Predictor(outcome.plan.ranks[0], self._machine, outcome.variant, lanes=1, stream=stream)
            self._ready[self._key] = self._shared[self._key] = _Ready(outcome, engine)
        elif self._sample or not needs_sample(self._machine, self._on_gpu):
            self._prepare(self._key, None)

    def _open_machine(self, given: dict[str, Any], stream: Any) -> None:
        passes = dict(given.get("passes") or {}) if isinstance(given.get("passes"), Mapping | None) else {}
        added, operators = passes.pop("add", ()), given.pop("operators", None) or {}
        self.settings = validated(Settings, given | ({"passes": passes} if added else {}))
        own = [_function(step) for step in (added if isinstance(added, list | tuple) else [added])]
        named = {getattr(step, "__name__", type(step).__name__): step for step in own}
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
        for name in (names := [names] if isinstance(names, str) else list(names)):
            if name not in self.tensors:
                raise Refused(f"the model has no tensor '{name}'; {suggest(name, self.tensors)}")
        return {name: self.tensors[name] for name in names}

    def _on_host(self, inputs: Mapping[str, Any]) -> Arrays:
        arrays = {}
        for name, spec in self._specs(inputs).items():
            is_on_gpu = tensors.lies_on_gpu(inputs[name])
            arrays[name] = (
                tensors.to_gpu(inputs[name], spec).get() if is_on_gpu else tensors.to_host(inputs[name], spec)
            )
        tensors.require_shapes(arrays, self.tensors)
        return arrays

    def _prepare(self, key: Key, batch: Mapping[str, Any] | None) -> _Ready:
        with self._lock:
            if key not in self._shared:
                part = self._part(*key)
                sample = [own for own in self._sample if own.keys() >= set(key[0])]
                if batch is not None and not sample and needs_sample(self._machine, self._on_gpu):
                    sample = [self._on_host(batch)]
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

    def run(
        self, inputs: Mapping[str, Any], outputs: Sequence[str] | None = None, hook: Hook | None = None
    ) -> dict[str, Any]:
        """Any tensors may be given, and any asked for. Results lie on the GPU if an input does.

        With `hook`, the plain model runs, and the hook sees the outputs of each of its operators in turn.
        """
        wanted = self._key[1] if outputs is None else tuple(self._specs(outputs))
        arrays, on_gpu = dict(inputs), False
        for name, given in inputs.items():
            if type(given) is not np.ndarray or given.dtype != self._dtypes.get(name) or given.dtype.isbuiltin == 2:
                spec, is_there = self._specs([name])[name], tensors.lies_on_gpu(given)
                arrays[name] = (tensors.to_gpu if is_there else tensors.to_host)(given, spec)
                on_gpu |= is_there
        for lod in self._lods:
            tensors.require_offsets(arrays, lod)
        key = self._key if outputs is None and arrays.keys() == self.inputs.keys() else (tuple(sorted(arrays)), wanted)
        try:
            if hook:
                found = self._run_hooked(self._part(*key), self._on_host(arrays), hook)
            elif all(name in arrays for name in wanted):
                found = {}
            else:
                found = self._run(self._ready.get(key) or self._prepare(key, arrays), arrays, on_gpu)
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
            if not batch_is_beyond(arrays, ready.outcome.limits):
                found = ready.engine.run(arrays, leave_on_gpu=on_gpu)
                floats = (array for array in found.values() if getattr(array, "dtype", np.dtype(bool)).kind == "f")
                if ready.outcome.variant.precision == "fp32" or all(
                    np.isfinite(array).all().item() for array in floats
                ):
                    return found
        except (Alarm, RowFault):
            pass
        return ready.engine.run(arrays, plain=True, leave_on_gpu=on_gpu)

    def _run_hooked(self, part: Program, arrays: Arrays, hook: Hook) -> Arrays:
        found = self._machine.cpu_backend().evaluate(with_every_output(part))(arrays)
        for node in part.graph:
            hook(name_of(node), node.op_type, {value.name: found[value.name] for value in node.outputs if value.name})
        return found

    def clone(self, stream: Any = None) -> Predictor:
        """Another predictor on the same weights, which runs beside this one."""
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
                self._shared[key] = self._ready[key] = self._with_own_lanes(ready)
        if self._on_gpu:
            from distinfer.backends import cuda

            cuda.free_unused()

    def _built(self) -> _Ready:
        if self._key not in self._shared:
            raise Refused("this predictor is built for its first batch; run it once, or give it a sample")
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
        self, batches: Iterable[Mapping[str, Any]], path: str | os.PathLike[str] | None = None
    ) -> dict[str, dict[str, list[int]]]:
        """The range of every tensor's shape, as `shapes` takes it. `path` gets it in Paddle's text format."""
        run = self._machine.cpu_backend().evaluate(with_every_output(self._part(*self._key)))
        try:
            ranges = ranges_seen(batch | run(batch) for batch in map(self._on_host, batches))
        except RowFault as fault:
            raise JobFailed(str(fault)) from None
        if path is not None:
            write_shape_ranges(ranges, Path(path))
        shapes = {name: own.shape for name, own in ranges.items()}
        return {name: {"min": [*own.low], "opt": [*own.typical], "max": [*own.high]} for name, own in shapes.items()}

    def save(self, folder: str | os.PathLike[str]) -> None:
        """`Predictor(folder)` then needs no analysis, build or check."""
        ready = self._built()
        entries = [*(key for part in ready.outcome.plan.partitions for key in part.entries), *ready.engine.artefacts]
        settings = self.settings.model_dump(mode="json", exclude_defaults=True, exclude={"passes": {"dump"}})
        facts = {"machine": self._kind, "inputs": self._key[0], "outputs": self._key[1], "settings": settings}
        save_to(Path(folder), self._program, ready.outcome, self._machine.cache, entries, **facts)


def _function(given: Any) -> Any:
    try:
        return given if callable(given) else pkgutil.resolve_name(given)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise Refused(f"{given!r} is neither a function nor 'module:function': {one_line(error)}") from None


def _halved(results: Arrays) -> Arrays:
    halves = {name: array.astype(np.float16) for name, array in results.items() if array.dtype == np.float32}
    for name, array in halves.items():
        if (np.isinf(array) & ~np.isinf(results[name])).any().item():
            raise JobFailed(f"'{name}' has a value that float16 cannot hold")
    return results | halves
