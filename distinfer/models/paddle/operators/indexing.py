"""Reads and writes at positions that a tensor gives."""

import functools

from onnx_ir import DataType, Value

from distinfer.models.paddle.lowering import Op, lowering
from distinfer.models.paddle.source import Unusable
from distinfer.models.paddle.writer import Writer

_REDUCTIONS = {"assign": "none", "add": "add", "mul": "mul", "multiply": "mul", "amax": "max", "amin": "min"}


def _positions(g: Writer, index: Value) -> Value:
    """Paddle also takes a vector as a column."""
    return g.squeeze(index, 1) if g.rank(index) == 2 else index


@lowering("gather", "X Index Axis -> Out", inert="overwrite")
def gather(g: Writer, op: Op) -> Value:
    return g("Gather", op.input(), _positions(g, op.input("Index")), axis=op.integer("Axis axis", 0))


@lowering("index_select", "X Index -> Out")
def index_select(g: Writer, op: Op) -> Value:
    return g("Gather", op.input(), g.reshape(op.input("Index"), -1), axis=op.integer("dim axis", 0))


@lowering("gather_nd", "X Index -> Out")
def gather_nd(g: Writer, op: Op) -> Value:
    x, index = op.input(), g.cast(op.input("Index"), DataType.INT64)
    return g.shaped(g("GatherND", x, index), [*g.sizes(index)[:-1], *g.sizes(x)[g.fixed_size(index, -1) :]])


@lowering("take_along_axis", "Input Index -> Result")
def take_along_axis(g: Writer, op: Op) -> Value:
    return g("GatherElements", op.input("Input"), op.input("Index"), axis=op.integer("Axis axis"))


@lowering("index_sample", "X Index -> Out")
def index_sample(g: Writer, op: Op) -> Value:
    return g("GatherElements", op.input(), op.input("Index"), axis=1)


@lowering("put_along_axis", "Input Index Value -> Result")
def put_along_axis(g: Writer, op: Op) -> Value:
    op.choice("Include_self include_self", True)
    operands, reduction = map(op.input, ("Input", "Index", "Value")), op.choice("Reduce reduce", *_REDUCTIONS)
    return g("ScatterElements", *operands, axis=op.integer("Axis axis"), reduction=_REDUCTIONS[reduction])


@lowering("scatter", "X Ids Updates -> Out")
def scatter(g: Writer, op: Op) -> Value:
    """Without `overwrite`, a row becomes the sum of its updates."""
    rows, updates = g.unsqueeze(g.cast(_positions(g, op.input("Ids")), DataType.INT64), -1), op.input("Updates")
    if op.flag("overwrite", True):
        return g("ScatterND", op.input(), rows, updates)
    cleared = g("ScatterND", op.input(), rows, g.expand(g.constant(0, g.dtype(updates)), g.shape(updates)))
    return g("ScatterND", cleared, rows, updates, reduction="add")


@lowering("scatter_nd_add", "X Index Updates -> Out")
def scatter_nd_add(g: Writer, op: Op) -> Value:
    return g("ScatterND", op.input(), g.cast(op.input("Index"), DataType.INT64), op.input("Updates"), reduction="add")


@lowering("index_put", "x indices value -> out")
def index_put(g: Writer, op: Op) -> Value:
    x, indices = op.input("x"), op.inputs("indices")
    if len(indices) == 1 and g.dtype(indices[0]) == DataType.BOOL:
        places = g.nonzero(indices[0])
    elif DataType.BOOL in map(g.dtype, indices):
        raise Unusable("a mask among several indices is not supported")
    else:
        indices = [g.cast(index, DataType.INT64) for index in indices]
        shape = g.shape(functools.reduce(functools.partial(g, "Add"), indices))
        places = g.stack([g.expand(index, shape) for index in indices], -1)
    updates = g.expand(op.input("value"), g.shape(places, 0, -1), g.shape(x, g.fixed_size(places, -1)))
    return g("ScatterND", x, places, updates, reduction="add" if op.flag("accumulate") else "none")


@lowering("where_index nonzero", "Condition -> Out")
def nonzero(g: Writer, op: Op) -> Value:
    return g.nonzero(op.input("Condition"))


@lowering("masked_select", "X Mask -> Y")
def masked_select(g: Writer, op: Op) -> Value:
    mask = g.expand(op.input("Mask"), g.shape(op.input()))
    return g("GatherND", g.expand(op.input(), g.shape(mask)), g.nonzero(mask))


# An id outside the depth gives zeros, where Paddle either does that or fails.
@lowering("one_hot one_hot_v2", "X depth_tensor -> Out", inert="allow_out_of_range")
def one_hot(g: Writer, op: Op) -> Value:
    ids = g.cast(op.input() if op.type == "one_hot" else g.unsqueeze(op.input(), -1), DataType.INT64)
    classes = g.arange(op.scalar("depth_tensor depth", DataType.INT64))
    return g.cast(g("Equal", ids, classes), op.dtype("dtype", DataType.FLOAT))
