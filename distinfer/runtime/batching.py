"""Cuts rows into batches: sorted by length, within a budget of tokens, with little padding."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum

import numpy as np

from distinfer.runtime.rows import Index, Ragged, RowSet, bucket_of

_MOST_PADDING = 0.08
_SHORTEST_COUNTED = 8  # shorter rows count as this long, which bounds the rows that an engine must hold


class Mode(StrEnum):
    """Which rows may share a batch without changing each other's values."""

    PADDED = "padded batches"
    EQUAL = "batches of equal length"
    SINGLE = "row by row"


@dataclass(frozen=True)
class BatchRules:
    mode: Mode
    most_rows: int
    fewest_rows: int = 1  # a smaller batch is filled up with copies of its last row
    tokens: int | None = None  # the most for rows times the longest of them
    sequences: tuple[str, ...] = ()  # the inputs whose first axis counts as tokens
    # Where each new shape costs a plan, batches take few: these lengths, and halvings of the full number of rows.
    buckets: tuple[int, ...] = ()

    @property
    def lengths(self) -> tuple[int, ...]:
        return self.buckets if self.mode is Mode.PADDED else ()

    def rows_at(self, length: int) -> int:
        length = max(bucket_of(length, self.lengths), _SHORTEST_COUNTED)
        within_budget = self.tokens // length if self.tokens else self.most_rows
        return max(self.fewest_rows, min(self.most_rows, within_budget))

    def filled(self, rows: RowSet, index: Index) -> Index:
        size = self.fewest_rows
        if self.buckets:
            full = self.rows_at(int(token_counts(rows, self.sequences)[index].max()))
            size = max(size, -(-full // (1 << max(0, (full // len(index)).bit_length() - 1))))
        return np.pad(index, (0, size - len(index)), "edge") if len(index) < size else index


def token_counts(rows: RowSet, sequences: tuple[str, ...]) -> Index:
    """What each row costs: its longest sequence, as the model will see it."""
    counts = np.zeros(rows.count, np.int64)
    for name in sequences:
        fixed = rows.padding[name].length if name in rows.padding else None
        counts = np.maximum(counts, fixed or rows.lengths(name))
    return counts


def cut_batches(rows: RowSet, rules: BatchRules) -> Iterator[Index]:
    """The good rows' numbers, one array a batch."""
    good = rows.good()
    if rules.mode is Mode.SINGLE or not len(good):
        yield from good.reshape(-1, 1)
        return
    tokens = token_counts(rows, rules.sequences)
    for group in _stackable(rows, good, rules.mode):
        if rules.sequences:
            group = group[np.argsort(-tokens[group], kind="stable")]
        start = 0
        while start < len(group):
            batch = group[start : start + rules.rows_at(int(tokens[group[start]]))]
            if tokens[batch[0]] != tokens[batch[-1]] and not rules.buckets:
                lengths = tokens[batch]
                filled = np.cumsum(lengths) / (lengths[0] * np.arange(1, len(batch) + 1))
                batch = batch[: max(rules.fewest_rows, np.count_nonzero(filled >= 1 - _MOST_PADDING))]
            yield batch
            start += len(batch)


def _stackable(rows: RowSet, good: Index, mode: Mode) -> list[Index]:
    """Groups of rows that agree in every size that padding does not even out."""
    sizes = []
    for name, tensors in rows.tensors.items():
        if isinstance(tensors, Ragged):
            shapes = tensors.shapes[good]
            if (padding := rows.padding.get(name)) and (padding.length or mode is Mode.PADDED):
                # An empty row stays among its like, since a row of padding alone is not an empty one.
                shapes[:, 0] = 1 if padding.length else shapes[:, 0] > 0
            sizes += [column for column in shapes.T if (column != column[:1]).any()]
    if not sizes:
        return [good]
    order = np.lexsort(sizes)
    return np.split(good[order], np.flatnonzero(np.diff(np.array(sizes)[:, order]).any(axis=0)) + 1)
