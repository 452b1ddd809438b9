"""The best sequence of tags under a conditional random field."""

from collections.abc import Callable
from typing import Any

from onnx_ir import DataType, Value

from distinfer.models.paddle.emitter import Kind
from distinfer.models.paddle.lowering import Op, Results, lowering
from distinfer.models.paddle.sequences import Sequences, offsets_from
from distinfer.models.paddle.writer import END, Writer


@lowering("crf_decoding", "Emission Transition Label Length -> ViterbiPath")
def crf_decoding(g: Writer, op: Op) -> Value:
    """The table's rows are the scores for starting, for ending, and from each tag to the next."""
    scores, table, lengths = op.input("Emission"), op.input("Transition"), op.optional("Length")
    sequences = Sequences(g, offsets_from(g, lengths), g.size(scores, 1)) if lengths else Sequences.of(g, scores)
    ends, moves = [g("Gather", table, row) for row in (0, 1)], g.slice(table, 0, 2, END)
    path, _ = _viterbi(g, sequences, scores if lengths else sequences.pad(scores), moves, *ends)
    path = path if lengths else sequences.pack(g.unsqueeze(path, 2), like=scores)
    if labels := op.optional("Label"):
        agrees = g("Equal", path, g.reshape(labels, g.shape(path)))
        return g.cast(g("And", agrees, sequences.real) if lengths else agrees, DataType.INT64)
    return path


@lowering("viterbi_decode", "Input Transition Length -> Scores Path")
def viterbi_decode(g: Writer, op: Op) -> Results:
    """The last two tags may stand for the end and the start."""
    scores, moves = op.input("Input"), op.input("Transition")
    sequences = Sequences(g, offsets_from(g, op.input("Length")), g.size(scores, 1))
    ends = [g.affine(g("Gather", moves, row), int(op.flag("include_bos_eos_tag", True))) for row in (-1, -2)]
    path, totals = _viterbi(g, sequences, scores, moves, *ends)
    return totals, g.slice(path, 1, 0, sequences.longest)


def _viterbi(
    g: Writer, sequences: Sequences, scores: Value, moves: Value, start: Value, end: Value
) -> tuple[Value, Value]:
    """Each padded sequence's best path, with zeros behind it, and its score."""
    is_last = g("Equal", g.unsqueeze(sequences.steps, 1), g("Sub", sequences.lengths, 1))

    # After a sequence's last step every move is to its end, so the way back may start from any tag.
    def forward(best: Value, step: Value, ends_here: Value) -> list[Value]:
        allowed = g("Where", g.unsqueeze(ends_here, 1, 2), g.unsqueeze(end, 1), moves)
        onward = g("Add", g.unsqueeze(g("Add", best, step), 2), allowed)
        best = g.reduce("ReduceMax", onward, 1)
        return [best, g("ArgMax", onward, axis=1, keepdims=0), g("Where", ends_here, g("Gather", best, 0, axis=1), 0)]

    def back(tags: Value, origins: Value) -> list[Value]:
        return [g("GatherElements", origins, tags, axis=1)] * 2

    rows = g.size(scores, 0)
    origins, totals = _scan(g, forward, g.expand(start, rows, 1), g.transpose(scores, 1, 0, 2), is_last)
    (tags,) = _scan(g, back, g.expand(0, rows, 1), origins, reverse=True)
    return g("Where", sequences.real, g.transpose(g.squeeze(tags, 2), 1, 0), 0), g.reduce("ReduceSum", totals, 0)


def _scan(
    g: Writer, step: Callable[..., list[Value]], state: Value, *series: Value, reverse: bool = False
) -> list[Value]:
    """Stacks what `step` gives, after its new state, for each entry along the series' first axis."""
    with g.inside(body := g.subgraph()):
        entries = [Kind(g.dtype(values), g.sizes(values)[1:]) for values in series]
        body.outputs.extend(map(g.copy, step(*map(g.input, [g.kind(state), *entries]))))
    stacked = [Kind(g.dtype(value), (g.sizes(series[0])[0], *g.sizes(value))) for value in body.outputs[1:]]
    settings: dict[str, Any] = {
        "body": body,
        "num_scan_inputs": len(series),
        "scan_input_directions": [int(reverse)] * len(series),
        "scan_output_directions": [int(reverse)] * len(stacked),
    }
    return list(g.node("Scan", [state, *series], [g.kind(state), *stacked], **settings)[1:])
