"""Buffers, streams and copies on the GPU, through CuPy. A process sees one GPU as its own: the first."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import TracebackType
from typing import Any, TypeVar

import cupy
import cupyx
import numpy as np
from numpy.typing import DTypeLike, NDArray

T = TypeVar("T")


def gpu_kind() -> str:
    """Engines carry over between GPUs of one kind."""
    properties = cupy.cuda.runtime.getDeviceProperties(0)
    return f"{properties['name'].decode()} (sm_{properties['major']}{properties['minor']})"


def gpu_precisions() -> tuple[str, ...]:
    """Those that its tensor cores have."""
    properties = cupy.cuda.runtime.getDeviceProperties(0)
    since = {"fp32": (0, 0), "fp16": (0, 0), "int8": (7, 5), "bf16": (8, 0), "fp8": (8, 9)}
    return tuple(name for name, first in since.items() if (properties["major"], properties["minor"]) >= first)


def gpu_bytes() -> int:
    return int(cupy.cuda.runtime.getDeviceProperties(0)["totalGlobalMem"])


def from_dlpack(given: Any) -> Any:
    """It is ready for work on CuPy's current stream."""
    return given if isinstance(given, cupy.ndarray) else cupy.from_dlpack(given)


def free_unused() -> None:
    cupy.get_default_memory_pool().free_all_blocks()
    cupy.get_default_pinned_memory_pool().free_all_blocks()


@dataclass(frozen=True)
class _Handle:
    handle: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


@dataclass(frozen=True)
class RowsOnGpu:
    """Some rows of a finished array. They are picked only inside the stream that will use them."""

    array: Any
    index: NDArray[np.int64]

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.index), *self.array.shape[1:])

    def __getitem__(self, rows: slice | NDArray[np.int64]) -> "RowsOnGpu":
        return RowsOnGpu(self.array, self.index[rows])


class Stream:
    """One lane's queue of GPU work. Lanes run side by side, so one copies while another computes.

    Use it inside `with`: CuPy then pools memory by stream, and a freed buffer is reused only by later work on it.
    """

    def __init__(self, callers: Any = None) -> None:
        """`callers` is a stream to use in place of a new one: its handle, or an object with `__cuda_stream__`."""
        if callers is None:
            self._stream = cupy.cuda.Stream(non_blocking=True)
        else:
            self._stream = cupy.cuda.Stream.from_external(_Handle(callers) if isinstance(callers, int) else callers)
        self._in_flight: list[object] = []
        self._events: list[Any] = []
        self.handle: int = self._stream.ptr

    def __enter__(self) -> None:
        self._outer = cupy.cuda.get_current_stream()
        self._stream.__enter__()

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self._stream.__exit__(kind, error, trace)

    def empty(self, shape: Sequence[int], dtype: DTypeLike) -> Any:
        return cupy.empty(tuple(shape), dtype)

    def upload(self, arrays: Sequence[NDArray[Any]]) -> list[Any]:
        """Returns at once. Copies from pageable memory would block, so the data is pinned first."""
        results = [self.empty(array.shape, array.dtype) for array in arrays]
        for array, result in zip(arrays, results, strict=True):
            if array.size:
                pinned = cupyx.empty_pinned(array.shape, array.dtype)
                np.copyto(pinned, array)
                result.set(pinned, stream=self._stream)
                self._in_flight.append(pinned)
        return results

    def adopt(self, given: Any) -> Any:
        """An input that is on the GPU already, as a dense array."""
        self.keep([given])
        if not isinstance(given, RowsOnGpu):
            self._stream.wait_event(self._outer.record(cupy.cuda.Event(block=True, disable_timing=True)))
            return given if given.flags.c_contiguous else given.copy("C")
        if (np.diff(given.index) == 1).all():
            return given.array[given.index[0] : given.index[-1] + 1]
        return cupy.take(given.array, self.upload([given.index])[0], 0)

    def download(self, arrays: Sequence[Any], wait: bool = True) -> list[NDArray[Any]]:
        """The results lie in pinned memory."""
        results = [(cupyx.empty_pinned if array.size else np.empty)(array.shape, array.dtype) for array in arrays]
        for array, result in zip(arrays, results, strict=True):
            if array.size:
                array.get(stream=self._stream, out=result, blocking=False)
        if wait:
            self.wait()
        return results

    def capture(self, work: Callable[[], T]) -> tuple[Any, T]:
        """Gives a CUDA graph of what `work` queues, none of which runs now."""
        self._stream.begin_capture()
        try:
            result = work()
        finally:
            graph = self._stream.end_capture()
        return graph, result

    def launch(self, graph: Any) -> None:
        graph.launch(self._stream)

    def follow(self, other: "Stream") -> None:
        """Work that is queued from now on waits for what `other` has queued so far."""
        self._stream.wait_event(other._event())

    def keep(self, arrays: Sequence[Any], until: "Stream | None" = None) -> None:
        """For buffers that two streams use: holds them until this one's work is done, and that of `until` so far."""
        self._in_flight.append(arrays)
        self._events += [until._event()] if until else []

    def mark(self) -> Callable[[], None]:
        """Gives a function that waits for all work so far, and then lets its buffers go."""
        events, buffers = [*self._events, self._event()], self._in_flight
        self._events, self._in_flight = [], []

        def wait() -> None:
            for event in events:
                event.synchronize()
            buffers.clear()

        return wait

    def wait(self) -> None:
        """Keeps all buffers, since work that is queued later may read them."""
        self._event().synchronize()

    def _event(self) -> Any:
        # A blocking event puts its waiter to sleep, which leaves the core to the tokenizer.
        return self._stream.record(cupy.cuda.Event(block=True, disable_timing=True))
