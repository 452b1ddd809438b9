"""Runs a trace as a CUDA graph, from the second time that its shape comes."""

import warnings
from collections.abc import Sequence
from typing import Any

import cupy

from distinfer.backends.native.gpu.arena import Arena, Recorder
from distinfer.backends.native.gpu.device import Gpu
from distinfer.backends.native.numbers import Array
from distinfer.backends.native.trace import Trace
from distinfer.errors import one_line


class Replay:
    """Its results lie in the arena, until the lane's next run."""

    def __init__(self, trace: Trace, arena: Arena) -> None:
        self._trace, self._arena = trace, arena
        self._may_capture = True

    def __call__(self, on: Gpu, arrays: Sequence[Array]) -> list[Array]:
        if captured := self._arena.tenants.get(self):
            graph, inputs, outputs = captured
            _copy(arrays, inputs)
            on.stream.launch(graph)
            return list(outputs)
        if not self._may_capture:
            return self._trace(on, arrays)
        recorder, waits = Recorder(), on.waits
        with cupy.cuda.using_allocator(recorder):
            _copy(arrays, inputs := _like(arrays))
            results = self._trace(on, inputs)
        self._may_capture = False
        try:
            if on.waits == waits:
                self._arena.tenants[self] = self._capture(on, arrays, recorder)
                self._may_capture = True
        except (RuntimeError, MemoryError) as error:
            warnings.warn(f"a shape runs without a CUDA graph, which is slower: {one_line(error)}", stacklevel=1)
        return results

    def _capture(self, on: Gpu, arrays: Sequence[Array], recorder: Recorder) -> tuple[Any, list[Array], list[Array]]:
        with cupy.cuda.using_allocator(self._arena.allocator(recorder.blocks)):
            inputs = _like(arrays)
            graph, outputs = on.stream.capture(lambda: self._trace(on, inputs))
        return graph, inputs, outputs


def _like(arrays: Sequence[Array]) -> list[Array]:
    return [cupy.empty(array.shape, array.dtype) for array in arrays]


def _copy(sources: Sequence[Array], targets: Sequence[Array]) -> None:
    for source, target in zip(sources, targets, strict=True):
        target[...] = source
