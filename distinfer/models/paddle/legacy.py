"""Reads the protobuf form of a program, which Paddle 1 and 2 write."""

from typing import Any

from google.protobuf.message import DecodeError

from distinfer.models.paddle.schema import ProgramMessage
from distinfer.models.paddle.source import (
    DEEPEST_NESTING,
    DTYPES,
    Operation,
    Slots,
    Source,
    Unusable,
    Variable,
    declared_shape,
)

_TENSOR, _ARRAY = 7, 13
# The field that holds the value, by the kind of attribute or of scalar.
_IN_ORDER = (
    *("int", "float", "string", "ints", "floats", "strings", "bool", "bools", "block", "long", "blocks", "longs"),
    *("doubles", "variable", "variables", "double", "scalar", "scalars"),
)
_ATTRIBUTE_FIELDS = dict(enumerate(_IN_ORDER))
_SCALAR_FIELDS = {1: "bool", 2: "long", 3: "double"}
_CONDITION_SLOTS = ("Condition", "Cond")


def read_legacy(data: bytes) -> Source:
    try:
        program = ProgramMessage.FromString(data)
    except (DecodeError, UnicodeDecodeError):
        raise Unusable("it is not a Paddle program, or is cut short") from None
    if not program.blocks:
        raise Unusable("it is not a Paddle program")
    operations = _operations(dict(enumerate(program.blocks)), 0, 0)
    declared = [variable for block in reversed(program.blocks) for variable in block.variables]
    stored = [v.name for v in program.blocks[0].variables if v.persistable and v.type.kind == _TENSOR]
    return Source(
        operations=[operation for operation in operations if operation.type not in ("feed", "fetch")],
        variables={_text(v.name): _variable(v.type) for v in declared if v.type.kind in (_TENSOR, _ARRAY)},
        parameters=sorted(set(stored)),
        inputs=[name for operation in _by_column(operations, "feed") for name in operation.writes],
        outputs=[name for operation in _by_column(operations, "fetch") for name in operation.reads],
        release=program.version.number // 1_000_000,
    )


def _text(name: str | bytes) -> str:
    if isinstance(name, bytes) or not name:  # protobuf gives bytes for what is not UTF-8
        raise Unusable(f"{name[:40]!r} is not a name")
    return name


def _variable(kind: Any) -> Variable:
    tensor = kind.array if kind.kind == _ARRAY else kind.tensor
    dtype, shape = DTYPES.get(tensor.element.dtype), declared_shape(tensor.element.dims)
    return Variable(dtype, shape, tensor.lod_levels, kind.kind == _ARRAY)


def _by_column(operations: list[Operation], kind: str) -> list[Operation]:
    found = [operation for operation in operations if operation.type == kind]
    if not all(isinstance(operation.attributes.get("col"), int) for operation in found):
        raise Unusable(f"a {kind} has no column number")
    return sorted(found, key=lambda operation: operation.attributes["col"])


def _operations(unused: dict[int, Any], number: int, depth: int) -> list[Operation]:
    """Takes each block out of `unused`, so that none can hold itself."""
    if number not in unused or depth > DEEPEST_NESTING:
        raise Unusable(f"block {number} is absent, used twice or nested too deeply")
    return [_operation(message, unused, depth) for message in unused.pop(number).operations]


def _operation(message: Any, unused: dict[int, Any], depth: int) -> Operation:
    inputs, outputs = _slots(message.inputs), _slots(message.outputs)
    attributes, blocks = {}, []
    for attribute in message.attributes:
        name, field = _text(attribute.name), _ATTRIBUTE_FIELDS.get(attribute.kind)
        if field is None:
            raise Unusable(f"the attribute '{name}' is of the unknown kind {attribute.kind}")
        value = getattr(attribute, field)
        if field == "block":
            blocks.append(_operations(unused, value, depth + 1))
        elif field.startswith("variable"):
            inputs[name] = list(map(_text, value if field == "variables" else [value]))
        elif field.startswith("scalar"):
            attributes[name] = list(map(_scalar, value)) if field == "scalars" else _scalar(value)
        else:
            attributes[name] = list(value) if field.endswith("s") else value
    if blocks:  # its other slots only repeat what the block reads and writes
        inputs, outputs = {slot: names for slot, names in inputs.items() if slot in _CONDITION_SLOTS}, {}
    if message.type == "write_to_array":
        inputs["Array"] = outputs.get("Out", [])
    return Operation(_text(message.type), inputs, outputs, attributes, blocks)


def _slots(slots: Any) -> Slots:
    return {_text(slot.name): list(map(_text, slot.variables)) for slot in slots if slot.variables}


def _scalar(scalar: Any) -> Any:
    if scalar.kind not in _SCALAR_FIELDS:
        raise Unusable("it holds a complex number, or a scalar of an unknown kind")
    return getattr(scalar, _SCALAR_FIELDS[scalar.kind])
