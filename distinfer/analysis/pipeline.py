"""Cuts a program into stages: balanced by cost, each within its device's memory, with few bytes crossing."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from distinfer.analysis.costs import Sizes, activation_bytes, live_bytes, node_time, transfer_time
from distinfer.errors import NeedsStages, Refused, byte_size
from distinfer.program.graph import reads, weight_bytes

_MOST_CANDIDATES = 400
_MOST_STAGES = 64
_SLACK = 1.02  # a cut this much slower than the best is taken if fewer bytes cross it


@dataclass(frozen=True)
class _Stages:
    """Every stage that could be: row i and column j is the one from `places[i]` to `places[j]`."""

    places: list[int]
    time: NDArray[np.float64]
    memory: NDArray[np.float64]
    sent: NDArray[np.float64]


class Cutter:
    """A place is the number of nodes before it, in the program's own order."""

    def __init__(
        self, nodes: Sequence[ir.Node], typical: Sizes, largest: Sizes, on_gpu: bool, shrinkage: float
    ) -> None:
        self._nodes, self._on_gpu, self._shrinkage = nodes, on_gpu, shrinkage
        self._work = np.cumsum([0, *(node_time(node, typical, on_gpu) for node in nodes)])
        self._crossing, self._allowed = live_bytes(nodes, typical)
        self._live = live_bytes(nodes, largest)[0]

    def named(self, places: dict[str, int], limit: float) -> list[int]:
        """The places that the user chose, checked, with both ends."""
        at = ("parallel", "cuts")
        for name, place in places.items():
            if place == len(self._nodes) or list(places.values()).count(place) > 1:
                raise Refused(f"a cut after '{name}' leaves a stage with nothing to do", at)
            if not self._allowed[place]:
                raise Refused(f"strings or sequences are alive after '{name}', and only numbers pass between ranks", at)
        stages = self._stages([0, *sorted(places.values()), len(self._nodes)])
        if (needed := stages.memory.diagonal(1)).max() > limit:
            raise Refused(
                f"stage {needed.argmax()} needs {byte_size(needed.max())}, and a rank has {byte_size(limit)}", at
            )
        return stages.places

    def balanced(self, count: int, limit: float) -> list[int]:
        """The places of the best cuts, with both ends."""
        stages = self._stages(self._candidates() if count > 1 else [0, len(self._nodes)])
        if count >= len(stages.places):
            raise Refused(
                f"the model can be cut into {len(stages.places) - 1} stages at most", ("parallel", "pipeline")
            )
        time = np.where(stages.memory <= limit, stages.time, np.inf)
        slowest, _ = _best_path(time, count, np.maximum)
        if slowest == np.inf:
            raise self._too_large(count, limit)
        _, path = _best_path(np.where(time <= slowest * _SLACK, stages.sent, np.inf), count, np.add)
        return [stages.places[step] for step in path]

    def _too_large(self, count: int, limit: float) -> Refused:
        stages, at = self._stages(self._candidates()), ("parallel",)
        least = [
            _best_path(stages.memory, n, np.maximum)[0]
            for n in range(1, min(max(_MOST_STAGES, count + 1), len(stages.places)))
        ]
        split = f"with {count} stage{'s' * (count > 1)}"
        cause = f"a rank has {byte_size(limit)}, and {split} one needs {byte_size(least[count - 1])}"
        enough = next((n for n, needed in enumerate(least, 1) if needed <= limit and n > count), None)
        if enough is None:
            advice = "set a smaller 'batch', a lower 'precision' or 'parallel.tensor'"
            return Refused(f"{cause}; no number of stages needs under {byte_size(min(least))}, so {advice}", at)
        refusal = NeedsStages(f"{cause}; it fits with pipeline: {enough}", at)
        refusal.stages = enough
        return refusal

    def _candidates(self) -> list[int]:
        """In a long graph, only the narrowest place of each stretch."""
        places = np.flatnonzero(self._allowed[1:-1]) + 1
        stretches = np.array_split(places, min(len(places), _MOST_CANDIDATES)) if len(places) else []
        return [0, *(int(stretch[self._crossing[stretch].argmin()]) for stretch in stretches), len(self._nodes)]

    def _stages(self, places: list[int]) -> _Stages:
        count = len(places)
        blocks = [self._nodes[start:end] for start, end in pairwise(places)]
        weights = [
            {v: weight_bytes([v]) for node in block for v in reads(node) if v.is_initializer()} for block in blocks
        ]
        peaks = [activation_bytes(self._live[start : end + 1]) for start, end in pairwise(places)]
        memory = np.full((count, count), np.inf)
        for first in range(count - 1):
            held: set[ir.Value] = set()  # a weight that two stages read is in both
            total = peak = 0
            for last in range(first, count - 1):
                total += sum(size for value, size in weights[last].items() if value not in held)
                held.update(weights[last])
                peak = max(peak, peaks[last])
                memory[first, last + 1] = (total + peak) * self._shrinkage
        work, crossing = self._work[places], self._crossing[places]
        time = work - work[:, np.newaxis] + transfer_time(self._on_gpu) * (crossing + crossing[:, np.newaxis])
        return _Stages(places, np.where(memory < np.inf, time, np.inf), memory, np.tile(crossing, (count, 1)))


def _best_path(costs: NDArray[np.float64], steps: int, combine: np.ufunc) -> tuple[float, list[int]]:
    """From the first place to the last in exactly `steps` steps, with the least combined cost."""
    best, choices = np.array([0.0, *[np.inf] * (len(costs) - 1)]), []
    for _ in range(steps):
        options = combine(best[:, np.newaxis], costs)
        choices.append(options.argmin(axis=0))
        best = options.min(axis=0)
    path = [len(costs) - 1]
    for choice in reversed(choices):
        path.append(int(choice[path[-1]]))
    return float(best[-1]), path[::-1]
