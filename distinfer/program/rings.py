"""Rings, which are ordered groups of ranks with one communicator each, and Paddle's file format for them."""

import csv
from dataclasses import dataclass
from pathlib import Path

from distinfer.errors import Refused, one_line

_BY_RING, _BY_RANK = "[ring_id -> ranks]", "[rank -> ring_ids]"
_AT = ("parallel", "rings")
_MOST_BYTES = 1 << 20

Rings = dict[int, tuple[int, ...]]  # each ring's ranks. A peer or a root is a position among them.


def format_rings(rings: Rings) -> str:
    ranks = sorted({rank for members in rings.values() for rank in members})
    rows = [(ring, *members) for ring, members in sorted(rings.items())]
    rows += [(rank, *(ring for ring in sorted(rings) if rank in rings[ring])) for rank in ranks]
    lines = [",".join(map(str, row)) for row in rows]
    return "\n".join([_BY_RING, *lines[: len(rings)], _BY_RANK, *lines[len(rings) :]])


@dataclass(frozen=True)
class _Line:
    number: int
    values: tuple[int, ...]


def read_rings(path: Path, ranks: int) -> Rings:
    """The file must name exactly the ranks from 0 to `ranks` - 1, and its two sections must say the same."""

    def refusal(line: int, cause: str) -> Refused:
        return Refused(f"{path}, line {line}: {cause}", _AT)

    by_ring, by_rank = _sections(path)
    named = [(line.number, rank) for line in by_ring.values() for rank in line.values]
    for number, rank in sorted([*named, *((line.number, rank) for rank, line in by_rank.items())]):
        if rank >= ranks:
            raise refusal(number, f"there is no rank {rank}; the job has the ranks 0 to {ranks - 1}")
    for ring, line in by_ring.items():
        for rank in line.values:
            if rank not in by_rank or ring not in by_rank[rank].values:
                raise refusal(line.number, f"ring {ring} holds rank {rank}, but {_BY_RANK} does not say so")
    for rank, line in by_rank.items():
        for ring in line.values:
            if ring not in by_ring or rank not in by_ring[ring].values:
                raise refusal(line.number, f"rank {rank} is in ring {ring}, but {_BY_RING} does not say so")
    if absent := set(range(ranks)) - by_rank.keys():
        raise Refused(f"{path}: rank {min(absent)} is in no ring; the job has the ranks 0 to {ranks - 1}", _AT)
    return {ring: line.values for ring, line in by_ring.items()}


def _sections(path: Path) -> tuple[dict[int, _Line], dict[int, _Line]]:
    try:
        if path.stat().st_size > _MOST_BYTES:
            raise Refused(f"{path} is over 1 MiB, too large for a ring file", _AT)
        rows = list(csv.reader(path.read_text(encoding="utf-8-sig").splitlines(), skipinitialspace=True))
    except OSError as error:
        raise Refused(f"cannot read {path}: {error.strerror}", _AT) from None
    except (UnicodeDecodeError, csv.Error) as error:
        raise Refused(f"{path} is not comma-separated text in UTF-8: {one_line(error)}", _AT) from None

    headings = {heading.replace(" ", ""): heading for heading in (_BY_RING, _BY_RANK)}
    sections: dict[str, dict[int, _Line]] = {_BY_RING: {}, _BY_RANK: {}}
    section = _BY_RING  # as in Paddle, also before any heading
    for number, row in enumerate(rows, 1):
        cells = [cell.strip() for cell in row]
        while cells and not cells[-1]:  # a spreadsheet fills short rows up
            cells.pop()
        if len(cells) == 1 and (heading := headings.get("".join(cells[0].split()))):
            section = heading
        elif cells and (cause := _fault(cells, sections[section], section)):
            raise Refused(f"{path}, line {number}: {cause}", _AT)
        elif cells:
            sections[section][int(cells[0])] = _Line(number, tuple(map(int, cells[1:])))
    return sections[_BY_RING], sections[_BY_RANK]


def _fault(cells: list[str], earlier: dict[int, _Line], section: str) -> str | None:
    key, item = ("ring", "rank") if section == _BY_RING else ("rank", "ring")
    if odd := [cell for cell in cells if not (cell.isascii() and cell.isdecimal() and len(cell) < 10)]:
        return f"expected {_BY_RING}, {_BY_RANK} or whole numbers between commas, not '{one_line(odd[0], 40)}'"
    first, *values = map(int, cells)
    if not values:
        return f"{key} {first} has no {item}"
    if first in earlier:
        return f"{key} {first} stands in line {earlier[first].number} already"
    if len(set(values)) < len(values):
        return f"{key} {first} lists a {item} twice"
    return None
