"""Studies the plain fp32 model on a sample: each row alone, then which rows may share a batch."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from distinfer.errors import Refused, RowFault
from distinfer.program.edits import Tail
from distinfer.runtime.batching import BatchRules, Mode
from distinfer.runtime.check import Comparison, compare
from distinfer.runtime.rows import Padding, Row, RowSet
from distinfer.runtime.scoring import Layout, Run, in_row_order, run_batch

T = TypeVar("T")
_MIXED_ROWS = 6


@dataclass(frozen=True)
class Sample:
    """Good rows of the job's own, in order of size. `varying` are the inputs whose shape may differ between rows."""

    rows: list[Row]
    padding: dict[str, Padding]
    varying: tuple[str, ...]


class Reference:
    """`expected` holds the outputs of each of `rows`, scored alone and unpadded."""

    def __init__(
        self,
        run: Run,
        sample: Sample,
        tails: Sequence[Tail],
        tolerances: Mapping[str, float],
        fixed_rows: int | None,
        token_level: frozenset[str],
    ) -> None:
        """`token_level` are the outputs that keep an axis of tokens, which a fixed length hides from probing."""
        self._run, self._sample, self._tails, self._tolerances = run, sample, tails, tolerances
        self.fixed_rows, self._token_level = fixed_rows, token_level
        self.fewest_rows = fixed_rows or 1
        self.rows: list[Row] = []
        self.expected: list[Row] = []
        self._score_sample()
        if not self.rows and not fixed_rows and self._only_squeezed():
            self.fewest_rows = 2
            self._score_sample()
        if not self.rows:
            raise Refused(f"none of the {len(sample.rows)} sampled rows can be scored: {self._fault}", ("model",))
        self.layouts = self._layouts()
        self.mode = self._mode()

    def _score_sample(self) -> None:
        for row in self._sample.rows:
            try:
                self.expected.append(self._alone(row))
                self.rows.append(row)
            except RowFault as fault:
                self._fault = fault

    def _batch(self, rows: Sequence[Row], fewest: int) -> tuple[RowSet, dict[str, np.ndarray]]:
        row_set = RowSet.of(rows, self._sample.padding)
        rules = BatchRules(Mode.PADDED, len(rows), fewest)
        return row_set, run_batch(self._run, row_set, np.arange(len(rows)), rules)

    def _alone(self, row: Row) -> Row:
        return {name: array[0, ...] for name, array in self._batch([row], self.fewest_rows)[1].items()}

    def _only_squeezed(self) -> bool:
        """A model that ends in `squeeze()` drops the axis of rows when there is just one."""
        with suppress(RowFault):
            for count in (2, 3):
                self._batch(self._sample.rows[-1:], count)
            return True
        return False

    def _layouts(self) -> dict[str, Layout]:
        seen = list(zip(self.rows, self.expected, strict=True))
        # The sample may happen to have one shape only, so try others.
        for change in (-1, 1, 2):
            for probe in self._probes(change):
                with suppress(RowFault):
                    seen.append((probe, self._alone(probe)))
        layouts = {name: self._layout(name, seen) for name in self.expected[0]}
        for name, layout in layouts.items():
            for row, outputs in zip(self.rows, self.expected, strict=True):
                for axis, source in layout.follows.items():
                    outputs[name] = outputs[name].take(np.arange(len(row[source])), axis)
        return layouts

    def _probes(self, change: int) -> list[Row]:
        """A small row, with the inputs that go together resized together."""
        row = next((row for row in self.rows if all(array.size for array in row.values())), self.rows[0])
        free = [n for n in self._sample.varying if not (n in self._sample.padding and self._sample.padding[n].length)]
        families = {len(row[name]) for name in free if row[name].ndim}
        return [
            row
            | {
                n: np.resize(row[n], (length + change, *row[n].shape[1:]))
                for n in free
                if row[n].shape[:1] == (length,)
            }
            for length in sorted(families)
            if length + change > 0
        ]

    def _layout(self, name: str, seen: list[tuple[Row, Row]]) -> Layout:
        arrays = [outputs[name] for _, outputs in seen]
        if len({array.ndim for array in arrays}) > 1:
            raise Refused(f"the rank of '{name}' differs between rows, so it has no column type", ("fetch",))
        shape: list[int | None] = []
        follows: dict[int, str] = {}
        for axis in range(arrays[0].ndim):
            sizes = [array.shape[axis] for array in arrays]
            for source, padding in self._sample.padding.items():
                if padding.length:
                    matches = axis == 0 and name in self._token_level and set(sizes) == {padding.length}
                else:
                    matches = len(set(sizes)) > 1 and sizes == [len(row[source]) for row, _ in seen]
                if matches:
                    follows.setdefault(axis, source)
            shape.append(sizes[0] if len(set(sizes)) == 1 and axis not in follows else None)
        return Layout(arrays[0].dtype.name, tuple(shape), follows)

    def _mode(self) -> Mode:
        if self.fixed_rows == 1:
            return Mode.SINGLE
        filled = [number for number, row in enumerate(self.rows) if all(array.size for array in row.values())]
        numbers = spread(filled or [0], min(_MIXED_ROWS, self.fixed_rows or _MIXED_ROWS))
        rows, expected = [self.rows[number] for number in numbers], [self.expected[number] for number in numbers]
        if len(rows) == 1:  # nothing to mix, so make up a neighbour
            rows.append({name: np.roll(array, 1) for name, array in rows[0].items()})

        # Rows that can be stacked: the longer ones take the shape of the middle one.
        middle = rows[len(rows) // 2]
        equal = [{name: np.resize(row[name], middle[name].shape) for name in row} for row in rows]
        unchanged = all(row[name].shape == middle[name].shape for row in rows for name in row)
        pads = any(not padding.length for padding in self._sample.padding.values())
        if pads and not self._chooses_among_padding():
            mixed = [self._padded_like(row, middle) for row in rows]
            if unchanged:
                mixed[0] = self._shortened(mixed[0])
            if self._independent(mixed, rows, expected):
                return Mode.PADDED
        if self._independent(equal, rows, expected):
            return Mode.EQUAL if pads else Mode.PADDED
        return Mode.SINGLE

    def _padded_like(self, row: Row, other: Row) -> Row:
        """`row`, with the sizes of `other` wherever padding would not even them out."""
        own = {name: row[name].shape[:1] if name in self._sample.padding else () for name in row}
        return {name: np.resize(row[name], own[name] + other[name].shape[len(own[name]) :]) for name in row}

    def _shortened(self, row: Row) -> Row:
        """Or lengthened, where it cannot be."""
        return row | {
            name: np.resize(row[name], (len(row[name]) // 2 or 2, *row[name].shape[1:]))
            for name in self._sample.padding
        }

    def _chooses_among_padding(self) -> bool:
        """An argmax over the tokens could pick a padded one, which comparing the scores would not show."""
        layouts = [self.layouts[tail.checked] for tail in self._tails if tail.classes]
        return any(len(layout.shape) - 1 in layout.follows for layout in layouts)

    def _independent(self, rows: list[Row], originals: list[Row], known: list[Row]) -> bool:
        """Whether `rows` give together what they give alone. `known` spares scoring the originals again."""
        usable, expected = [], []
        for number, row in enumerate(rows):
            same = number < len(known) and all(np.array_equal(row[name], originals[number][name]) for name in row)
            with suppress(RowFault):
                expected.append(known[number] if same else self._together([row])[0])
                usable.append(row)
        try:
            return len(usable) > 1 and all(result.passed for result in self.compare(self._together(usable), expected))
        except RowFault:
            return False

    def _together(self, rows: list[Row]) -> list[Row]:
        row_set, outputs = self._batch(rows, self.fewest_rows)
        for name, layout in self.layouts.items():
            sizes = outputs[name].shape[1:]
            if len(sizes) != len(layout.shape) or any(
                a not in (None, b) for a, b in zip(layout.shape, sizes, strict=True)
            ):
                raise RowFault(f"the shape of '{name}' depends on the batch")
        return split_rows([(np.arange(len(rows)), outputs)], self.layouts, row_set)

    def compare(self, actual: Sequence[Row], expected: Sequence[Row]) -> list[Comparison]:
        return compare(actual, expected, self._tails, self._tolerances)


def split_rows(
    pieces: Sequence[tuple[np.ndarray, Mapping[str, np.ndarray]]], layouts: Mapping[str, Layout], rows: RowSet
) -> list[Row]:
    outputs = RowSet(rows.count, {name: in_row_order(pieces, name, layout, rows) for name, layout in layouts.items()})
    return [outputs.row(number) for number in range(rows.count)]


def spread(items: list[T], count: int) -> list[T]:
    """The first, the last and others evenly between."""
    return [items[position] for position in np.unique(np.linspace(0, len(items) - 1, count).round().astype(int))]
