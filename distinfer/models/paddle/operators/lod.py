"""Operators on sequences, which work on their padded form."""

import math
from collections.abc import Callable
from typing import Any

from onnx_ir import DataType, Value

from distinfer.models.paddle.emitter import Kind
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


@lowering("crf_decoding", "Emission Transition Label Length -> ViterbiPath")
def crf_decoding(g: Writer, op: Op) -> Value:
    """Viterbi's algorithm. The table's rows are the scores for starting, for ending, and from each tag to the next."""
    scores, table, lengths = op.input("Emission"), op.input("Transition"), op.optional("Length")
    sequences = Sequences(g, offsets_from(g, lengths), g.size(scores, 1)) if lengths else Sequences.of(g, scores)
    padded = scores if lengths else sequences.pad(scores)
    is_last = g("Equal", g.unsqueeze(sequences.steps, 1), g("Sub", sequences.lengths, 1))
    start, end, moves = g("Gather", table, 0), g.unsqueeze(g("Gather", table, 1), 1), g.slice(table, 0, 2, END)

    # After a sequence's last step every move is to its end, so the way back may start from any tag.
    def forward(best: Value, step: Value, ends_here: Value) -> tuple[Value, Value]:
        onward = g("Add", g.unsqueeze(g("Add", best, step), 2), g("Where", g.unsqueeze(ends_here, 1, 2), end, moves))
        return g.reduce("ReduceMax", onward, 1), g("ArgMax", onward, axis=1, keepdims=0)

    def back(tags: Value, origins: Value) -> tuple[Value, Value]:
        earlier = g("GatherElements", origins, tags, axis=1)
        return earlier, earlier

    rows = g.size(padded, 0)
    origins = _scan(g, forward, g.expand(start, rows, 1), g.transpose(padded, 1, 0, 2), is_last)
    path = g.transpose(_scan(g, back, g.expand(0, rows, 1), origins, reverse=True), 1, 0, 2)
    path = g("Where", sequences.real, g.squeeze(path, 2), 0) if lengths else sequences.pack(path, like=scores)
    if labels := op.optional("Label"):
        agrees = g("Equal", path, g.reshape(labels, g.shape(path)))
        return g.cast(g("And", agrees, sequences.real) if lengths else agrees, DataType.INT64)
    return path


def _scan(
    g: Writer, step: Callable[..., tuple[Value, Value]], state: Value, *series: Value, reverse: bool = False
) -> Value:
    """Stacks what `step` gives, beside its new state, for each entry along the series' first axis."""
    with g.inside(body := g.subgraph()):
        entries = [Kind(g.dtype(values), g.sizes(values)[1:]) for values in series]
        body.outputs.extend(map(g.copy, step(*map(g.input, [g.kind(state), *entries]))))
    stacked = Kind(g.dtype(body.outputs[1]), (g.sizes(series[0])[0], *g.sizes(body.outputs[1])))
    directions = {"scan_input_directions": [int(reverse)] * len(series), "scan_output_directions": [int(reverse)]}
    settings: dict[str, Any] = {"body": body, "num_scan_inputs": len(series), **directions}
    return g.node("Scan", [state, *series], [g.kind(state), stacked], **settings)[1]
