"""Draws a few dozen of the job's own rows that span its shapes."""

import bisect
import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, islice

from distinfer.data.binding import Binding
from distinfer.data.codec import RowEncoder
from distinfer.data.feeds.routing import TEXT_ROLES
from distinfer.data.input_file import InputFile
from distinfer.data.reader import Reader, Window
from distinfer.data.shards import Segment
from distinfer.errors import Refused
from distinfer.runtime.rows import Ragged, Row, RowSet
from distinfer.runtime.sample import Sample, spread

_SPOTS = 4
_SAMPLE_ROWS = 24
_PATIENCE_ROWS = 100_000  # how far to look for a second row that differs from the first


def spots(files: Sequence[InputFile], rows: int) -> list[list[Segment]]:
    """Runs of `rows` rows from several places. Each starts a block, where reading is cheap."""
    blocks = [(n, start) for n, file in enumerate(files) for start in [0, *accumulate(file.blocks)][:-1]]
    firsts = [0, *accumulate(file.rows for file in files)]
    positions = [firsts[number] + start for number, start in blocks]
    chosen = sorted({bisect.bisect_right(positions, firsts[-1] * spot // _SPOTS) - 1 for spot in range(_SPOTS)})
    each = rows * _SPOTS // len(chosen)
    return [list(_run(files[blocks[block][0] :], blocks[block][1], each)) for block in chosen]


def _run(files: Sequence[InputFile], start: int, rows: int) -> Iterator[Segment]:
    for file in files:
        if (stop := min(file.rows, start + rows)) > start:
            yield Segment(file, start, stop)
        if not (rows := rows - max(0, stop - start)):
            return
        start = 0


@dataclass(frozen=True)
class Drawn:
    sample: Sample
    key: str  # of the sample's content
    sequences: tuple[str, ...]
    windows: list[tuple[Window, RowSet]]  # those with good rows


def draw_sample(binding: Binding, files: Sequence[InputFile], encode: RowEncoder, may_fail: int) -> Drawn:
    """Reads on from the start where the spots hold no two good rows that differ."""
    size, reader = min(feed.sample_rows for feed in binding.feeds), Reader(binding.schema)
    distinct: dict[bytes, Row] = {}
    windows: list[tuple[Window, RowSet]] = []
    reasons: list[str] = []

    def look(window: Window) -> None:
        rows, known = encode(window), len(distinct)
        good = rows.good()
        sizes = sum((t.sizes[good] for t in rows.tensors.values() if isinstance(t, Ragged)), 0 * good)
        by_size = good[sizes.argsort(kind="stable")].tolist()
        for number in spread(by_size, _SAMPLE_ROWS) if by_size else ():
            distinct.setdefault(_identity(row := rows.row(number)), row)
        for number in by_size:
            if len(distinct) >= _SAMPLE_ROWS // 4:
                break
            distinct.setdefault(_identity(row := rows.row(number)), row)
        if len(distinct) > known:
            windows.append((window, rows))
        reasons[:] = reasons or list(rows.errors.values())[:1]

    for segments in (places := spots(files, size)):
        # One window from each, since they are kept and their rows may be huge.
        for window in islice(reader.windows(segments, size * _SPOTS, 1 / len(places)), 1):
            look(window)
    seen = 0
    from_start = reader.windows((Segment(file, 0, file.rows) for file in files if file.rows), size * _SPOTS)
    while len(distinct) < 2 and seen <= (_PATIENCE_ROWS if distinct else may_fail) and (more := next(from_start, None)):
        look(more)
        seen += more.count
    if not distinct:
        raise Refused(f"none of the first {seen:,} rows can be scored: {reasons[0]}", ("feed",))

    ordered = sorted(distinct, key=lambda key: sum(array.size for array in distinct[key].values()))
    keys, first = spread(ordered, _SAMPLE_ROWS), windows[0][1]
    varying = tuple(name for name, tensors in first.tensors.items() if isinstance(tensors, Ragged))
    sequences = tuple(
        name
        for name, array in distinct[keys[0]].items()
        if name in first.padding
        or (array.ndim == 1 and array.dtype.kind == "i" and name in (*varying, TEXT_ROLES["ids"][0]))
    )
    sample = Sample([distinct[key] for key in keys], first.padding, varying)
    return Drawn(sample, hashlib.sha256(b"".join(keys)).hexdigest(), sequences, windows)


def _identity(row: Row) -> bytes:
    digest = hashlib.sha256()
    for name, array in row.items():
        digest.update(repr((name, array.shape, array.tolist() if array.dtype == object else array.dtype)).encode())
        digest.update(b"" if array.dtype == object else array.tobytes())
    return digest.digest()
