"""The part of a program between some tensors and some others."""

from collections.abc import Collection, Iterable, Sequence

import onnx_ir as ir

from distinfer.analysis.simplify import remove_unused
from distinfer.analysis.widening import widen
from distinfer.errors import Refused, listing, suggest
from distinfer.program.graph import Program, name_of, values_by_name


def require_known(names: Iterable[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            raise Refused(f"the model has no tensor '{name}'; {suggest(str(name), known)}")


def cut(program: Program, given: Sequence[str], wanted: Sequence[str]) -> Program:
    """Its inputs are those of `given` that it needs."""
    part = program.clone()
    widen(part)
    graph, values = part.graph, values_by_name(part)
    require_known((*given, *wanted), values)
    for value in (values[name] for name in given if not values[name].is_graph_input()):
        if value.dtype is None:
            raise Refused(f"the type of '{value.name}' is not known, so it cannot be an input")
        graph.inputs.append(entry := ir.Value(name=value.name, type=value.type, shape=value.shape))
        value.replace_all_uses_with(entry, replace_graph_outputs=True)
        value.name = f"{value.name}/unused"
    graph.outputs[:] = [values[name] for name in wanted]
    remove_unused(part)
    graph.inputs[:] = [value for value in graph.inputs if value.uses() or value.is_graph_output()]
    if absent := [name_of(value) for value in graph.inputs if value.name not in given]:
        raise Refused(f"{listing(wanted, 3)} cannot be computed without {listing(absent)}")
    return part


def with_every_output(program: Program) -> Program:
    whole = program.clone()
    whole.graph.outputs[:] = [value for node in whole.graph for value in node.outputs if value.name]
    return whole
