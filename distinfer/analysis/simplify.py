"""Removes work that does not depend on the rows, or that no fetch needs."""

import logging

import onnx_ir as ir
from onnx_ir.passes import common

from distinfer.program.collectives import is_collective
from distinfer.program.graph import Builder, Program, name_of, reads, subgraphs


def simplify(program: Program) -> int:
    """Returns how many nodes went.

    onnxscript's full optimiser is left out: it hides LayerNorm from ONNX Runtime's own fusion.
    """
    before = len(program.graph)
    remove_unused(program)
    common.IdentityEliminationPass()(program)
    if any(all(value.const_value is not None for value in reads(node)) for node in program.graph):
        from onnxscript import optimizer  # slow to import, and most small models have nothing to fold

        logging.getLogger("onnxscript.optimizer").setLevel(logging.ERROR)  # it warns of each node that it leaves
        optimizer.fold_constants_ir(program, should_fold=_may_fold)
    ir.passes.Sequential(
        common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        common.CommonSubexpressionEliminationPass(),
        common.OutputFixPass(),
        common.ClearMetadataAndDocStringPass(),
        common.NameFixPass(),
    )(program)
    remove_unused(program)
    return before - len(program.graph)


def remove_unused(program: Program) -> int:
    """Returns how many nodes went.

    onnx-ir's pass would drop a collective that the other ranks wait for, and keep what only a removed branch reads.
    """
    graph, before = program.graph, len(program.graph)
    needed = set(graph.outputs)
    for node in reversed(graph):
        if is_collective(node) or not needed.isdisjoint(node.outputs):
            needed.update(reads(node))
            continue
        for inner in (inner for body in subgraphs(node) for inner in body.all_nodes()):
            inner.resize_inputs(0)
        graph.remove(node, safe=True)
    for weight in [weight for weight in graph.initializers.values() if weight not in needed]:
        del graph.initializers[name_of(weight)]
    return before - len(graph)


def place_weights(program: Program) -> int:
    """Puts work on weights alone, such as dequantising, just before its first reader, so that no cut parts them.

    A weight that is an output or goes to another rank gets a node, since only nodes are in partitions.
    """
    graph, build = program.graph, Builder(program, "weight")
    for node in filter(is_collective, list(graph)):
        if node.inputs and (value := node.inputs[0]) is not None and value.is_initializer():
            node.replace_input_with(0, build("Identity", value))
    for position, value in enumerate(graph.outputs):
        if value.is_initializer():
            graph.outputs[position] = result = build("Identity", value)
            name, value.name = value.name, build.fresh_name("constant")
            result.name, result.type, result.shape = name, value.type, value.shape
    graph.sort()

    constant: set[ir.Node] = set()
    for node in graph:
        if not is_collective(node) and all(v.is_initializer() or v.producer() in constant for v in reads(node)):
            constant.add(node)
    order: dict[ir.Node, None] = {}

    def place(node: ir.Node) -> None:
        for maker in (value.producer() for value in reads(node)):
            if maker is not None and maker not in order:
                place(maker)
        order[node] = None

    for node in sorted(graph, key=constant.__contains__):
        place(node)
    graph.remove(list(graph))
    graph.extend(order)
    return len(constant)


def _may_fold(node: ir.Node) -> bool | None:
    # Folding these would turn a quantised model back into a float one.
    return False if node.op_type in ("DequantizeLinear", "QuantizeLinear") else None
