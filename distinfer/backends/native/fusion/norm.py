"""LayerNorm with the sum before it: a residual, or the rows of embedding tables."""

import onnx_ir as ir

from distinfer.analysis.precision import Role
from distinfer.backends.native.fusion import matching as m
from distinfer.program.graph import Builder, Program

_MOST_DEPTH = 3


def fuse_norm(program: Program) -> int:
    build, fired = Builder(program, "norm"), 0
    for node in m.nodes_of(program, "LayerNormalization"):
        x, scale, bias = m.operands(node, 3)
        parameters = [m.constant(value) for value in (scale, bias) if value is not None]
        if (
            not m.is_last_axis(node.attributes.get_int("axis", -1), x)
            or x.dtype is None
            or any(v.uses() for v in node.outputs[1:])
        ):
            continue
        if any(data is None or data.ndim != 1 for data in parameters):
            continue
        # In a model that normalises before each block, the sum goes on as the residual.
        gives_sum = not m.is_private(x) and x.dtype == ir.DataType.FLOAT and (add := m.maker(x, "Add")) is not None
        terms = [term for side in m.operands(add) for term in _terms(side, 1)] if gives_sum and add else _terms(x, 0)
        made = m.fused(
            build,
            "Norm",
            [scale, bias, *(part for term in terms for part in term)],
            node.outputs[0],
            Role(frozenset({"LayerNormalization"}), only_for_products=True),
            outputs=1 + gives_sum,
            looked_up=[len(term) - 1 for term in terms],
            epsilon=node.attributes.get_float("epsilon", 1e-5),
        )
        if gives_sum:
            m.take_over(made.outputs[1], x)
        fired += 1
    program.graph.sort()
    return fired


def _terms(value: ir.Value, depth: int) -> list[list[ir.Value]]:
    if depth < _MOST_DEPTH and (add := m.private_maker(value, "Add")):
        return [term for side in m.operands(add) for term in _terms(side, depth + 1)]
    if (gather := m.private_maker(value, "Gather")) and not gather.attributes.get_int("axis", 0):
        table = m.operands(gather)[0]
        if table.const_value is not None and len(table.const_value.shape) == 2:
            return [m.operands(gather)]
    return [[value]]
