"""Studies the plain fp32 model on a sample: each row alone, then which rows may share a batch."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from distinfer.errors import Refused, RowFault
from distinfer.program.edits import Tail
from distinfer.program.signature import fits
from distinfer.runtime.batching import BatchRules, Mode
from distinfer.runtime.check import compare
from distinfer.runtime.layouts import blanked, find_layouts
from distinfer.runtime.rows import Padding, Row, RowSet
from distinfer.runtime.sample import Sample, resized, spread
from distinfer.runtime.scoring import Run, run_batch, split_rows

_MIXED_ROWS = 6


class Reference:
    """`expected` holds the outputs of each row of `sample`, scored alone and unpadded.

    Where the model has a fixed length, `run` must also give each tail's `source`.
    """

    def __init__(
        self, run: Run, sample: Sample, tails: Sequence[Tail], tolerances: Mapping[str, float], fixed_rows: int | None
    ) -> None:
        self._run, self._tails, self._tolerances = run, tails, tolerances
        self.fixed_rows, self.fewest_rows = fixed_rows, fixed_rows or 1
        scored = self._score(sample)
        if not scored and not fixed_rows and self._only_squeezed(sample):
            self.fewest_rows = 2
            scored = self._score(sample)
        if not scored:
            raise Refused(f"none of the {len(sample.rows)} sampled rows can be scored: {self._fault}", ("model",))
        self.sample = replace(sample, rows=[row for row, _ in scored])
        self.layouts = find_layouts(self._alone, self.sample, [outputs for _, outputs in scored], tails)
        self.expected = [self._unpadded(row, outputs) for row, outputs in scored]
        self._known = {id(row): outputs for row, outputs in zip(self.sample.rows, self.expected, strict=True)}
        self._free = [name for name in sample.padding if not sample.is_fixed(name)]
        self.mode = self._mode()

    def takes_length(self, length: int) -> bool:
        with suppress(RowFault):
            return bool(self._alone(resized(self.sample.filled[0], self._free, 0, length), self.sample.padding))
        return False

    def _score(self, sample: Sample) -> list[tuple[Row, Row]]:
        scored = []
        for row in sample.rows:
            try:
                scored.append((row, self._alone(row, sample.padding)))
            except RowFault as fault:
                self._fault = fault
        return scored

    def _batch(self, rows: RowSet, fewest: int) -> dict[str, np.ndarray]:
        return run_batch(self._run, rows, np.arange(rows.count), BatchRules(Mode.PADDED, rows.count, fewest))

    def _alone(self, row: Row, padding: Mapping[str, Padding]) -> Row:
        return {name: array[0, ...] for name, array in self._batch(RowSet.of([row], padding), self.fewest_rows).items()}

    def _unpadded(self, row: Row, outputs: Row) -> Row:
        """Of a model with a fixed length, or with outputs that say their own."""
        batch = {name: array[np.newaxis] for name, array in outputs.items()}
        return split_rows([(np.arange(1), batch)], self.layouts, RowSet.of([row], self.sample.padding))[0]

    def _only_squeezed(self, sample: Sample) -> bool:
        """A model that ends in `squeeze()` drops the axis of rows when there is just one."""
        with suppress(RowFault):
            return all(self._batch(RowSet.of(sample.rows[-1:], sample.padding), count) for count in (2, 3))
        return False

    def _mode(self) -> Mode:
        rows = spread(self.sample.filled, min(_MIXED_ROWS, self.fixed_rows or _MIXED_ROWS))
        if self.fixed_rows == 1 or (len(rows) == 1 and not (rows := _with_neighbour(rows[0]))):
            return Mode.SINGLE
        if self._sizes_depend_on_values():
            return Mode.SINGLE
        middle, padding = rows[len(rows) // 2], self.sample.padding
        if self._free and not self._chooses_among_padding():
            mixed = [_shaped_like(row, middle, self._free) for row in rows]
            # The sample may have one length, and its values may hide the padding: 0 does not change a positive maximum.
            longer = [resized(mixed[1], self._free, 0, 2 + max(len(mixed[0][name]) for name in self._free)), mixed[0]]
            shorter = [resized(mixed[1], self._free, 0, max(1, len(mixed[0][self._free[0]]) - 2)), mixed[0]]
            pair = longer if self.takes_length(len(longer[0][self._free[0]])) else shorter
            if self._independent(mixed, [padding]) and self._independent(
                pair, [padding, *self.sample.other_paddings(self._free)]
            ):
                return Mode.PADDED
        if self._independent([_shaped_like(row, middle, ()) for row in rows], [padding]):
            return Mode.EQUAL if self._free else Mode.PADDED
        return Mode.SINGLE

    def _sizes_depend_on_values(self) -> bool:
        """Then a batch gives each row the size of its longest, also where the sample's rows happen to agree."""
        if names := [name for name, layout in self.layouts.items() if layout.has_free_axis]:
            row, padding = self.sample.filled[0], self.sample.padding
            with suppress(RowFault):
                real, blank = self._alone(row, padding), self._alone(blanked(row, self.sample), padding)
                return any(real[name].shape != blank[name].shape for name in names)
        return False

    def _chooses_among_padding(self) -> bool:
        """An argmax over the tokens could pick a padded one, which comparing the scores would not show."""
        layouts = [self.layouts[tail.checked] for tail in self._tails if tail.classes]
        return any(len(layout.shape) - 1 in layout.follows for layout in layouts)

    def _independent(self, rows: list[Row], paddings: Sequence[Mapping[str, Padding]]) -> bool:
        """Whether the rows give together, with each of the paddings, what they give alone."""
        usable, expected = [], []
        for row in rows:
            with suppress(RowFault):
                expected.append(self._known.get(id(row)) or self._together([row], self.sample.padding)[0])
                usable.append(row)
        with suppress(RowFault):
            results = (compare(self._together(usable, p), expected, self._tails, self._tolerances) for p in paddings)
            return len(usable) > 1 and all(comparison.passed for result in results for comparison in result)
        return False

    def _together(self, rows: list[Row], padding: Mapping[str, Padding]) -> list[Row]:
        outputs = self._batch(row_set := RowSet.of(rows, padding), self.fewest_rows)
        if not all(fits(layout.shape, outputs[name].shape[1:]) for name, layout in self.layouts.items()):
            raise RowFault("an output's shape depends on the batch")
        return split_rows([(np.arange(len(rows)), outputs)], self.layouts, row_set)


def _with_neighbour(row: Row) -> list[Row]:
    """Where the sample is one row, another is made up. None can be where that would be the same again."""
    other = {name: array + 1 if array.dtype.kind == "f" else np.roll(array, 1) for name, array in row.items()}
    return [] if all(np.array_equal(row[name], other[name]) for name in row) else [row, other]


def _shaped_like(row: Row, other: Row, padded: Sequence[str]) -> Row:
    """`row`, with the sizes of `other` wherever padding would not even them out."""
    shapes = {name: (len(row[name]), *other[name].shape[1:]) if name in padded else other[name].shape for name in row}
    if all(row[name].shape == shape for name, shape in shapes.items()):
        return row
    return {name: np.resize(row[name], shape) for name, shape in shapes.items()}
