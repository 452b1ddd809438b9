"""Cuts files into shards, and gives them keys that sort in the input's order."""

import bisect
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

from distinfer.data.input_file import InputFile
from distinfer.program.edits import Tail
from distinfer.program.signature import Signature

_MOST_BYTES = 256 << 20
_MOST_ROWS = 1 << 20
_MOST_FILES = 1000
_SORTED_ROWS = 2048  # rows are sorted by length within a shard, and among fewer they find few of their own length
_UNKNOWN_SIZE = 1024
_KEY_DIGITS, _KEY_STEP = 12, 10_000
# Multiply-adds a second, roughly: a few cores, and a data-centre GPU.
_SPEED = {False: 1e11, True: 5e13}
Place = tuple[str, int]  # a file's path, and a row's number in it


@dataclass(frozen=True, slots=True)
class Segment:
    file: InputFile
    start: int
    stop: int

    @property
    def is_whole(self) -> bool:
        return self.stop - self.start == self.file.rows


@dataclass(frozen=True, slots=True)
class Shard:
    """A range of rows in one file, or a run of whole small files. It becomes one part of the output."""

    key: str
    segments: tuple[Segment, ...]
    earlier: str | None = None  # its part, if only the failed rows of that are to be scored
    condemned: tuple[tuple[Place, str], ...] = ()  # rows that would take a worker down, each with its reason

    @property
    def rows(self) -> int:
        return sum(segment.stop - segment.start for segment in self.segments)

    def within(self, runs: Iterable[tuple[int, int]]) -> Iterator[Segment]:
        """The segments that hold these runs of its rows, each given by its start and end."""
        firsts = [0, *accumulate(segment.stop - segment.start for segment in self.segments)]
        for start, stop in runs:
            for number in range(bisect.bisect_right(firsts, start) - 1, bisect.bisect_left(firsts, stop)):
                whole = self.segments[number]
                shift = whole.start - firsts[number]
                yield Segment(whole.file, max(whole.start, start + shift), min(whole.stop, stop + shift))


def default_shard_rows(signature: Signature, total_rows: int, on_gpu: bool) -> int:
    """From 2 to 40 seconds of work, aiming at 32 shards. An estimate from the graph alone, so always the same."""
    shapes = [(spec.dtype or "", spec.shape or ()) for spec in signature.inputs.values()]
    sorted_rows = 0.0
    # How often a row uses each weight: once a position in an image, once a token in a text.
    if any(len(shape) >= 4 for _, shape in shapes):
        uses = 160
    elif any(
        len(shape) == 3 or (len(shape) == 2 and (dtype.startswith("int") or not shape[1])) for dtype, shape in shapes
    ):
        uses, sorted_rows = 32, min(total_rows / 4, _SORTED_ROWS)
    else:
        uses = 1
    per_second = _SPEED[on_gpu] / max(signature.weight_bytes // 4 * uses, 1)
    rows = min(max(total_rows / 32, 2 * per_second, sorted_rows), 40 * per_second, _MOST_ROWS)
    return 1 << max(int(rows), 16).bit_length() - 1


def fetched_row_bytes(signature: Signature, tails: Sequence[Tail]) -> int:
    """A generous estimate from the graph alone."""
    total = 1
    for tail in tails:
        spec = signature.tensors.get(tail.tensor)
        sizes = [size or _UNKNOWN_SIZE for size in ((spec and spec.shape) or (None, None))[1:]]
        pools = tail.applies("mean_pool") or tail.applies("cls_pool")
        total += 4 * math.prod(sizes[pools : -1 if tail.applies("argmax") else None])
    return total


def cut(files: Sequence[InputFile], rows: int) -> Iterator[tuple[Segment, ...]]:
    run: list[Segment] = []
    run_rows = run_bytes = 0
    for file in files:
        most = max(1, min(rows, _MOST_BYTES * file.rows // max(file.nbytes, 1)))
        if run and (run_rows + file.rows > rows or run_bytes + file.nbytes > _MOST_BYTES or len(run) == _MOST_FILES):
            yield tuple(run)
            run, run_rows, run_bytes = [], 0, 0
        if file.rows > most:
            yield from ((segment,) for segment in _split(file, most))
        elif file.rows:
            run.append(Segment(file, 0, file.rows))
            run_rows, run_bytes = run_rows + file.rows, run_bytes + file.nbytes
    if run:
        yield tuple(run)


def _split(file: InputFile, most: int) -> Iterator[Segment]:
    """Ends a shard with a block where one ends near enough, so that no block is read twice."""
    ends, start = [0, *accumulate(file.blocks)], 0
    while start < ends[-1]:
        block_end = ends[bisect.bisect_right(ends, start + most) - 1]
        stop = block_end if block_end > start + most // 2 or block_end == ends[-1] else start + most
        yield Segment(file, start, stop)
        start = stop


def keys_between(before: str | None, after: str | None, count: int) -> list[str]:
    """Keys are decimal fractions without their `0.`, so there is always room between two."""
    digits = max(_KEY_DIGITS, len(before or ""), len(after or ""))
    while True:
        low = int((before or "").ljust(digits, "0"))
        high = int(after.ljust(digits, "0")) if after else 10**digits
        if step := min(_KEY_STEP, (high - low) // (count + 1)):
            first = high - step * count if after and not before else low + step
            return [str(first + step * number).zfill(digits) for number in range(count)]
        digits += 4
