"""Chains of element-wise operators, casts included, as one pass over memory."""

import onnx_ir as ir

from distinfer.backends.native.fusion import matching as m
from distinfer.backends.native.operators.registry import OPERATORS
from distinfer.program.graph import Builder, Program, sources


def fuse_pointwise(program: Program) -> int:
    build = Builder(program, "pointwise")
    _cast_after_transposing(program, build)
    per_row, fired = sources(program), 0
    position = {node: number for number, node in enumerate(program.graph)}

    def is_formula(node: ir.Node | None) -> bool:
        """What depends on shapes alone stays on the host."""
        known = OPERATORS.get((node.domain, node.op_type)) if node else None
        return bool(node and known and known.is_formula and per_row.get(node.outputs[0]))

    for last in reversed(position):
        if last.graph is None or not is_formula(last):
            continue
        chain, grown = {last}, True
        while grown:
            makers = {value.producer() for node in chain for value in node.inputs if value is not None}
            grown = False
            for node in (node for node in makers - chain if node and is_formula(node)):
                if chain.issuperset(node.outputs[0].consumers()) and not node.outputs[0].is_graph_output():
                    chain.add(node)
                    grown = True
        if len(chain) > 1:
            nodes = sorted(chain, key=position.__getitem__)
            outer = (v for node in nodes for v in node.inputs if v is not None and v.producer() not in chain)
            given = list(dict.fromkeys(outer))
            body = ir.GraphView(given, last.outputs, nodes=nodes, name="body").clone()
            for value in (*body.inputs, *(node.outputs[0] for node in body)):
                value.name, value.const_value = build.fresh_name("inner"), None
            m.fused(build, "Pointwise", given, last.outputs[0], body=body)
            fired += 1
    return fired


def _cast_after_transposing(program: Program, build: Builder) -> None:
    """A transposition is a view, so the cast of an image's bytes can join the arithmetic that follows."""
    for node in m.nodes_of(program, "Transpose"):
        if (cast := m.private_maker(node.inputs[0], "Cast")) and "perm" in node.attributes:
            turned = build("Transpose", m.operands(cast)[0], perm=node.attributes["perm"].value)
            m.fused(build, "Cast", [turned], node.outputs[0], domain="", to=cast.attributes["to"].value)
    program.graph.sort()
