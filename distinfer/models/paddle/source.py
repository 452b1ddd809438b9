"""A Paddle program as plain data, the same for the legacy and the PIR form."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from onnx_ir import DataType

DEEPEST_NESTING = 8  # of loops and branches
# Each element type's number in the legacy form, and its names in the PIR form.
_DTYPES = {
    DataType.BOOL: (0, "bool", "t_bool"),
    DataType.INT16: (1, "int16", "t_i16"),
    DataType.INT32: (2, "int32", "t_i32"),
    DataType.INT64: (3, "int64", "t_i64"),
    DataType.FLOAT16: (4, "float16", "t_f16"),
    DataType.FLOAT: (5, "float32", "t_f32"),
    DataType.DOUBLE: (6, "float64", "t_f64"),
    DataType.UINT8: (20, "uint8", "t_ui8"),
    DataType.INT8: (21, "int8", "t_i8"),
    DataType.BFLOAT16: (22, "bfloat16", "t_bf16"),
}
DTYPES: dict[int | str, DataType] = {code: dtype for dtype, codes in _DTYPES.items() for code in codes}

# The variables in each slot. The PIR form numbers its slots, and the legacy form names them.
Slots = dict[str | int, list[str]]


class Unusable(Exception):
    """The program is damaged, or asks for what cannot be done. Whoever catches it says where."""


@dataclass(frozen=True)
class Variable:
    """None is a free size, or an element type that we do not have."""

    dtype: DataType | None
    shape: tuple[int | None, ...]
    lod_levels: int = 0
    is_array: bool = False


def declared_shape(dims: Sequence[int]) -> tuple[int | None, ...]:
    return tuple(size if size >= 0 else None for size in map(int, dims))


@dataclass(frozen=True)
class Operation:
    """It may write a variable again. Loops and branches read and write the variables around them."""

    type: str
    inputs: Slots
    outputs: Slots
    attributes: dict[str, Any] = field(default_factory=dict)
    blocks: Sequence[Sequence["Operation"]] = ()

    @property
    def reads(self) -> list[str]:
        return [name for names in self.inputs.values() for name in names]

    @property
    def writes(self) -> list[str]:
        return [name for names in self.outputs.values() for name in names]


def walk(operations: Sequence[Operation]) -> Iterator[Operation]:
    for operation in operations:
        yield operation
        for block in operation.blocks:
            yield from walk(block)


@dataclass(frozen=True)
class Source:
    operations: list[Operation]
    variables: dict[str, Variable]
    parameters: list[str]  # in the order of a combined file
    inputs: list[str]
    outputs: list[str]
    release: int  # the major version of the Paddle that wrote it
