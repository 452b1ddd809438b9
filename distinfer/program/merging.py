"""Joins the programs of several ranks into one plain program, in which each collective is ordinary arithmetic.

That one runs anywhere, so it gives the ranks' types, shapes and reference values without a communicator.
"""

import functools
from collections.abc import Sequence

import onnx_ir as ir

from distinfer.errors import Refused
from distinfer.program.collectives import DOMAIN, REDUCTIONS, collective_of, meetings
from distinfer.program.graph import Builder, Program, name_of, spec_of, values_by_name
from distinfer.program.rings import Rings


def merged_name(rank: int, name: str) -> str:
    return f"rank_{rank}/{name}"


def merge(programs: Sequence[Program], rings: Rings) -> Program:
    """Inputs are shared by name. An output comes from the first rank that has it. All else gets its `merged_name`."""
    copies = [program.clone() for program in programs]
    exchanges = [[(node, collective_of(node)) for node in meeting.values()] for meeting in meetings(copies, rings)]
    opsets = {name: version for copy in copies for name, version in copy.opset_imports.items() if name != DOMAIN}
    if any(copy.opset_imports[""] != opsets[""] for copy in copies):
        raise Refused("the ranks' programs have different opsets", ("model",))
    graph = ir.Graph([], [], nodes=[], opset_imports=opsets, name="graph")
    outputs: dict[str, ir.Value] = {}
    for rank, copy in enumerate(copies):
        outputs = outputs | {name: value for name, value in _move(copy, rank, graph).items() if name not in outputs}

    if both := sorted(outputs.keys() & {value.name for value in graph.inputs}):
        raise Refused(f"'{both[0]}' is one rank's output and another's input; pass it with Send and Recv", ("model",))

    whole = ir.Model(graph, ir_version=max(copy.ir_version for copy in copies))
    build = Builder(whole, "merge")
    for exchange in exchanges:
        nodes, step = [node for node, _ in exchange], exchange[0][1]
        given = [value for node in nodes for value in node.inputs if value is not None]
        receivers = [node for node, own in exchange if own.outputs]
        if step.kind == "all_gather":
            results = [build("Concat", *given, axis=step.axis)] * len(nodes)
        elif step.kind in ("send", "broadcast"):
            results = [given[0 if step.kind == "send" else step.peer]] * len(receivers)
        else:
            results = [functools.reduce(functools.partial(build, REDUCTIONS[step.op]), given)] * len(nodes)
        if step.kind == "reduce_scatter":
            count = {"num_outputs": len(nodes)} if build.opset >= 18 else {}
            results = list(build.node("Split", results[0], outputs=len(nodes), axis=step.axis, **count).outputs)  # type: ignore[arg-type]
        for node, result in zip(receivers, results, strict=True):
            # In place, so that the node's output keeps its name and its readers.
            node.domain, node.op_type = "", "Identity"
            node.attributes.clear()
            node.resize_inputs(1)
            node.replace_input_with(0, result)
        graph.remove([node for node in nodes if node not in receivers], safe=True)
    for name, value in outputs.items():
        (result := build("Identity", value)).name = name
        graph.outputs.append(result)
    graph.sort()
    return whole


def _move(program: Program, rank: int, target: ir.Graph) -> dict[str, ir.Value]:
    """Returns the program's outputs, by the names that they had."""
    source, shared = program.graph, {name_of(value): value for value in target.inputs}
    inputs, weights, nodes = list(source.inputs), list(source.initializers.values()), list(source)
    outputs = {name_of(value): value for value in source.outputs if not value.is_graph_input()}
    own = [value for value in values_by_name(program).values() if not value.is_graph_input()]
    source.inputs.clear()
    source.outputs.clear()
    source.initializers.clear()
    source.remove(nodes)
    everything: list[ir.Value | ir.Node] = [*own, *nodes]
    for named in everything:
        named.name = merged_name(rank, name_of(named))
    for value in inputs:
        first = shared.setdefault(name_of(value), value)
        if first is value:
            target.inputs.append(value)
        elif spec_of(first) != spec_of(value):
            kinds = f"{spec_of(value)} in rank {rank}, but {spec_of(first)} in an earlier one"
            raise Refused(f"the input '{value.name}' is {kinds}", ("model",))
        else:
            value.replace_all_uses_with(first)
    for weight in weights:
        target.register_initializer(weight)
    target.extend(nodes)
    return outputs
