"""How far results are from the expected ones."""

import numpy as np


def worst_row(actual, expected):
    """The largest relative L2 error of a row."""
    actual = actual.to_pylist() if hasattr(actual, "to_pylist") else actual
    pairs = [(np.array(a, float), np.array(e, float)) for a, e in zip(actual, expected, strict=True)]
    assert all(a.shape == e.shape for a, e in pairs)
    return max(np.linalg.norm(a - e) / np.linalg.norm(e) for a, e in pairs)
