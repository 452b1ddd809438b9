"""One block of memory for the tensors inside all partitions of a lane, laid out by their lifetimes."""

import itertools
import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import cupy
import numpy as np

_ALIGNMENT = 512  # as in CuPy's own pool


@dataclass
class Block:
    size: int
    born: int
    died: float = math.inf


class _Loan:
    def __init__(self, memory: Any) -> None:
        self.memory = memory


class Recorder:
    """An allocator that takes from the pool, and notes when each block is asked for and let go."""

    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self._clock = itertools.count()

    def __call__(self, size: int) -> Any:
        loan = _Loan(cupy.get_default_memory_pool().malloc(max(size, 1)))
        self.blocks.append(block := Block(size, next(self._clock)))
        weakref.finalize(loan, lambda: setattr(block, "died", next(self._clock)))
        return cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(loan.memory.ptr, size, loan, loan.memory.device_id), 0)


def lay_out(blocks: Sequence[Block]) -> tuple[list[int], int]:
    """Offsets, and the bytes in all. The largest go first, each in the lowest gap that is free for all its life."""
    offsets, placed = [0] * len(blocks), list[tuple[int, int, Block]]()
    for number, block in sorted(enumerate(blocks), key=lambda pair: -pair[1].size):
        size = -(-max(block.size, 1) // _ALIGNMENT) * _ALIGNMENT
        taken = sorted((a, b) for a, b, other in placed if other.born < block.died and block.born < other.died)
        for start, end in taken:
            if offsets[number] + size <= start:
                break
            offsets[number] = max(offsets[number], end)
        placed.append((offsets[number], offsets[number] + size, block))
    return offsets, max((end for _, end, _ in placed), default=0)


class Arena:
    """A lane runs one partition at a time, so they can all use the same bytes. `tenants` hold addresses in it."""

    def __init__(self) -> None:
        self._memory: Any = None
        self.tenants: dict[object, Any] = {}

    @property
    def nbytes(self) -> int:
        return 0 if self._memory is None else int(self._memory.size)

    def release(self) -> None:
        self.tenants.clear()
        self._memory = None

    def allocator(self, blocks: Sequence[Block]) -> Callable[[int], Any]:
        """For a run that asks for the same blocks again. Where they need more room, all tenants must go."""
        offsets, total = lay_out(blocks)
        if total > self.nbytes:
            self.release()
            self._memory = cupy.empty(total + total // 8, np.uint8)  # other shapes may need a little more
        planned = zip(blocks, offsets, strict=True)

        def allocate(size: int) -> Any:
            block, offset = next(planned, (None, 0))
            if block is None or block.size != size:
                raise RuntimeError("a run asked for other memory than the one before it")
            return self._memory.data + offset

        return allocate
