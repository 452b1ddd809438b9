"""A few of the job's own rows, and ways to vary them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from distinfer.runtime.rows import Padding, Row

T = TypeVar("T")


@dataclass(frozen=True)
class Sample:
    """Good rows, in order of size. `varying` are the inputs whose shape may differ between rows."""

    rows: list[Row]
    padding: dict[str, Padding]
    varying: tuple[str, ...]

    @property
    def filled(self) -> list[Row]:
        """The rows that are not empty, if there are any."""
        return [row for row in self.rows if all(array.size for array in row.values())] or self.rows

    def is_fixed(self, name: str) -> bool:
        return name in self.padding and self.padding[name].length is not None

    def families(self) -> list[tuple[str, ...]]:
        """The varying inputs, with those together that always have one length, such as ids and their mask."""
        heads = {name: (name in self.padding and self.padding[name].beside) or name for name in self.varying}
        return [tuple(name for name in heads if heads[name] == head) for head in dict.fromkeys(heads.values())]

    def other_paddings(self, names: Sequence[str]) -> list[dict[str, Padding]]:
        """With the least and the greatest value that each input has here. A mask keeps its zeros."""
        low, high = dict(self.padding), dict(self.padding)
        for name in self.padding.keys() & set(names):
            values = np.concatenate([row[name].ravel() for row in self.rows])
            if values.size and not (self.padding[name].value == 0 and (values == 1).all()):
                low[name], high[name] = (replace(self.padding[name], value=v) for v in (values.min(), values.max()))
        return [low, high]


def resized(row: Row, names: Sequence[str], axis: int, size: int) -> Row:
    """Cuts or repeats the row's own values, which keeps ids within their range."""
    return row | {
        name: np.resize(row[name], (*row[name].shape[:axis], size, *row[name].shape[axis + 1 :])) for name in names
    }


def spread(items: list[T], count: int) -> list[T]:
    """The first, the last and others evenly between."""
    return [items[position] for position in dict.fromkeys(np.linspace(0, len(items) - 1, count).round().astype(int))]
