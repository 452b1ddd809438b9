"""Runs a graph. The first batch of each shape settles all that depends on shapes alone; later ones only compute."""

import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from distinfer.backends.native.device import HOST, Device
from distinfer.backends.native.numbers import Array
from distinfer.backends.native.operators.movement import READS_ONLY_THE_SHAPE
from distinfer.backends.native.operators.registry import Bound, bind

_MOST_SETTLED_BYTES = 1 << 20  # more is cheaper to compute again than to keep for every shape
_MOST_SHAPE_VALUES = 16


@dataclass(frozen=True)
class _Step:
    """`arguments` are values of the graph, or what stands ready in their place."""

    bound: Bound
    arguments: tuple[Any, ...]
    node: ir.Node
    frees: tuple[ir.Value, ...] = ()

    @property
    def reads(self) -> list[ir.Value]:
        return [argument for argument in self.arguments if isinstance(argument, ir.Value)]

    def run(self, on: Device, values: dict[ir.Value, Array]) -> None:
        arrays = [values[argument] if isinstance(argument, ir.Value) else argument for argument in self.arguments]
        function = self.bound.function
        made = on.pointwise(function, *arrays) if self.bound.is_formula else function(on, *arrays)
        # An operator leaves out the unnamed outputs at the end.
        values.update(
            zip(self.node.outputs, map(on.xp.asarray, made if isinstance(made, list) else [made]), strict=False)
        )


@dataclass(frozen=True)
class Trace:
    """What is left to do for one shape of the inputs."""

    inputs: Sequence[ir.Value]
    steps: Sequence[_Step]
    outputs: Sequence[Any]

    def __call__(
        self, on: Device, arrays: Sequence[Array], after: Callable[[ir.Node], None] | None = None
    ) -> list[Array]:
        """The results may be views of the inputs or weights."""
        values = dict(zip(self.inputs, arrays, strict=True))
        for step in self.steps:
            step.run(on, values)
            if after:
                after(step.node)
            for value in step.frees:
                del values[value]
        return [values[output] if isinstance(output, ir.Value) else output for output in self.outputs]


class NativeGraph:
    """Holds the weights, which the devices of all lanes share."""

    def __init__(self, graph: ir.Graph) -> None:
        self._inputs, self._outputs = list(graph.inputs), list(graph.outputs)
        self._constants = {v: v.const_value.numpy() for v in graph.initializers.values() if v.const_value is not None}
        self._nodes: list[tuple[ir.Node, Bound, tuple[ir.Value, ...]]] = []
        self._uploaded: dict[ir.Value, Array] = {}
        self._lock = threading.Lock()
        for node, frees in zip(graph, _last_reads([n.inputs for n in graph], self._outputs), strict=True):
            if all(value is None or value in self._constants for value in node.inputs):
                _on_host(node, bind(node), self._constants)
            else:
                self._nodes.append((node, bind(node), frees))
        self._shape_inputs = self._inputs_that_decide_shapes()

    def _inputs_that_decide_shapes(self) -> set[ir.Value]:
        needed: set[ir.Value | None] = set()
        for node, bound, _ in reversed(self._nodes):
            is_needed = not needed.isdisjoint(node.outputs) and node.op_type not in READS_ONLY_THE_SHAPE
            needed.update(value for place, value in enumerate(node.inputs) if is_needed or place in bound.on_host)
        return {value for value in self._inputs if value in needed}

    def known_inputs(self, on: Device, arrays: Sequence[Array]) -> dict[ir.Value, Array]:
        """Shapes that come from another partition. A trace holds for their values only."""
        return {
            value: on.download(array)
            for value, array in zip(self._inputs, arrays, strict=True)
            if value in self._shape_inputs and array.ndim <= 1 and array.size <= _MOST_SHAPE_VALUES
        }

    def upload_weights(self, on: Device) -> None:
        """So that a model which does not fit fails while it loads."""
        for node, bound, _ in self._nodes:
            for place, value in enumerate(node.inputs):
                if value in self._constants and place not in bound.on_host and self._constants[value].nbytes > 1024:
                    self._weight(on, value)

    def _weight(self, on: Device, value: ir.Value) -> Array:
        with self._lock:
            if value not in self._uploaded:
                self._uploaded[value] = on.upload(self._constants[value])
            return self._uploaded[value]

    def trace(
        self, on: Device, arrays: Sequence[Array], known: dict[ir.Value, Array]
    ) -> tuple[list[Array], Trace | None]:
        """Runs the graph. There is no trace where a shape depends on the values of the rows."""
        known, live = self._constants | known, dict(zip(self._inputs, arrays, strict=True))
        steps, uploads, holds = list[_Step](), dict[ir.Value, Array](), True

        def argument(value: ir.Value | None, on_host: bool = False) -> Any:
            nonlocal holds
            if value is None:
                return None
            if on_host:
                holds &= value in known
                return (known[value] if value in known else on.download(live[value])).tolist()
            if value in self._constants:
                return self._weight(on, value)
            if value in known and value not in uploads:
                uploads[value] = on.upload(known[value])
            return uploads.get(value, value)

        for node, bound, frees in self._nodes:
            if node.op_type in READS_ONLY_THE_SHAPE and (source := node.inputs[0]) in live:
                known[node.outputs[0]] = bound.function(HOST, live[source])
            elif not (all(value is None or value in known for value in node.inputs) and _settles(node, bound, known)):
                arguments = (argument(value, place in bound.on_host) for place, value in enumerate(node.inputs))
                steps.append(_Step(bound, tuple(arguments), node))
                steps[-1].run(on, live)
            for value in frees:
                live.pop(value, None)
        outputs = [argument(value) for value in self._outputs]
        results = [live[output] if isinstance(output, ir.Value) else output for output in outputs]
        return results, Trace(self._inputs, _needed(steps, self._outputs), outputs) if holds else None


def _on_host(node: ir.Node, bound: Bound, known: dict[ir.Value, Array]) -> None:
    arguments = (
        known[value].tolist() if value is not None and place in bound.on_host else value
        for place, value in enumerate(node.inputs)
    )
    _Step(bound, tuple(arguments), node).run(HOST, known)


def _settles(node: ir.Node, bound: Bound, known: dict[ir.Value, Array]) -> bool:
    _on_host(node, bound, known)
    if sum(known[value].nbytes for value in node.outputs if value in known) <= _MOST_SETTLED_BYTES:
        return True
    for value in node.outputs:
        known.pop(value, None)
    return False


def _last_reads(reads: Sequence[Iterable[ir.Value | None]], outputs: Iterable[ir.Value]) -> list[tuple[ir.Value, ...]]:
    later, last = {None, *outputs}, []
    for values in reversed(reads):
        last.append(tuple(value for value in dict.fromkeys(values) if value is not None and value not in later))
        later.update(values)
    return last[::-1]


def _needed(steps: Sequence[_Step], outputs: Sequence[ir.Value]) -> list[_Step]:
    """Without those whose results gave only their shape."""
    wanted, kept = set(outputs), list[_Step]()
    for step in reversed(steps):
        if not wanted.isdisjoint(step.node.outputs):
            kept.insert(0, step)
            wanted.update(step.reads)
    frees = _last_reads([step.reads for step in kept], outputs)
    return [replace(step, frees=own) for step, own in zip(kept, frees, strict=True)]


def evaluate(graph: ir.Graph, on: Device = HOST) -> Callable[..., list[Array]]:
    """For passes that try a piece of a graph."""
    native = NativeGraph(graph)

    def run(*arrays: Array) -> list[Array]:
        with np.errstate(all="ignore"):
            return native.trace(on, arrays, {})[0]

    return run
