"""Shares the rows of embedding tables among the ranks.

A table is worth an all-reduce if it is a vocabulary: it is indexed by an input of the graph, which leaves out
positions, and it has at least as many rows as columns, which leaves out token types.
"""

import numpy as np
import onnx_ir as ir

from distinfer.analysis.tensor_parallel.rewriter import Rewriter, deal
from distinfer.analysis.tensor_parallel.structure import operand, operator
from distinfer.program.graph import Program

EMBEDDING = "embedding"
_FEWEST_COLUMNS = 8  # below this, the map from ids to rows takes much of what is saved
_SELECTS = ("Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Slice", "Split", "Gather", "Where", "Less")


def find_tables(program: Program, ranks: int) -> tuple[dict[ir.Value, list[ir.Node]], list[tuple[str, str]]]:
    """Returns the tables to shard with their lookups, and the kind and reason of each vocabulary that stays whole."""
    tables, reasons = {}, []
    for table in program.graph.initializers.values():
        lookups = [node for node in table.consumers() if node.graph is program.graph and _is_lookup(node, table)]
        if not lookups or not _is_large(table, ranks) or not any(_is_input(operand(node, 1)) for node in lookups):
            continue
        if len(lookups) < len(table.consumers()) or table.is_graph_output():
            reasons.append((EMBEDDING, "another operator, such as a tied output layer, needs the whole table"))
        else:
            tables[table] = lookups
    return tables, reasons


def shard_table(rewriter: Rewriter, table: ir.Value, lookups: list[ir.Node]) -> None:
    """Each rank maps ids to its own rows, and all other ids to a row of zeros.

    The map is as long as the table was, so negative ids still wrap, and ids out of range still fail, on every rank.
    """
    tensor = table.const_value
    assert tensor is not None
    rows, columns = tensor.shape.numpy()
    shares = rewriter.positions(deal(rows, rewriter.ranks))

    def part(own: np.ndarray) -> ir.TensorProtocol:
        shape = ir.Shape([len(own) + 1, columns])
        return ir.LazyTensor(lambda: ir.Tensor(np.pad(tensor.numpy()[own], ((0, 1), (0, 0)))), tensor.dtype, shape)

    def row_map(own: np.ndarray) -> ir.TensorProtocol:
        local = np.full(rows, len(own), np.int32)
        local[own] = np.arange(len(own))
        return ir.Tensor(local)

    parts, row_maps = (rewriter.per_rank([make(own) for own in shares]) for make in (part, row_map))
    for node in lookups:
        node.replace_input_with(0, parts)
        node.replace_input_with(1, rewriter.build("Gather", row_maps, operand(node, 1)))
        rewriter.all_reduce(node)


def _is_lookup(node: ir.Node, table: ir.Value) -> bool:
    return operator(node) == "Gather" and node.inputs[0] is table and node.attributes.get_int("axis", 0) == 0


def _is_large(table: ir.Value, ranks: int) -> bool:
    tensor = table.const_value
    if tensor is None or len(tensor.shape) != 2 or not tensor.dtype.is_floating_point():
        return False
    rows, columns = tensor.shape.numpy()
    return columns >= _FEWEST_COLUMNS and rows >= max(columns, ranks)


def _is_input(ids: ir.Value) -> bool:
    source = ids.producer()
    return ids.is_graph_input() if source is None else operator(source) in _SELECTS and _is_input(operand(source, 0))
