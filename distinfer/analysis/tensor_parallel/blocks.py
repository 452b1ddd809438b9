"""Finds the attention and MLP blocks that can be sharded."""

import heapq
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from distinfer.analysis.tensor_parallel.rewriter import Owners, deal
from distinfer.analysis.tensor_parallel.rules import RULES, column_parallel
from distinfer.analysis.tensor_parallel.sizes import LeftWhole, Sizes
from distinfer.analysis.tensor_parallel.structure import downstream, is_projection, operator, projections_behind
from distinfer.analysis.tensor_parallel.trace import Trace
from distinfer.program.graph import Program

ATTENTION, MLP = "attention", "mlp"


@dataclass(frozen=True)
class Block:
    kind: str
    trace: Trace
    owner_of_label: Owners


class _TooFewUnits(LeftWhole):
    pass


class BlockFinder:
    def __init__(self, program: Program, sizes: Sizes, ranks: int) -> None:
        self._nodes = list(program.graph)
        self._places = {node: place for place, node in enumerate(self._nodes)}
        self._sizes, self._ranks, self._opset = sizes, ranks, program.opset_imports[""]
        self._taken: set[ir.Node] = set()

    def find(self) -> tuple[list[Block], list[tuple[str, str]]]:
        """Returns the blocks, which share no node, and the kind and reason of each that stays whole."""
        blocks, reasons = [], []
        given_up: set[ir.Node] = set()
        for first in filter(is_projection, self._nodes):
            if first in self._taken:
                continue
            reached = downstream([first])
            inside = {node for node in reached if not is_projection(node)}
            is_last = inside == reached and all(node in self._places for node in inside)
            if is_last or inside & given_up or inside & self._taken:
                continue
            kind = ATTENTION if any(node.op_type in ("MatMul", "Attention") for node in inside) else MLP
            try:
                blocks.append(self._block(first, kind))
                self._taken.update(blocks[-1].trace.nodes)
                if kind == ATTENTION and self._siblings(blocks[-1].trace):
                    reasons.append(("keys and values", f"their heads cannot be shared among {self._ranks} ranks"))
            except LeftWhole as reason:
                # The last projection of a block that stays whole is seldom the first of another.
                if first not in given_up:
                    reasons.append((kind, str(reason)))
                given_up |= reached
        return blocks, reasons

    def _block(self, first: ir.Node, kind: str) -> Block:
        # Heads come second in [3, heads, features]. Keys and values with too few heads can stay whole on every rank.
        attempts = [(0, True), (1, True), (0, False)] if kind == ATTENTION else [(0, True), (1, True)]
        failures: list[LeftWhole] = []
        for outer_axes_skipped, with_siblings in attempts:
            try:
                columns = {first}
                trace = self._trace(columns, outer_axes_skipped)
                while with_siblings and (siblings := self._siblings(trace) - columns):
                    columns |= siblings
                    trace = self._trace(columns, outer_axes_skipped)
                return Block(kind, trace, self._owners(trace, kind))
            except LeftWhole as failure:
                failures.append(failure)
        raise next((failure for failure in reversed(failures) if isinstance(failure, _TooFewUnits)), failures[0])

    def _siblings(self, trace: Trace) -> set[ir.Node]:
        """Projections that the block needs only a part of, as the queries need of the keys."""
        return {node for value in trace.narrowed for node in projections_behind(value)} - {*self._taken, *trace.nodes}

    def _trace(self, columns: set[ir.Node], outer_axes_skipped: int) -> Trace:
        trace = Trace(self._sizes, self._opset, outer_axes_skipped)
        queued = set(columns)
        pending = sorted(self._places[node] for node in columns)
        while pending:
            node = self._nodes[heapq.heappop(pending)]
            if node in self._taken:
                raise LeftWhole("it overlaps another block")
            if operator(node) not in RULES:
                raise LeftWhole(f"{operator(node)} cannot take a split tensor")
            reads_split = any(value in trace.splits for value in node.inputs)
            (RULES[operator(node)] if reads_split else column_parallel)(trace, node)
            trace.nodes.append(node)
            for reader in {reader for value in node.outputs if value in trace.splits for reader in value.consumers()}:
                if reader not in self._places:
                    raise LeftWhole("a loop or branch reads a tensor inside")
                if reader not in queued:
                    queued.add(reader)
                    heapq.heappush(pending, self._places[reader])
        return trace

    def _owners(self, trace: Trace, kind: str) -> Owners:
        units = trace.units()
        count = int(units.max()) + 1
        if count < self._ranks:
            noun = "head" if kind == ATTENTION else "feature"
            raise _TooFewUnits(f"{count} {noun}{'s' * (count > 1)} cannot be shared among {self._ranks} ranks")
        owners = deal(count, self._ranks)[units]
        if any(len(np.unique(owners[split.labels])) < self._ranks for split in trace.splits.values()):
            raise LeftWhole("some rank would hold nothing of a tensor")
        return owners
