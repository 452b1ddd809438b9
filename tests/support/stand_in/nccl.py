"""NCCL's calls, as CuPy offers them, between threads. Each blocks until its partners come, as the real ones may."""

import ctypes
import functools
import queue
import threading
import types
import uuid
from collections import defaultdict

import numpy as np

TYPES = ("int8", "uint8", "int32", "int64", "float16", "float32", "float64")
OPS = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}
SECONDS = 20


def memory_at(address, shape, dtype):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.frombuffer((ctypes.c_char * size).from_address(address), dtype).reshape(shape)


def library():
    wires, barriers, lock = defaultdict(queue.Queue), {}, threading.Lock()

    class NcclCommunicator:
        def __init__(self, size, identity, rank):
            self.size, self.identity, self.rank = size, identity, rank
            barriers.setdefault(identity, threading.Barrier(size)).wait(SECONDS)

        def _wire(self, sender, receiver):
            with lock:
                return wires[self.identity, sender, receiver]

        def _all(self, call, data):
            for other in range(self.size):
                self._wire(self.rank, other).put((call, data.copy()))
            heard = [self._wire(other, self.rank).get(timeout=SECONDS) for other in range(self.size)]
            assert all(other == call for other, _ in heard)
            return [part for _, part in heard]

        def send(self, address, count, kind, peer, stream):
            self._wire(self.rank, peer).put(("send", memory_at(address, count, kind).copy()))

        def recv(self, address, count, kind, peer, stream):
            call, data = self._wire(peer, self.rank).get(timeout=SECONDS)
            assert (call, data.size) == ("send", count)
            memory_at(address, count, kind)[:] = data

        def broadcast(self, source, target, count, kind, root, stream):
            memory_at(target, count, kind)[:] = self._all(("broadcast", root, count), memory_at(source, count, kind))[
                root
            ]

        def allReduce(self, source, target, count, kind, op, stream):
            parts = self._all(("allReduce", count), memory_at(source, count, kind))
            memory_at(target, count, kind)[:] = functools.reduce(OPS[op], parts)

        def reduceScatter(self, source, target, count, kind, op, stream):
            parts = self._all(("reduceScatter", count), memory_at(source, (self.size, count), kind))
            memory_at(target, count, kind)[:] = functools.reduce(OPS[op], parts)[self.rank]

    return types.SimpleNamespace(
        available=True,
        NcclCommunicator=NcclCommunicator,
        get_unique_id=lambda: uuid.uuid4().bytes,
        groupStart=lambda: None,
        groupEnd=lambda: None,
        **{f"NCCL_{name.upper()}": name for name in (*TYPES, *OPS)},
    )
