"""Loops and branches."""

import functools
from collections.abc import Sequence

from onnx_ir import DataType, Value

from distinfer.models.paddle.emitter import Kind
from distinfer.models.paddle.joining import alike, branch, conformed, discard, either
from distinfer.models.paddle.lowering import Op, Results, lowering
from distinfer.models.paddle.scope import read_before_written
from distinfer.models.paddle.source import Operation, Unusable
from distinfer.models.paddle.writer import Writer

_MOST_TRIES = 6  # for the kinds of a loop's variables to settle


def _truth(g: Writer, condition: Value) -> Value:
    return g.cast(g.scalar(condition), DataType.BOOL)


@lowering("conditional_block", "Cond ->")
def conditional(g: Writer, op: Op) -> Results:
    """Has a block for true, and in the PIR form one for false."""
    op.choice("is_scalar_condition", True)
    scope, condition, blocks = op.scope, _truth(g, op.input("Cond")), [*op.blocks, []][:2]
    if (known := g.known(condition)) is not None:
        scope.run(blocks[0 if known else 1])
        return ()
    names = scope.lasting([operation for block in blocks for operation in block])

    def after(block: Sequence[Operation]) -> dict[str, Value]:
        (inner := scope.nested()).run(block)
        return {name: value for name in names if (value := inner.find(name))}

    for name, value in branch(g, condition, *(functools.partial(after, block) for block in blocks)).items():
        scope.write(name, value)
    return ()


@lowering("select_input", "Mask X -> Out")
def select_input(g: Writer, op: Op) -> Value:
    condition, (if_false, if_true) = _truth(g, op.input("Mask")), op.variables("X")
    if (known := g.known(condition)) is not None:
        return op.scope.read(if_true if known else if_false)
    first, second = op.scope.read(if_true), op.scope.read(if_false)
    if g.kind(first) == g.kind(second) and g.count(first) == 1 and not g.kind(first).is_array:
        return g.choose(condition, first, second)
    return branch(g, condition, lambda: {"": first}, lambda: {"": second})[""]


@lowering("while", "Condition ->")
def loop(g: Writer, op: Op) -> Results:
    """The body is lowered again until its variables leave it as the kinds of tensor that they entered as."""
    scope, (block,), (condition,) = op.scope, op.blocks, op.variables("Condition")
    names, early = scope.lasting(block), read_before_written(block)
    starts = {name: value for name in names if (value := scope.find(name))}
    kinds = {name: g.kind(value) for name, value in starts.items()}
    for _ in range(_MOST_TRIES):
        inner = scope.nested()
        with g.inside(body := g.subgraph()):
            for dtype in (DataType.INT64, DataType.BOOL):  # the iteration's number, and the condition
                g.input(Kind(dtype, ()))
            inner.values.update({name: g.input(kind) for name, kind in kinds.items()})
            inner.run(block)
            ends = {name: value for name in names if (value := inner.find(name))}
            carried = [ends[name] for name in kinds]
            body.outputs.extend(map(g.copy, [_truth(g, inner.read(condition)), *carried]))
        entered = dict(kinds)
        for name, end in ends.items():
            if name not in kinds or not alike(kinds[name], g.kind(end)):
                starts[name] = conformed(g, starts.get(name) if name in early else None, g.kind(end))
                kinds[name] = g.kind(starts[name])
            kinds[name] = either(kinds[name], g.kind(end))
        if kinds == entered:
            operands = [None, _truth(g, scope.read(condition)), *starts.values()]
            for name, value in zip(kinds, g.node("Loop", operands, list(kinds.values()), body=body), strict=True):
                scope.write(name, value)
            return ()
        discard([body])
    raise Unusable("the types or ranks of its variables change from one iteration to the next")


@lowering("assert", "Cond Data ->", inert="Data summarize")
def require(g: Writer, op: Op) -> Results:
    """ONNX has no assertion, so only one that is seen to hold at import can be honoured."""
    if not g.known(_truth(g, op.input("Cond"))):
        raise Unusable("its condition is false, or is only known at run time")
    return ()
