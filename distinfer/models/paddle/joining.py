"""Makes one tensor of those that a variable holds on different paths through a branch or loop."""

from collections.abc import Callable, Mapping, Sequence

import onnx_ir as ir
from onnx_ir import DataType, Value

from distinfer.models.paddle.emitter import Kind
from distinfer.models.paddle.source import Unusable
from distinfer.models.paddle.writer import Writer


def empty_array(g: Writer, dtype: DataType) -> Value:
    return g.node("SequenceEmpty", [], [Kind(dtype, None, is_array=True)], dtype=int(dtype))[0]


def placeholder(g: Writer, kind: Kind) -> Value:
    """For a path on which the variable has no value yet."""
    if kind.is_array:
        return empty_array(g, kind.dtype)
    return g.expand(g.constant(0, kind.dtype), *(size if isinstance(size, int) else 0 for size in kind.sizes or ()))


def alike(first: Kind, second: Kind) -> bool:
    """Whether ONNX lets one tensor be either. An array that is still empty has no rank."""
    same_rank = first.sizes is None or second.sizes is None or len(first.sizes) == len(second.sizes)
    return (first.dtype, first.is_array) == (second.dtype, second.is_array) and same_rank


def either(first: Kind, second: Kind) -> Kind:
    if not alike(first, second):
        raise Unusable("a variable or an array holds tensors of different types or ranks")
    if first.sizes is None or second.sizes is None:
        return second if first.sizes is None else first
    sizes = tuple(a if a == b else None for a, b in zip(first.sizes, second.sizes, strict=True))
    return Kind(first.dtype, sizes, first.is_array)


def conformed(g: Writer, value: Value | None, kind: Kind) -> Value:
    """Exporters put a number of any type where a variable is not yet defined, and mix scalars with vectors of one."""
    if value is not None and alike(g.kind(value), kind):
        return value
    if value is None or kind.is_array or g.kind(value).is_array:
        return placeholder(g, kind)
    extra = g.rank(value) - len(kind.sizes or ())
    if extra and g.count(value) != 1:
        raise Unusable(f"'{value.name}' has a different rank on another path through a loop or branch")
    return g.cast(g.squeeze(g.unsqueeze(value, *range(-extra)), *range(extra)), kind.dtype)


def branch(g: Writer, condition: Value, *paths: Callable[[], Mapping[str, Value]]) -> dict[str, Value]:
    """An If, from what the path for true and the path for false give by name."""
    graphs, results = [g.subgraph() for _ in paths], []
    for graph, path in zip(graphs, paths, strict=True):
        with g.inside(graph):
            results.append(path())
    names, kinds = list({**results[0], **results[1]}), []
    for name in names:
        model = max((result[name] for result in results if name in result), key=lambda value: _realness(g, value))
        for graph, result in zip(graphs, results, strict=True):
            with g.inside(graph):
                graph.outputs.append(g.copy(conformed(g, result.get(name), g.kind(model))))
        kinds.append(either(*(g.kind(graph.outputs[-1]) for graph in graphs)))
    if not names:
        discard(graphs)
        return {}
    return dict(zip(names, g.node("If", [condition], kinds, then_branch=graphs[0], else_branch=graphs[1]), strict=True))


def _realness(g: Writer, value: Value) -> tuple[bool, ...]:
    """A stand-in for an undefined variable is an empty array or a constant number."""
    return g.kind(value).sizes is not None, g.known(value) is None, g.count(value) != 1


def discard(graphs: Sequence[ir.Graph]) -> None:
    """So that the outer tensors that they read do not count as used."""
    for node in (node for graph in graphs for node in graph.all_nodes()):
        node.resize_inputs(0)
