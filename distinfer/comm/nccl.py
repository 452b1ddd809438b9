"""Collectives on GPUs, through NCCL. Shapes travel ahead of the data, as messages."""

from collections.abc import Sequence
from typing import Any

import cupy

from distinfer.backends.cuda import Stream
from distinfer.comm.communicator import Communicator, require_one_shape
from distinfer.comm.post import Post
from distinfer.errors import Refused
from distinfer.program.plan import Collective

# NCCL's own names. Whatever is only moved goes as bytes.
_TYPES = {name: f"NCCL_{name.upper()}" for name in ("int8", "uint8", "int32", "int64", "float16", "float32", "float64")}


def _library() -> Any:
    from cupy.cuda import nccl

    if not nccl.available:
        raise Refused("CuPy finds no NCCL; install distinfer with its 'gpu' extra on every node", ("parallel",))
    return nccl


class NcclCommunicator(Communicator):
    """Making one waits for all members, so every rank must make its own in the order of the rings' ids."""

    def __init__(self, ring: int, members: Sequence[int], post: Post) -> None:
        super().__init__(ring, members, post)
        self._nccl = _library()
        if self.position == 0:
            identity = self._nccl.get_unique_id()
            for member in members:
                post.send(member, ("nccl id", ring), identity)
        self._native = self._nccl.NcclCommunicator(self.size, post.receive(("nccl id", ring)), self.position)
        self._side = Stream()  # sends and receives overlap with the compute of other micro-batches

    def run(self, step: Collective, arrays: Sequence[Any], stream: Stream | None) -> Sequence[Any]:
        assert stream is not None
        if step.kind in ("all_reduce", "reduce_scatter"):
            return [self._reduce(step, arrays[0], stream)]
        # Before the data: NCCL's first send blocks until the peer receives.
        heard = self.exchange(step, [(array.shape, array.dtype.name) for array in arrays])
        if step.kind == "send":
            self._side.follow(stream)
            self._each(self._native.send, arrays, step.peer)
            stream.keep(arrays, until=self._side)
            return []
        if step.kind == "receive":
            # From the side stream's pool, since the other's free blocks may still be in use by queued work.
            with self._side:
                results = [self._side.empty(shape, dtype) for shape, dtype in heard[0]]
            self._each(self._native.recv, results, step.peer)
            stream.follow(self._side)
            stream.keep(results)
            return results
        # A broadcast from each member gathers parts of any size.
        roots = [step.peer] if step.kind == "broadcast" else range(self.size)
        parts = [stream.empty(*heard[root][0]) for root in roots]
        for root, part in zip(roots, parts, strict=True):
            source = arrays[0] if root == self.position else part
            if part.size:
                self._native.broadcast(
                    source.data.ptr, part.data.ptr, part.nbytes, self._nccl.NCCL_UINT8, root, stream.handle
                )
        return parts if step.kind == "broadcast" else [cupy.concatenate(parts, step.axis)]

    def _each(self, move: Any, arrays: Sequence[Any], peer: int) -> None:
        self._nccl.groupStart()
        for array in arrays:
            if array.size:
                move(array.data.ptr, array.nbytes, self._nccl.NCCL_UINT8, peer, self._side.handle)
        self._nccl.groupEnd()

    def _reduce(self, step: Collective, array: Any, stream: Stream) -> Any:
        """On the compute stream, which has nothing to do without the result."""
        if self.confirms:
            require_one_shape(self.exchange(step, array.shape))
        else:
            self.take_turn(step)
        if array.dtype.name not in _TYPES:
            raise Refused(f"NCCL cannot reduce {array.dtype.name}", ("model",))
        kind, op = getattr(self._nccl, _TYPES[array.dtype.name]), getattr(self._nccl, f"NCCL_{step.op.upper()}")
        scatters = step.kind == "reduce_scatter"
        array = cupy.ascontiguousarray(cupy.moveaxis(array, step.axis, 0)) if scatters else array
        if evenly := scatters and array.shape[0] % self.size == 0:
            reduce, shape = self._native.reduceScatter, (array.shape[0] // self.size, *array.shape[1:])
        else:
            reduce, shape = self._native.allReduce, array.shape
        result = stream.empty(shape, array.dtype)
        if result.size:
            reduce(array.data.ptr, result.data.ptr, result.size, kind, op, stream.handle)
        if not scatters:
            return result
        own = result if evenly else result[self.share_of(shape[0])]
        return cupy.ascontiguousarray(cupy.moveaxis(own, 0, step.axis))
