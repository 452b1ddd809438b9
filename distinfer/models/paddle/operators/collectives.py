"""Paddle's collective operators, as ours."""

import math
from collections.abc import Sequence
from typing import Any

from onnx_ir import DataType, Value

from distinfer.models.paddle.emitter import Kind, Size
from distinfer.models.paddle.lowering import Op, Results, lowering
from distinfer.models.paddle.source import declared_shape
from distinfer.models.paddle.writer import Writer
from distinfer.program.collectives import ALL_REDUCE, DOMAIN

_REDUCTIONS = ("sum", "max", "min", "prod")  # in the order of the PIR form's numbers


def _exchange(g: Writer, op: Op, op_type: str, x: Value, sizes: Sequence[Size], /, **settings: Any) -> Value:
    return g.node(op_type, [x], [Kind(g.dtype(x), tuple(sizes))], DOMAIN, ring=op.integer("ring_id", 0), **settings)[0]


def _resized(g: Writer, x: Value, axis: int, factor: float) -> list[Size]:
    sizes = list(g.sizes(x))
    sizes[axis] = round(size * factor) if isinstance(size := sizes[axis], int) else None
    return sizes


def _part(g: Writer, x: Value, axis: int, number: int, count: int) -> Value:
    width = g("Div", g.size(x, axis), count)
    return g.slice(x, axis, g("Mul", width, number), g("Mul", width, number + 1))


@lowering(" ".join(["all_reduce mp_allreduce_sum", *(f"c_allreduce_{name}" for name in _REDUCTIONS)]))
def all_reduce(g: Writer, op: Op) -> Value:
    numbered = _REDUCTIONS[op.choice("reduce_type", *range(len(_REDUCTIONS)))]
    reduction = numbered if op.type == "all_reduce" else op.type.rpartition("_")[2]
    return _exchange(g, op, ALL_REDUCE, op.input(), g.sizes(op.input()), op=reduction)


@lowering("c_identity c_sync_comm_stream c_wait_comm c_wait_compute", inert="ring_id")
def identity(g: Writer, op: Op) -> list[Value]:
    return op.inputs()


@lowering("c_allgather all_gather c_concat", inert="rank")
def all_gather(g: Writer, op: Op) -> Value:
    x, axis = op.input(), -1 if op.type == "c_concat" else 0
    return _exchange(g, op, "AllGather", x, _resized(g, x, axis, op.integer("nranks")), axis=g.axis(x, axis))


@lowering("c_reducescatter reduce_scatter")
def reduce_scatter(g: Writer, op: Op) -> Value:
    return _exchange(g, op, "ReduceScatter", op.input(), _resized(g, op.input(), 0, 1 / op.integer("nranks")))


@lowering("c_broadcast broadcast")
def broadcast(g: Writer, op: Op) -> Value:
    return _exchange(g, op, "Broadcast", op.input(), g.sizes(op.input()), root=op.integer("root", 0))


@lowering("c_split", inert="ring_id")
def own_part(g: Writer, op: Op) -> Value:
    return _part(g, op.input(), -1, op.integer("rank", 0), op.integer("nranks", 1))


@lowering("c_embedding", "W Ids -> Out", inert="vocab_size")
def embedding_shard(g: Writer, op: Op) -> Value:
    """Gives zeros for the ids that other ranks hold."""
    table, ids = op.input("W"), g.cast(op.input("Ids"), DataType.INT64)
    own = g("Sub", ids, op.integer("start_index", 0))
    nearest = g("Clip", own, 0, g.fixed_size(table, 0) - 1)
    return g("Where", g.unsqueeze(g("Equal", own, nearest), -1), g("Gather", table, nearest), 0)


# The shape always travels with the values.
@lowering("send_v2 partial_send", "X ->", inert="dynamic_shape")
def send(g: Writer, op: Op) -> Results:
    x = op.input()
    if op.type == "partial_send":
        x = _part(g, g.reshape(x, -1), 0, op.integer("id", 0), op.integer("num", 1))
    g.node("Send", [x], [], DOMAIN, ring=op.integer("ring_id", 0), peer=op.integer("peer", 0))
    return ()


def _received(g: Writer, op: Op, sizes: Sequence[Size]) -> Value:
    kind = Kind(op.dtype("dtype", DataType.FLOAT), tuple(sizes))
    return g.node("Recv", [], [kind], DOMAIN, ring=op.integer("ring_id", 0), peer=op.integer("peer", 0))[0]


@lowering("recv_v2", "-> Out")
def receive(g: Writer, op: Op) -> Value:
    """The first axis stays free, so that the sending rank's input alone decides the batch."""
    sizes = declared_shape(op.numbers("out_shape", [])) or op.scope.source.variables[op.outputs["Out"][0]].shape
    fixed = 0 if op.flag("dynamic_shape") else len(sizes)
    return _received(g, op, [size if 0 < axis < fixed else None for axis, size in enumerate(sizes)])


@lowering("partial_recv", "-> Out")
def receive_part(g: Writer, op: Op) -> Value:
    """The other parts are zeros until a partial_allgather fills them."""
    shape, number, count = op.numbers("out_shape"), op.integer("id", 0), op.integer("num", 1)
    width = math.prod(shape) // count
    return g.reshape(g("Pad", _received(g, op, [width]), [number * width, (count - number - 1) * width]), shape)


@lowering("partial_allgather")
def gather_parts(g: Writer, op: Op) -> Value:
    flat = g.reshape(op.input(), -1)
    own = _part(g, flat, 0, op.integer("rank"), op.integer("nranks"))
    return g.reshape(_exchange(g, op, "AllGather", own, g.sizes(flat), axis=0), g.shape(op.input()))
