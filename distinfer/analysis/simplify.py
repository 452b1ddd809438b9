"""Removes work that does not depend on the rows, or that no fetch needs."""

import onnx_ir as ir
from onnx_ir.passes import common

from distinfer.program.collectives import is_collective
from distinfer.program.graph import Program, name_of, reads, subgraphs


def simplify(program: Program) -> int:
    """Returns how many nodes went.

    onnxscript's full optimiser is left out: it hides LayerNorm from ONNX Runtime's own fusion.
    """
    before = len(program.graph)
    remove_unused(program)
    common.IdentityEliminationPass()(program)
    if any(all(value.const_value is not None for value in reads(node)) for node in program.graph):
        from onnxscript import optimizer  # slow to import, and most small models have nothing to fold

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


def _may_fold(node: ir.Node) -> bool | None:
    # Folding these would turn a quantised model back into a float one.
    return False if node.op_type in ("DequantizeLinear", "QuantizeLinear") else None
