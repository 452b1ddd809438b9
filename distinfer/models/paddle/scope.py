"""Lowers operations in turn, and keeps the tensor that each of Paddle's variables holds at that point."""

from collections import ChainMap, Counter
from collections.abc import Mapping, Sequence
from copy import copy

from onnx_ir import DataType, Value

from distinfer.errors import one_line
from distinfer.models.paddle.joining import empty_array
from distinfer.models.paddle.lowering import Lowering, Op
from distinfer.models.paddle.source import Operation, Source, Unusable, walk
from distinfer.models.paddle.writer import Writer


class OperationFault(Exception):
    """Its message names the operation."""


class Scope:
    def __init__(self, source: Source, writer: Writer, table: Mapping[str, Lowering]) -> None:
        self.source, self.writer, self._table = source, writer, table
        self.values: ChainMap[str, Value] = ChainMap()
        self._readers = _readers(source.operations) + Counter(source.outputs)
        self._named: set[Value] = set()

    def nested(self) -> "Scope":
        inner = copy(self)
        inner.values = self.values.new_child()
        return inner

    def find(self, name: str) -> Value | None:
        """An array that nothing has written is empty."""
        if name not in self.values and (declared := self.source.variables.get(name)) and declared.is_array:
            return empty_array(self.writer, declared.dtype or DataType.FLOAT)
        return self.values.get(name)

    def read(self, name: str) -> Value:
        if (value := self.find(name)) is None:
            writers = [operation.type for operation in walk(self.source.operations) if name in operation.writes]
            if not writers:
                raise Unusable(f"'{name}' is no input, parameter or result")
            raise Unusable(f"'{name}' is an output of '{writers[0]}' that is not supported, or is written too late")
        return value

    def write(self, name: str, value: Value, offsets: Value | None = None) -> None:
        """In the main graph, the last tensor that a variable holds gets its name."""
        writer, earlier = self.writer, self.values.get(name)
        offsets = offsets or writer.offsets.get(value)
        if writer.in_main and writer.known(value) is None and name not in self.source.inputs + self.source.parameters:
            if value in self._named or value.producer() is None:
                value = writer.copy(value)
            for holder in self._named if earlier is not None else ():
                holder.name = writer.fresh_name() if holder.name == name else holder.name
            value.name = name
            self._named.add(value)
        self.values[name] = value
        if offsets is not None and writer.known(value) is None:
            writer.offsets[value] = offsets

    def lasting(self, block: Sequence[Operation]) -> list[str]:
        """The variables that the block writes, and that are read outside it or when it runs again."""
        written = dict.fromkeys(name for operation in walk(block) for name in operation.writes)
        inside, early = _readers(block), read_before_written(block)
        return [name for name in written if name in early or self._readers[name] > inside[name]]

    def run(self, operations: Sequence[Operation]) -> None:
        for operation in operations:
            self.writer.label = operation.type
            try:
                self._lower(operation)
            except OperationFault:
                raise
            except Exception as error:  # a damaged program can make a lowering, NumPy or ONNX raise anything
                cause = one_line(error if isinstance(error, Unusable) else f"{type(error).__name__}: {error}", 300)
                result = f" that gives '{operation.writes[-1]}'" if operation.writes else ""
                raise OperationFault(f"the operator '{operation.type}'{result}: {cause}") from error

    def _lower(self, operation: Operation) -> None:
        how = self._table[operation.type]
        results = how.lower(self.writer, op := Op(operation, how, self))
        op.require_all_read()
        inputs = [self.values[name] for name in operation.reads if name in self.values]
        for slot, result in zip(how.outputs, results if isinstance(results, tuple) else (results,), strict=False):
            names, values = op.outputs.get(slot, []), result if isinstance(result, list) else [result]
            if names and len(names) != len(values):
                raise Unusable(f"its output '{slot}' has {len(names)} variables for {len(values)} tensors")
            for name, value in zip(names, values, strict=False):
                value = self._as_declared(name, value)
                self.write(name, value, self.writer.offsets.get(value) or self._inherited_offsets(name, value, inputs))

    def _as_declared(self, name: str, value: Value) -> Value:
        """Before release 2.5, what is now a scalar was a vector of one element."""
        declared, kind = self.source.variables.get(name), self.writer.kind(value)
        if declared and declared.shape == (1,) and kind.sizes == () and not kind.is_array:
            return self.writer.unsqueeze(value, 0)
        return value

    def _inherited_offsets(self, name: str, value: Value, inputs: Sequence[Value]) -> Value | None:
        writer, declared = self.writer, self.source.variables.get(name)
        for sequences in (tensor for tensor in inputs if tensor in writer.offsets):
            own, theirs = ((writer.kind(tensor).sizes or ())[:1] for tensor in (value, sequences))
            if own == theirs or (own and declared and declared.lod_levels and not isinstance(own[0], int)):
                return writer.offsets[sequences]
        return None


def _readers(operations: Sequence[Operation]) -> Counter[str]:
    return Counter(name for operation in walk(operations) for name in operation.reads)


def read_before_written(block: Sequence[Operation]) -> set[str]:
    """A write inside a further loop or branch may not happen, so it does not count."""
    early, written = set[str](), set[str]()
    for operation in block:
        early |= set(operation.reads).union(*map(read_before_written, operation.blocks)) - written
        written.update(operation.writes)
    return early
