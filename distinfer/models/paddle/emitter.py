"""Appends ONNX nodes, knows the type and shape of each result, and works out at once what is constant."""

import itertools
import math
from collections import ChainMap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir import DataType, Value

from distinfer.models.paddle.evaluation import EVALUATORS, MOVING
from distinfer.models.paddle.source import Unusable

OPSET, IR_VERSION = 19, 9
_OPSETS = [onnx.helper.make_opsetid("", OPSET)]
_SHORT = 64  # the most elements of a tensor that may be a shape, axes or bounds
_MOST_MADE_UP = 1 << 16  # the most elements by which working out a constant may enlarge the model
_INNER = "?"
_INDICES = (DataType.INT32, DataType.INT64)
# A plain number given to one of these takes the type of the tensor beside it.
_ARITHMETIC = {
    *("Add", "Sub", "Mul", "Div", "Mod", "Pow", "Max", "Min", "Clip", "Where", "Range"),
    *("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"),
}

# Sizes with the same name are equal. None is a size of which nothing is known.
Size = int | str | None
# A tensor, what NumPy makes one of, or None for an optional input that is left out.
Operand = Any


@dataclass(frozen=True)
class Kind:
    """A tensor's type and shape, or those of an array's tensors. The rank is unknown where `sizes` is None."""

    dtype: DataType
    sizes: tuple[Size, ...] | None
    is_array: bool = False


class Emitter:
    def __init__(self) -> None:
        self.main = self._graph = ir.Graph([], [], nodes=[], opset_imports={"": OPSET}, name="graph")
        self.label = ""  # with which new names start
        self._numbers = itertools.count()
        self._kinds: dict[Value, Kind] = {}
        self._contents: dict[Value, np.ndarray] = {}  # the sizes in a tensor that holds parts of a shape
        self._constants: dict[object, Value] = {}
        self._made: ChainMap[object, Sequence[Value]] = ChainMap()

    def fresh_name(self) -> str:
        return f"{self.label}#{next(self._numbers)}"

    @property
    def in_main(self) -> bool:
        return self._graph is self.main

    def kind(self, value: Value) -> Kind:
        return self._kinds[value]

    def dtype(self, value: Value) -> DataType:
        return self._kinds[value].dtype

    def sizes(self, value: Value) -> tuple[Size, ...]:
        if (sizes := self._kinds[value].sizes) is None:
            raise Unusable(f"the rank of '{value.name}' is only known at run time")
        return sizes

    def count(self, value: Value) -> int | None:
        """Of its elements, where that is fixed."""
        sizes = self._kinds[value].sizes
        fixed = [size for size in sizes or () if isinstance(size, int)]
        return math.prod(fixed) if sizes is not None and len(fixed) == len(sizes) else None

    def known(self, value: Value) -> np.ndarray | None:
        return None if value.const_value is None else value.const_value.numpy()

    def entries(self, value: Value) -> list[Size]:
        """What is known of each element of a short tensor of integers."""
        if (contents := self._partly_known(value)) is None:
            raise Unusable(f"'{value.name}' is used as a shape, but its length is not fixed or is too great")
        return list(contents.ravel())

    def _partly_known(self, value: Value) -> np.ndarray | None:
        if (count := self.count(value)) is None or count > _SHORT or self.dtype(value) not in _INDICES:
            return None
        if (known := self.known(value)) is not None:
            return known.astype(object)
        return self._contents.get(value, np.full(np.array(self.sizes(value), int), None))

    def declare(self, value: Value, kind: Kind) -> Value:
        sizes = kind.sizes and tuple(f"{_INNER}{next(self._numbers)}" if s is None else s for s in kind.sizes)
        self._kinds[value] = replace(kind, sizes=sizes)
        value.type = ir.SequenceType(ir.TensorType(kind.dtype)) if kind.is_array else ir.TensorType(kind.dtype)
        if sizes is not None and not kind.is_array:
            value.shape = ir.Shape([None if str(size).startswith(_INNER) else size for size in sizes])
        return value

    def shaped(self, value: Value, sizes: Sequence[Size]) -> Value:
        """Adds what ONNX cannot infer."""
        inferred = self.kind(value).sizes or [None] * len(sizes)
        best = [old if isinstance(old, int) or new is None else new for old, new in zip(inferred, sizes, strict=True)]
        return self.declare(value, Kind(self.dtype(value), tuple(best)))

    def input(self, kind: Kind, name: str | None = None) -> Value:
        self._graph.inputs.append(value := self.declare(Value(name=name or self.fresh_name()), kind))
        return value

    def weight(self, array: np.ndarray, name: str) -> Value:
        tensor = ir.Tensor(np.asarray(array, order="C"), name=name)
        value = self.declare(Value(name=name, const_value=tensor), Kind(tensor.dtype, array.shape))
        self.main.register_initializer(value)
        return value

    def constant(self, data: Any, dtype: DataType | None = None) -> Value:
        """Python's numbers become int64 or float32, unless `dtype` says otherwise."""
        array = np.asarray(data)
        if dtype is None and array.dtype == np.float64 and not isinstance(data, np.ndarray):
            dtype = DataType.FLOAT if array.size else DataType.INT64
        with np.errstate(all="ignore"):
            array = array if dtype is None else array.astype(dtype.numpy(), copy=False)
        if array.size > _SHORT:
            return self.weight(array, self.fresh_name())
        if (key := (array.dtype, array.shape, array.tobytes())) not in self._constants:
            self._constants[key] = self.weight(array, self.fresh_name())
        return self._constants[key]

    def __call__(self, op_type: str, *operands: Operand, **attributes: Any) -> Value:
        return self.several(1, op_type, *operands, **attributes)[0]

    def several(self, count: int, op_type: str, *operands: Operand, **attributes: Any) -> Sequence[Value]:
        """A node of the default domain, with `count` outputs."""
        inputs = self._tensors(op_type, operands)
        key = (op_type, count, *inputs, repr(attributes))
        if key not in self._made:
            kinds = self._infer(op_type, inputs, attributes, count)
            folded = self._fold(op_type, inputs, attributes, kinds[0])
            contents = self._moved(op_type, inputs, attributes, kinds[0]) if folded is None else None
            if contents is not None and all(isinstance(size, int) for size in contents.flat):
                folded = contents
            if folded is not None:
                self._made[key] = [self.constant(folded, kinds[0].dtype)]
            else:
                self._made[key] = self.node(op_type, inputs, kinds, **attributes)
                self._contents |= {} if contents is None else {self._made[key][0]: contents}
        return self._made[key]

    def node(
        self, op_type: str, inputs: Sequence[Value | None], results: Sequence[Kind], domain: str = "", **attributes: Any
    ) -> Sequence[Value]:
        """Appends exactly this node, with results of the kinds given."""
        outputs = [self.declare(Value(name=self.fresh_name()), kind) for kind in results]
        self.main.opset_imports.setdefault(domain, 1)
        self._graph.append(ir.node(op_type, inputs, attributes, domain=domain, outputs=outputs, name=self.fresh_name()))
        return outputs

    def copy(self, value: Value) -> Value:
        """A tensor that can have a name of its own."""
        (result,) = self.node("Identity", [value], [self.kind(value)])
        if value in self._contents:
            self._contents[result] = self._contents[value]
        return result

    @contextmanager
    def inside(self, graph: ir.Graph) -> Iterator[None]:
        """Nodes and inputs go to that loop body or branch."""
        outer, self._graph, self._made = self._graph, graph, self._made.new_child()
        try:
            yield
        finally:
            self._graph, self._made = outer, self._made.parents

    def _tensors(self, op_type: str, operands: Sequence[Operand]) -> list[Value | None]:
        beside = [value for value in operands[op_type == "Where" :] if isinstance(value, Value)]
        dtype = self.dtype(beside[0]) if beside and op_type in _ARITHMETIC else None
        return [v if v is None or isinstance(v, Value) else self.constant(v, dtype) for v in operands]

    def _infer(self, op_type: str, inputs: list[Value | None], attributes: dict[str, Any], count: int) -> list[Kind]:
        given = {f"input {number}": value for number, value in enumerate(inputs) if value is not None}
        names = [f"input {number}" if value is not None else "" for number, value in enumerate(inputs)]
        node = onnx.helper.make_node(op_type, names, list(map(str, range(count))), **attributes)
        if arrays := [value.name for value in given.values() if self.kind(value).is_array]:
            raise Unusable(f"'{arrays[0]}' is an array of tensors, where a tensor is needed")
        types = {n: onnx.helper.make_tensor_type_proto(self.dtype(v), self.kind(v).sizes) for n, v in given.items()}
        data = {
            name: ir.serde.serialize_tensor(value.const_value)
            for name, value in given.items()
            if value.const_value is not None and value.const_value.size <= _SHORT
        }
        schema = onnx.defs.get_schema(op_type, OPSET)
        found = onnx.shape_inference.infer_node_outputs(schema, node, types, data, None, _OPSETS, IR_VERSION)
        return [_kind(found[name].tensor_type) for name in node.output]

    def _fold(self, op_type: str, inputs: list[Value | None], attributes: dict[str, Any], kind: Kind) -> Any:
        arrays = [array for value in inputs if value is not None and (array := self.known(value)) is not None]
        fixed = tuple(size for size in kind.sizes or () if isinstance(size, int))
        if op_type not in EVALUATORS or len(arrays) < len(inputs) or fixed != kind.sizes:
            return None
        if math.prod(fixed) > sum(array.size for array in arrays) + _MOST_MADE_UP:
            return None
        with np.errstate(all="ignore"):
            return np.asarray(EVALUATORS[op_type](*arrays, **attributes))

    def _moved(self, op_type: str, inputs: list[Value | None], attributes: dict[str, Any], kind: Kind) -> Any:
        """Follows sizes from a Shape through the operators that pick them out and put them together."""
        given = [value for value in inputs if value is not None]
        if op_type == "Shape":
            sizes = self.kind(given[0]).sizes
            return None if sizes is None else np.array(sizes, object)
        if op_type == "Cast" and kind.dtype in _INDICES:
            return self._partly_known(given[0])
        if op_type not in MOVING:
            return None
        data = len(given) if op_type == "Concat" else 1
        arrays = [*map(self._partly_known, given[:data]), *map(self.known, given[data:])]
        return None if any(array is None for array in arrays) else MOVING[op_type](*arrays, **attributes)


def _kind(tensor: onnx.TypeProto.Tensor) -> Kind:
    sizes = [size.dim_value if size.HasField("dim_value") else size.dim_param or None for size in tensor.shape.dim]
    if any(isinstance(size, int) and size < 0 for size in sizes):
        raise Unusable(f"its result would have the shape {sizes}")
    return Kind(DataType(tensor.elem_type), tuple(sizes) if tensor.HasField("shape") else None)
