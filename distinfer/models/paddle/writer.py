"""The words in which lowerings are written. Each leaves out what the known shapes make needless."""

import math
from collections import Counter
from collections.abc import Sequence

import onnx_ir as ir
from onnx_ir import DataType, Value

from distinfer.models.paddle.emitter import Emitter, Operand, Size
from distinfer.models.paddle.source import Unusable

END = 2**63 - 1  # of any axis


class Writer(Emitter):
    """`writer("Relu", x)` appends any ONNX operator. `offsets` has the LoD of each tensor that has one."""

    def __init__(self) -> None:
        super().__init__()
        self.offsets: dict[Value, Value] = {}
        self.hidden_offsets: set[Value] = set()  # which Paddle does not have, so they are no output

    def subgraph(self) -> ir.Graph:
        return ir.Graph([], [], nodes=[], name=self.fresh_name())

    def rank(self, x: Value) -> int:
        return len(self.sizes(x))

    def axis(self, x: Value, axis: int) -> int:
        """Counted from the front. As in Paddle, a scalar has the axis 0."""
        rank = max(self.rank(x), 1)
        if not -rank <= axis < rank:
            raise Unusable(f"there is no axis {axis} in a tensor of rank {self.rank(x)}")
        return axis % rank

    def fixed_size(self, x: Value, axis: int) -> int:
        if not isinstance(size := self.sizes(x)[axis], int):
            raise Unusable(f"axis {axis} of '{x.name}' needs a fixed size; model.shapes can fix the inputs' sizes")
        return size

    def size(self, x: Value, axis: int) -> Value:
        return self("Gather", self("Shape", x), self.axis(x, axis))

    def shape(self, x: Value, start: int = 0, end: int = END) -> Value:
        return self.slice(self("Shape", x), 0, start, end)

    def cast(self, x: Operand, dtype: DataType) -> Value:
        if not isinstance(x, Value):
            return self.constant(x, dtype)
        return x if self.dtype(x) == dtype else self("Cast", x, to=int(dtype))

    def scalar(self, x: Value) -> Value:
        return self.squeeze(x, *range(self.rank(x)))

    def vector(self, *parts: Operand) -> Value:
        """Numbers, scalars and vectors, joined in int64."""
        tensors = [self.cast(part, DataType.INT64) for part in parts] or [self.constant([])]
        vectors = [part if self.rank(part) == 1 else self("Reshape", part, [-1]) for part in tensors]
        vectors = [part for part in vectors if self.count(part) != 0] or vectors[:1]
        return vectors[0] if len(vectors) == 1 else self("Concat", *vectors, axis=0)

    def arange(self, count: Operand) -> Value:
        count = self.cast(count, DataType.INT64)
        return self.shaped(self("Range", 0, count, 1), self.entries(count))

    def squeeze(self, x: Value, *axes: int) -> Value:
        return self("Squeeze", x, list(axes)) if axes else x

    def unsqueeze(self, x: Value, *axes: int) -> Value:
        return self("Unsqueeze", x, list(axes)) if axes else x

    def transpose(self, x: Value, *order: int) -> Value:
        return x if order == tuple(range(self.rank(x))) else self("Transpose", x, perm=list(order))

    def move_axis(self, x: Value, source: int, target: int) -> Value:
        order = list(range(self.rank(x)))
        order.insert(self.axis(x, target), order.pop(source))
        return self.transpose(x, *order)

    def reduce(self, op_type: str, x: Value, *axes: int, keep: bool = False) -> Value:
        return self(op_type, x, list(axes), keepdims=int(keep)) if axes else x

    def slice(self, x: Value, axis: int, start: Operand, end: Operand, step: Operand = 1) -> Value:
        axis, bounds = self.axis(x, axis), [self.vector(bound) for bound in (start, end, step)]
        first, last, stride = (self.entries(bound)[0] for bound in bounds)
        if (first, stride) == (0, 1) and last in (self.sizes(x)[axis], 2**31 - 1, END):
            return x
        result = self("Slice", x, *bounds[:2], [axis], bounds[2])
        return self.shaped(result, [None if n == axis else size for n, size in enumerate(self.sizes(x))])

    def expand(self, data: Operand, *shape: Operand) -> Value:
        x, target = data if isinstance(data, Value) else self.constant(data), self.vector(*shape)
        own, wanted = self.sizes(x), self.entries(target)
        if own == tuple(wanted):
            return x
        rank = max(len(own), len(wanted))
        pairs = zip(*([*[1] * (rank - len(sizes)), *sizes] for sizes in (own, wanted)), strict=True)
        sizes = [b if a in (1, b) else a if b == 1 or isinstance(a, int) else None for a, b in pairs]
        return self.shaped(self("Expand", x, target), sizes)

    def reshape(self, x: Value, *shape: Operand) -> Value:
        """0 keeps an axis' size and -1 takes the rest. Wherever those two can say it, the shape is a constant."""
        own, target = self.sizes(x), self.vector(*shape)
        wanted = [
            own[axis] if size == 0 and axis < len(own) else size for axis, size in enumerate(self.entries(target))
        ]
        kept = [0 if isinstance(s, str) and own[axis : axis + 1] == (s,) else s for axis, s in enumerate(wanted)]
        open_axes = [axis for axis, size in enumerate(kept) if size == -1 or not isinstance(size, int)]
        if len(open_axes) <= 1:
            target = self.constant([-1 if axis in open_axes else size for axis, size in enumerate(kept)])
        sizes = [_rest(own, wanted) if size == -1 else size for size in wanted]
        return x if tuple(sizes) == own else self.shaped(self("Reshape", x, target), sizes)

    def top(self, x: Value, count: Operand, axis: int = -1, largest: bool = True) -> tuple[Value, Value]:
        """The values and their positions, in order."""
        count, sizes = self.vector(count), list(self.sizes(x))
        (sizes[axis],) = self.entries(count)
        values, positions = self.several(2, "TopK", x, count, axis=axis, largest=int(largest))
        return self.shaped(values, sizes), self.shaped(positions, sizes)

    def nonzero(self, x: Value) -> Value:
        """One row of coordinates for each element that is not zero."""
        return self.transpose(self.shaped(self("NonZero", x), [self.rank(x), None]), 1, 0)

    def split(self, x: Value, axis: int, count: int) -> list[Value]:
        """Into equal parts."""
        return [x] if count == 1 else list(self.several(count, "Split", x, axis=axis, num_outputs=count))

    def stack(self, parts: Sequence[Value], axis: int) -> Value:
        return self("Concat", *(self.unsqueeze(part, axis) for part in parts), axis=axis)

    def choose(self, condition: Value, x: Value, y: Value) -> Value:
        """Runtimes have no Where between booleans."""
        if self.dtype(x) != DataType.BOOL:
            return self("Where", condition, x, y)
        return self("Or", self("And", condition, x), self("And", self("Not", condition), y))

    def channels_first(self, x: Value, are_last: bool) -> Value:
        return self.move_axis(x, -1, 1) if are_last else x

    def channels_back(self, x: Value, were_last: bool) -> Value:
        return self.move_axis(x, 1, -1) if were_last else x

    def per_channel(self, numbers: Value, x: Value) -> Value:
        """Shaped to line up with axis 1 of `x`."""
        return self.cast(self.reshape(numbers, -1, *[1] * (self.rank(x) - 2)), self.dtype(x))

    def affine(self, x: Value, factor: Operand, offset: Operand = 0) -> Value:
        for op_type, operand, neutral in (("Mul", factor, 1), ("Add", offset, 0)):
            operand = self.cast(operand, self.dtype(x))
            if self.rank(operand) or self.known(operand) != neutral:
                x = self(op_type, x, operand)
        return x


def _rest(own: Sequence[Size], wanted: Sequence[Size]) -> Size:
    """The size for which -1 stands."""
    others = [size for size in wanted if size != -1]
    have, taken = (math.prod(size for size in sizes if isinstance(size, int)) for sizes in (own, others))
    free, used = (Counter(size for size in sizes if not isinstance(size, int)) for sizes in (own, others))
    if used - free or not taken or have % taken:
        return None
    left = list((free - used).elements())
    return have // taken if not left else left[0] if len(left) == 1 and have == taken else None
