"""The part of CuPy that distinfer uses, on host memory. It is as strict as CuPy, and stricter inside a capture."""

import collections
import contextlib
import threading
import types

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from tests.support.stand_in import kernels
from tests.support.stand_in.nccl import memory_at

calls = collections.Counter()  # of the libraries, for tests to look at
largest_allocation = np.inf
_own = threading.local()


def spoilt(shape, dtype):
    """With bytes that spoil any result that reads them."""
    array = np.empty(shape, dtype)
    array.reshape(-1).view(np.uint8).fill(0x7F)
    return array


def queue(work):
    """Work may hold addresses only: a captured graph keeps no memory alive."""
    if (captured := getattr(_own, "captured", None)) is None:
        work()
    else:
        captured.append(work)


def _not_while_capturing():
    assert getattr(_own, "captured", None) is None, "a CUDA graph cannot replay this"


class MemoryPointer:
    def __init__(self, mem, offset):
        self.mem, self.ptr, self.device_id = mem, mem.ptr + offset, 0

    def __add__(self, offset):
        return MemoryPointer(self.mem, self.ptr - self.mem.ptr + offset)


class _Pool:
    def free_all_blocks(self):
        calls["free"] += 1

    def malloc(self, size):
        _not_while_capturing()
        if size > largest_allocation:
            raise MemoryError(f"Out of memory allocating {size} bytes")
        bytes_ = spoilt(size + 512, np.uint8)
        return MemoryPointer(types.SimpleNamespace(ptr=-(-bytes_.ctypes.data // 512) * 512, held=bytes_), 0)


get_default_memory_pool = get_default_pinned_memory_pool = _Pool


@contextlib.contextmanager
def _using_allocator(allocator):
    _own.allocator = allocator
    try:
        yield
    finally:
        _own.allocator = None


def empty(shape, dtype):
    shape, dtype = tuple(np.ravel(shape).astype(int).tolist()), np.dtype(dtype)
    assert dtype.kind in "biuf" or dtype.name == "bfloat16"
    pointer = (getattr(_own, "allocator", None) or _Pool().malloc)(int(np.prod(shape)) * dtype.itemsize)
    return ndarray(memory_at(pointer.ptr, shape, dtype), pointer.mem)


def _plain(given):
    assert not isinstance(given, np.ndarray), "CuPy takes no NumPy array"
    if isinstance(given, list | tuple):
        return type(given)(map(_plain, given))
    return given.memory if isinstance(given, ndarray) else given


def _apply(function, *arguments, **options):
    """A view stays one. Anything else gets new memory, and is computed again whenever a graph is replayed."""
    plain, first = _plain(arguments), arguments[0] if arguments else None

    def compute():
        with np.errstate(all="ignore"):
            return function(*plain, **options)

    result = np.asarray(compute())
    if isinstance(first, ndarray) and np.may_share_memory(result, first.memory):
        return ndarray(result, first.mem)
    target = (made := empty(result.shape, result.dtype)).memory
    if getattr(_own, "captured", None) is None:
        target[...] = result
    else:
        queue(lambda: np.copyto(target, compute()))
    return made


def _wrapped_index(array, key):
    """CuPy takes an index beyond the end from the start again."""
    parts = np.index_exp[key]
    if parts and all(isinstance(part, np.ndarray) for part in parts):
        return array[tuple(part % size for part, size in zip(parts, array.shape, strict=False))]
    return array[parts if any(part is ... for part in parts) else (*parts, ...)]


class ndarray(NDArrayOperatorsMixin):
    """Not a NumPy array, so that handing one to the CPU fails as it would on a GPU."""

    def __init__(self, memory, mem):
        self.memory, self.mem = memory, mem
        for name in ("shape", "dtype", "size", "nbytes", "ndim", "strides", "flags"):
            setattr(self, name, getattr(memory, name))

    @property
    def data(self):
        return MemoryPointer(self.mem, self.memory.ctypes.data - self.mem.ptr)

    @property
    def T(self):
        return self.transpose()

    def __len__(self):
        return len(self.memory)

    def __array__(self, *_, **__):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")

    def __bool__(self):
        raise AssertionError("this would wait for the GPU")

    def __array_ufunc__(self, ufunc, method, *operands):
        assert ufunc is not np.matmul, "products go through cuBLASLt"
        return _apply(ufunc, *operands)

    def __getitem__(self, key):
        return _apply(_wrapped_index, self, key)

    def __setitem__(self, key, value):
        target, key, value = self.memory, _plain(key), _plain(value)
        queue(lambda: target.__setitem__(key, value))

    def __getattr__(self, name):
        methods = "reshape transpose swapaxes squeeze view astype copy sum prod mean max min argmax argmin all any"
        if name not in methods.split():
            raise AttributeError(name)
        return lambda *arguments, **options: _apply(getattr(np.ndarray, name), self, *arguments, **options)

    def set(self, source, stream):
        _not_while_capturing()
        assert (source.shape, source.dtype, self.flags.c_contiguous) == (self.shape, self.dtype, True)
        self.memory[...] = source

    def __dlpack_device__(self):
        return 2, 0

    def item(self):
        return self.get().item()

    def get(self, stream=None, out=None, blocking=True):
        _not_while_capturing()
        now = self.memory.copy()
        if blocking:
            return now
        return stream.pending.append(lambda: np.copyto(out, now, casting="no"))


def asarray(given):
    if isinstance(given, ndarray):
        return given
    (result := empty(given.shape, given.dtype)).set(given, None)
    return result


def take(array, indices, axis):
    return _apply(lambda data, index: np.take(data, index % data.shape[axis], axis), array, indices)


def take_along_axis(array, indices, axis):
    return _apply(lambda data, index: np.take_along_axis(data, index % data.shape[axis], axis), array, indices)


def argsort(array):
    _not_while_capturing()
    return _apply(np.argsort, array, kind="stable")


def __getattr__(name):
    functions = """abs add arange ascontiguousarray broadcast_to concatenate cumsum expand_dims flip full maximum
        moveaxis ones repeat sqrt tile where zeros"""
    if name not in functions.split():
        raise AttributeError(name)
    return lambda *arguments, **options: _apply(getattr(np, name), *arguments, **options)


class RawKernel:
    def __init__(self, source, name, options):
        self._run = kernels.compiled(source)

    def __call__(self, grid, block, arguments):
        values = [np.array(given.data.ptr if isinstance(given, ndarray) else given) for given in arguments]
        calls["kernel"] += 1
        queue(lambda: self._run(grid[0], block[0], values))


class _Event:
    def __init__(self, block, disable_timing):
        self.copies = []

    def synchronize(self):
        _not_while_capturing()
        while self.copies:
            self.copies.pop(0)()


class _Graph:
    def __init__(self, work):
        self._work = work

    def launch(self, stream):
        calls["graph launch"] += 1
        for work in self._work:
            work()


class _Stream:
    """Downloads arrive only when an event behind them is waited for."""

    ptr = 1

    def __init__(self, non_blocking=False):
        self.pending = []

    @classmethod
    def from_external(cls, given):
        (stream := cls()).ptr = given.__cuda_stream__()[1]
        calls[f"stream {stream.ptr}"] += 1
        return stream

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def record(self, event):
        event.copies, self.pending = self.pending, []
        return event

    def wait_event(self, event):
        assert not event.copies

    def begin_capture(self):
        _own.captured = []

    def end_capture(self):
        work, _own.captured = _own.captured, None
        return _Graph(work)


properties = {"name": b"Stand-in", "major": 9, "minor": 0, "totalGlobalMem": 1 << 34}
cuda = types.SimpleNamespace(
    Stream=_Stream,
    Event=_Event,
    get_current_stream=_Stream,
    MemoryPointer=MemoryPointer,
    UnownedMemory=lambda ptr, size, owner, device_id: types.SimpleNamespace(ptr=ptr, owner=owner),
    using_allocator=_using_allocator,
    runtime=types.SimpleNamespace(getDeviceProperties=lambda _: properties),
)
