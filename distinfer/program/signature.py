"""A model's face, as plain data: what it takes and what it can give."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np


def is_exotic(dtype: np.dtype[Any]) -> bool:
    """Such as bfloat16 and float8, which neither NumPy nor Arrow has."""
    return dtype.isbuiltin == 2


def fits(wanted: Sequence[int | None], shape: Sequence[int]) -> bool:
    """None stands for any size."""
    return len(wanted) == len(shape) and all(a in (None, b) for a, b in zip(wanted, shape, strict=True))


@dataclass(frozen=True)
class TensorSpec:
    """`dtype` is NumPy's name, with "object" for strings; None stands for whatever is unknown or free."""

    name: str
    dtype: str | None
    shape: tuple[int | None, ...] | None
    is_tensor: bool = True

    @property
    def row_shape(self) -> tuple[int | None, ...] | None:
        return None if self.shape is None else self.shape[1:]

    def __str__(self) -> str:
        shape = "" if self.shape is None else f"[{', '.join('?' if d is None else str(d) for d in self.shape)}]"
        return f"{'string' if self.dtype == 'object' else self.dtype}{shape}"


@dataclass(frozen=True)
class Signature:
    inputs: dict[str, TensorSpec]
    outputs: tuple[str, ...]
    tensors: dict[str, TensorSpec]  # all that can be fetched
    operators: frozenset[str]
    weight_bytes: int
    table_rows: dict[str, int]  # for inputs that index a table of weights: the table's length
