"""Measures how far a program's outputs are from the reference's."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from distinfer.program.edits import Tail
from distinfer.runtime.rows import Array, Row


@dataclass(frozen=True)
class Comparison:
    fetch: str
    error: float  # of the worst row
    tolerance: float
    changed_labels: int  # rows whose argmax or top_k differs

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance

    def __str__(self) -> str:
        labels = f", {self.changed_labels} changed labels" if self.changed_labels else ""
        return f"{self.fetch}: error {self.error:.2g} (tolerance {self.tolerance:g}){labels}"


def compare(
    actual: Sequence[Row],
    expected: Sequence[Row],
    tails: Sequence[Tail],
    tolerances: Mapping[str, float],
    scales: Mapping[str, float] | None = None,
) -> list[Comparison]:
    pairs = list(zip(actual, expected, strict=True))
    return [
        Comparison(
            tail.name,
            worst_error(
                [a[tail.checked] for a in actual], [e[tail.checked] for e in expected], (scales or {}).get(tail.name)
            ),
            tolerances[tail.name],
            sum(not np.array_equal(a[tail.classes], e[tail.classes]) for a, e in pairs) if tail.classes else 0,
        )
        for tail in tails
    ]


def rms_norm(rows: Sequence[Array]) -> float:
    finite = (row[np.isfinite(row)].astype(np.float64) if row.dtype != object else 1.0 for row in rows)
    return math.sqrt(np.mean([np.square(values).sum() for values in finite]))


def worst_error(actual: Sequence[Array], expected: Sequence[Array], scale: float | None = None) -> float:
    """A row's L2 error, over the larger of its own norm and `scale`, which is else the RMS of all rows' norms."""
    errors, norms = [], []
    for got, wanted in zip(actual, expected, strict=True):
        if got.shape != wanted.shape:
            return math.inf
        if wanted.dtype == object:
            errors.append(float((got != wanted).any()))
            norms.append(1.0)
            continue
        got, wanted = got.astype(np.float64).ravel(), wanted.astype(np.float64).ravel()
        finite = np.isfinite(wanted)
        if not np.array_equal(got[~finite], wanted[~finite], equal_nan=True) or not np.isfinite(got[finite]).all():
            return math.inf
        errors.append(float(np.linalg.norm(got[finite] - wanted[finite])))
        norms.append(float(np.linalg.norm(wanted[finite])))
    scales = np.maximum(norms, max(scale or rms_norm(expected), float(np.finfo(np.float32).tiny)))
    return float(np.max(np.array(errors) / scales))
