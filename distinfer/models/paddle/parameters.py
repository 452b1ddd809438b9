"""Reads parameter records, and checks them against the program. Large weights stay mapped from their file."""

import math
import mmap
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from google.protobuf.message import DecodeError

from distinfer.errors import Refused
from distinfer.models.paddle.schema import TensorMessage
from distinfer.models.paddle.source import DTYPES, Unusable, Variable
from distinfer.models.weight_files import refuse_pointer
from distinfer.program.signature import TensorSpec, fits

_AT = ("model",)
_MAPPED_FROM = 1 << 20  # each mapping holds a file descriptor, and a model may have thousands of small files
_MOST_AXES = 9


def mapped(path: Path) -> memoryview:
    try:
        with open(path, "rb") as file:
            is_small = path.stat().st_size < _MAPPED_FROM
            return memoryview(file.read() if is_small else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    except OSError as error:
        raise Refused(f"cannot read {path}: {error.strerror}", _AT) from None


# What to call some bytes in a message, the bytes, and the parameters in them.
Store = tuple[str, memoryview, Sequence[str]]


def read_parameters(
    stores: Sequence[Store], variables: Mapping[str, Variable], uint8_folds: int | None
) -> dict[str, np.ndarray]:
    """Nothing but their length tells uint8 records from plain ones, so they are taken for that only if all fit."""
    faults = []
    for folds in [uint8_folds] if uint8_folds else [None, 1]:
        try:
            return {name: array for store in stores for name, array in _read_store(store, variables, folds).items()}
        except Refused as fault:
            faults.append(fault)
    raise faults[0]


def _read_store(store: Store, variables: Mapping[str, Variable], folds: int | None) -> dict[str, np.ndarray]:
    label, data, names = store
    refuse_pointer(bytes(data[:64]), label)
    records, arrays = _Records(data), {}
    for name in names:
        try:
            arrays[name] = records.read(variables[name], folds)
        except Unusable as fault:
            raise Refused(f"{label} does not fit the program: the parameter '{name}' {fault}", _AT) from None
    if len(records.rest):
        raise Refused(f"{label} does not fit the program: {len(records.rest):,} bytes follow the last parameter", _AT)
    return arrays


class _Records:
    def __init__(self, data: memoryview) -> None:
        self.rest = data

    def _take(self, count: int) -> memoryview:
        if count > len(self.rest):
            raise Unusable(f"is cut short by {count - len(self.rest):,} bytes")
        taken, self.rest = self.rest[:count], self.rest[count:]
        return taken

    def _number(self, width: int) -> int:
        return int.from_bytes(self._take(width), "little")

    def _header(self) -> tuple[np.dtype, tuple[int, ...]]:
        version, lod_levels = self._number(4), self._number(8)
        if version or lod_levels > _MOST_AXES:
            raise Unusable("does not start as a record does")
        for _ in range(lod_levels):
            self._take(self._number(8))
        try:
            version, tensor = self._number(4), TensorMessage.FromString(bytes(self._take(self._number(4))))
        except DecodeError:
            raise Unusable("has a damaged header") from None
        if version or tensor.dtype not in DTYPES or len(tensor.dims) > _MOST_AXES or min(tensor.dims, default=0) < 0:
            raise Unusable("has a damaged header, or an element type that is not supported")
        return DTYPES[tensor.dtype].numpy(), tuple(tensor.dims)

    def read(self, declared: Variable, folds: int | None) -> np.ndarray:
        dtype, shape = self._header()
        wanted = TensorSpec("", declared.dtype.numpy().name if declared.dtype else None, declared.shape)
        # Quantisers change a weight's type in only one of the two places, and add axes of 1 to its scales.
        same_type = dtype.name == wanted.dtype or {dtype.name, wanted.dtype} == {"int8", "float32"}
        same_sizes = [size for size in shape if size != 1] == [size for size in declared.shape if size != 1]
        if not same_type or not (same_sizes or fits(declared.shape, shape)):
            raise Unusable(f"is {TensorSpec('', dtype.name, shape)}, but the program declares {wanted}")
        count = math.prod(shape)
        if folds and dtype == np.float32 and count:
            return self._dequantised(count, folds).reshape(shape)
        try:
            return np.frombuffer(self._take(count * dtype.itemsize), dtype).reshape(shape)
        except ValueError:
            raise Unusable(f"has the impossible shape {list(shape)}") from None

    def _dequantised(self, count: int, folds: int) -> np.ndarray:
        """Runs of one byte for each element, each behind its least and its greatest value."""
        length = count // max(1, min(folds, count // 2))
        runs = -(-count // length)
        stored = np.frombuffer(self._take(count + 8 * runs), np.uint8)
        table = np.pad(stored, (0, runs * length - count)).reshape(runs, 8 + length)
        least, greatest = table[:, :8].copy().view("<f4").T[:, :, np.newaxis]
        with np.errstate(all="ignore"):
            values: np.ndarray = least + table[:, 8:] * ((greatest - least) / np.float32(255))
        return values.ravel()[:count]
