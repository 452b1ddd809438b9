"""Operators on sequences, which work on their padded form."""

import math

from onnx_ir import Value

from distinfer.models.paddle.lowering import Op, Results, lowering
from distinfer.models.paddle.sequences import Sequences, offsets_from
from distinfer.models.paddle.source import Unusable
from distinfer.models.paddle.writer import END, Writer


@lowering("sequence_pool")
def sequence_pool(g: Writer, op: Op) -> Value:
    x, kind = op.input(), op.choice("pooltype", "AVERAGE", "SUM", "SQRT", "MAX", "FIRST", "LAST")
    sequences = Sequences.of(g, x)
    lengths = g.unsqueeze(sequences.lengths, *range(1, g.rank(x)))
    if kind == "MAX":
        pooled = g.reduce("ReduceMax", sequences.pad(x, -math.inf), 1)
    elif kind in ("FIRST", "LAST"):
        places = g("Mul", g("Sub", g.unsqueeze(sequences.lengths, 1), 1), int(kind == "LAST"))
        pooled = g("GatherND", sequences.pad(x), places, batch_dims=1)
    else:
        pooled, counts = g.reduce("ReduceSum", sequences.pad(x), 1), g.cast(lengths, g.dtype(x))
        pooled = pooled if kind == "SUM" else g("Div", pooled, g("Sqrt", counts) if kind == "SQRT" else counts)
    return g("Where", g("Equal", lengths, 0), op.real("pad_value", 0), pooled)


@lowering("sequence_softmax")
def sequence_softmax(g: Writer, op: Op) -> Value:
    sequences = Sequences.of(g, x := op.input())
    return sequences.pack(g("Softmax", sequences.pad(x, -math.inf), axis=1), like=x)


@lowering("sequence_reverse", "X -> Y")
def sequence_reverse(g: Writer, op: Op) -> Value:
    sequences = Sequences.of(g, x := op.input())
    turned = g("ReverseSequence", sequences.pad(x), sequences.lengths, batch_axis=0, time_axis=1)
    return sequences.pack(turned, like=x)


@lowering("sequence_conv")
def sequence_conv(g: Writer, op: Op) -> Value:
    op.choice("paddingTrainable", False)
    op.choice("contextStride", 1)
    sequences, weights = Sequences.of(g, x := op.input()), op.input("Filter")
    width, start = op.integer("contextLength"), op.integer("contextStart", 0)
    kernel = g.transpose(g.reshape(weights, width, -1, g.size(weights, 1)), 2, 1, 0)
    padded = g("Pad", g.transpose(sequences.pad(x), 0, 2, 1), [0, 0, max(-start, 0), 0, 0, max(start + width - 1, 0)])
    result = g.slice(g("Conv", padded, kernel), 2, max(start, 0), END)
    return sequences.pack(g.transpose(result, 0, 2, 1), like=x)


@lowering("sequence_pad", "X PadValue -> Out Length")
def sequence_pad(g: Writer, op: Op) -> Results:
    steps = op.integer("padded_length", -1)
    sequences = Sequences.of(g, op.input(), None if steps == -1 else steps)
    return sequences.pad(op.input(), op.input("PadValue")), sequences.lengths


@lowering("sequence_unpad")
def sequence_unpad(g: Writer, op: Op) -> Value:
    x = op.input()
    return Sequences(g, offsets_from(g, op.input("Length"))).pack(x if g.rank(x) > 2 else g.unsqueeze(x, 2))


@lowering("sequence_expand sequence_expand_as", "X Y -> Out")
def sequence_expand(g: Writer, op: Op) -> Value:
    """Repeats each row of X for every step of that sequence of Y."""
    op.choice("ref_level", -1, 0)
    x, sequences = op.input(), Sequences.of(g, op.input("Y"))
    if x in g.offsets and op.type == "sequence_expand":
        raise Unusable("repeating whole sequences is not supported")
    return g.shaped(g("Gather", x, sequences.owners()), [g.sizes(op.input("Y"))[0], *g.sizes(x)[1:]])


@lowering("lod_reset", "X Y -> Out")
def lod_reset(g: Writer, op: Op) -> Value:
    op.choice("append", False)
    other, written, result = op.optional("Y"), op.vector("target_lod", []), g.copy(op.input())
    g.offsets[result] = g.offsets.get(other) or g.vector(other) if other else written
    return result
