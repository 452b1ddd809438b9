"""What a lowering is, and how it reads its operation. Whatever it does not read is refused."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from onnx_ir import DataType, Value

from distinfer.errors import one_line
from distinfer.models.paddle.bookkeeping import has_no_effect
from distinfer.models.paddle.source import DTYPES, Operation, Slots, Unusable
from distinfer.models.paddle.writer import Writer

if TYPE_CHECKING:
    from distinfer.models.paddle.scope import Scope

_REQUIRED: Any = object()
# For the first output slot, or as a tuple for each of the first ones. A slot of several tensors takes a list.
Results = Value | list[Value] | tuple[Value | list[Value], ...]
Lower = Callable[[Writer, "Op"], Results]


@dataclass(frozen=True)
class Lowering:
    names: list[str]
    inputs: list[str]
    outputs: list[str]
    inert: list[str]
    lower: Lower


def lowering(names: str, slots: str = "X -> Out", inert: str = "") -> Callable[[Lower], Lowering]:
    """Makes a function the lowering of the operators in `names`.

    `slots` are the legacy form's names for the inputs and outputs, in the order of the PIR form.
    `inert` are attributes and inputs that cannot change this operator's results.
    """
    inputs, _, outputs = slots.partition("->")
    return lambda lower: Lowering(names.split(), inputs.split(), outputs.split(), inert.split(), lower)


def lowerings_among(things: Iterable[object]) -> dict[str, Lowering]:
    """By operator. `things` are a module's values, of which some are lowerings or lists of them."""
    flat = [item for thing in things for item in (thing if isinstance(thing, list) else [thing])]
    return {name: item for item in flat if isinstance(item, Lowering) for name in item.names}


def _named(slots: Slots, order: Sequence[str]) -> dict[str, list[str]]:
    by_position: dict[str | int, str] = dict(enumerate(order))
    return {by_position.get(slot, str(slot)): names for slot, names in slots.items()}


class Op:
    """An operation, as its lowering sees it.

    Paddle gives one setting under several names, as an attribute or as tensors. So each method takes names between
    spaces, and uses the first that is there.
    """

    def __init__(self, operation: Operation, how: Lowering, scope: Scope) -> None:
        self.type, self.blocks, self.scope = operation.type, operation.blocks, scope
        self.release = scope.source.release
        self.outputs = _named(operation.outputs, how.outputs)
        self._inputs, self._attributes = _named(operation.inputs, how.inputs), operation.attributes
        self._writer, self._seen = scope.writer, set(how.inert)

    def variables(self, slots: str) -> list[str]:
        self._seen.update(names := slots.split())
        return next((self._inputs[name] for name in names if name in self._inputs), [])

    def inputs(self, slots: str = "X") -> list[Value]:
        return [self.scope.read(name) for name in self.variables(slots)]

    def optional(self, slots: str) -> Value | None:
        return self.input(slots) if self.variables(slots) else None

    def input(self, slots: str = "X") -> Value:
        if len(found := self.inputs(slots)) != 1:
            raise Unusable(f"its input '{slots.split()[0]}' has {len(found)} tensors, not one")
        return found[0]

    def attribute(self, names: str, default: Any = _REQUIRED) -> Any:
        """Needed at import, so tensors must be constant. They give a flat list."""
        if not (tensors := self.inputs(names)):
            found = next((self._attributes[name] for name in names.split() if name in self._attributes), default)
            if found is _REQUIRED:
                raise Unusable(f"it has no attribute '{names.split()[-1]}'")
            return found
        arrays = [array for tensor in tensors if (array := self._writer.known(tensor)) is not None]
        if len(arrays) < len(tensors):
            raise Unusable(f"its '{names.split()[-1]}' is computed at run time, which is not supported")
        return [item for array in arrays for item in array.ravel().tolist()]

    def numbers(self, names: str, default: Any = _REQUIRED) -> list[Any]:
        found = self.attribute(names, default)
        return list(found) if isinstance(found, list | tuple) else [found]

    def integer(self, names: str, default: int = _REQUIRED) -> int:
        return int(self.numbers(names, default)[0])

    def real(self, names: str, default: float = _REQUIRED) -> float:
        return float(self.numbers(names, default)[0])

    def flag(self, names: str, default: bool = False) -> bool:
        return bool(self.attribute(names, default))

    def choice(self, names: str, *choices: Any) -> Any:
        """The first choice is the default."""
        if (found := self.attribute(names, choices[0])) not in choices:
            raise Unusable(f"{names.split()[0]} = {one_line(repr(found), 60)} is not supported")
        return found

    def dtype(self, names: str, default: DataType) -> DataType:
        code = self.choice(names, -1, "Undefined(ALL_DTYPE)", *DTYPES)
        return DTYPES.get(code, default)

    def channels_last(self) -> bool:
        first, last = ("NCHW", "NCDHW", "NCW", "NCL", "NC", "AnyLayout"), ("NHWC", "NDHWC", "NWC", "NLC")
        return self.choice("data_layout data_format", *first, *last) in last

    def vector(self, names: str, default: Any = _REQUIRED) -> Value:
        """Integers that may be computed at run time."""
        tensors = self.inputs(names)
        return self._writer.vector(*tensors) if tensors else self._writer.vector(self.numbers(names, default))

    def scalar(self, names: str, dtype: DataType, default: Any = _REQUIRED) -> Value:
        """A number that may be computed at run time."""
        tensor = self.optional(names)
        return self._writer.cast(self._writer.scalar(tensor) if tensor else self.numbers(names, default)[0], dtype)

    def require_all_read(self) -> None:
        for slot in sorted(self._inputs.keys() - self._seen):
            raise Unusable(f"its input '{slot}' is not supported")
        for name, value in self._attributes.items():
            if name not in self._seen and not has_no_effect(name, value):
                raise Unusable(f"its attribute {name} = {one_line(repr(value), 60)} is not supported")
