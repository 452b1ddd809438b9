"""The offsets that part a packed tensor with LoD into its sequences."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from distinfer.analysis.observer import Arrays
from distinfer.errors import Refused
from distinfer.models.paddle.names import offsets_name
from distinfer.program.graph import Program, values_by_name


def packed_by_offsets(program: Program) -> dict[str, list[str]]:
    """For each tensor of offsets, the tensors whose first axis is the steps that it parts."""
    values = values_by_name(program)
    steps = {
        name: first.value
        for name, value in values.items()
        if value.shape and isinstance(first := value.shape[0], ir.SymbolicDim) and first.value
    }
    return {
        offsets_name(name): [name, *(other for other, axis in steps.items() if axis == steps.get(name))]
        for name in values
        if offsets_name(name) in values
    }


def require_offsets(arrays: Mapping[str, Any], packed: Mapping[str, Sequence[str]]) -> None:
    """A graph would read wrong offsets without a word."""
    for lod in packed.keys() & arrays.keys():
        offsets = arrays[lod].tolist()
        is_rising = arrays[lod].ndim == 1 and offsets[:1] == [0] and offsets == sorted(offsets)
        for name in (name for name in packed[lod] if name in arrays):
            if not arrays[name].ndim:
                raise Refused(f"'{name}' is a scalar, but '{lod}' needs an axis of steps")
            if not is_rising or offsets[-1] != len(arrays[name]):
                raise Refused(f"'{lod}' must rise from 0 to {len(arrays[name])}, the length of '{name}'")
        if not is_rising:
            raise Refused(f"'{lod}' must be a vector that rises from 0")


def with_even_offsets(batch: Arrays, packed: Mapping[str, Sequence[str]]) -> Arrays:
    """For a batch that has been resized: as many sequences as it has offsets for, of about one length."""
    return batch | {
        lod: np.linspace(0, len(batch[name]), max(len(batch[lod]), 2), dtype=batch[lod].dtype)
        for lod in packed.keys() & batch.keys()
        for name in packed[lod]
        if name in batch
    }
