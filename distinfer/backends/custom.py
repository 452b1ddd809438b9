"""The user's own operators, as Python functions between pieces that ONNX Runtime runs."""

import threading
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from typing import Any

import numpy as np
import onnx_ir as ir

from distinfer.errors import DistinferError, RowFault, one_line
from distinfer.program.graph import Program, attribute_values, extract, name_of, reads

Arrays = dict[str, Any]
# By "domain.Type": from arrays, and the node's attributes as keywords, to an array or a tuple of them.
Operators = Mapping[str, Callable[..., Any]]


def is_custom(node: ir.Node, operators: Operators) -> bool:
    return f"{node.domain}.{node.op_type}" in operators


class Pieces:
    """A piece is opened when it first runs, since only then are the types behind a custom operator known."""

    def __init__(
        self, program: Program, operators: Operators, open_piece: Callable[[Program], Callable[[Arrays], Arrays]]
    ) -> None:
        self._program, self._operators, self._open_piece = program, operators, open_piece
        runs = groupby(program.graph, lambda node: node if is_custom(node, operators) else None)
        self._pieces = [list(nodes) for _, nodes in runs]
        self._opened: dict[int, Callable[[Arrays], Arrays]] = {}
        self._lock = threading.Lock()

    def __call__(self, inputs: Arrays) -> Arrays:
        values = dict(inputs)
        for number, nodes in enumerate(self._pieces):
            is_function = is_custom(nodes[0], self._operators)
            values |= self._call(nodes[0], values) if is_function else self._piece(number, values)(values)
        return {name_of(value): values[name_of(value)] for value in self._program.graph.outputs}

    def _call(self, node: ir.Node, values: Arrays) -> Arrays:
        def given(value: ir.Value) -> Any:
            return values[name_of(value)] if value.const_value is None else value.const_value.numpy()

        name, arrays = f"{node.domain}.{node.op_type}", [value and given(value) for value in node.inputs]
        try:
            results = self._operators[name](*arrays, **attribute_values(node))
            results = results if isinstance(results, tuple) else (results,)
            return {str(value.name): np.asarray(result) for value, result in zip(node.outputs, results, strict=True)}
        except (DistinferError, RowFault, MemoryError):
            raise
        except Exception as error:
            raise RowFault(f"the operator {name} raised {type(error).__name__}: {one_line(error)}") from error

    def _piece(self, number: int, values: Arrays) -> Callable[[Arrays], Arrays]:
        with self._lock:
            if number not in self._opened:
                nodes: Sequence[ir.Node] = self._pieces[number]
                later = {value for piece in self._pieces[number + 1 :] for node in piece for value in reads(node)}
                results = [
                    value for node in nodes for value in node.outputs if value in later or value.is_graph_output()
                ]
                piece = extract(self._program, nodes, results)
                for value in piece.graph.inputs:
                    value.dtype = value.dtype or ir.DataType.from_numpy(values[name_of(value)].dtype)
                self._opened[number] = self._open_piece(piece)
            return self._opened[number]
