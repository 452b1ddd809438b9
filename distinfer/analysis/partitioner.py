"""Divides a program among backends, and saves each partition in the cache."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import onnx_ir as ir

from distinfer.analysis.grouping import Group, group_nodes
from distinfer.cache import Cache
from distinfer.job.schema import Partitioning
from distinfer.program.graph import Program, extract, name_of, reads, save, weight_bytes
from distinfer.program.plan import Partition, Profile, RankPlan
from distinfer.program.support import Support


def nodes_touching(program: Program, tensors: Sequence[str]) -> frozenset[str]:
    """Ask this of the program as loaded, because passes rename tensors."""
    return frozenset(
        name_of(node) for node in program.graph if any(v.name in tensors for v in (*reads(node), *node.outputs))
    )


@dataclass(frozen=True)
class Partitioner:
    """`backends` come best first, and the last takes every node. `observe` gives tensors' types and shapes."""

    backends: Sequence[Support]
    options: Partitioning
    excluded_nodes: frozenset[str]
    observe: Callable[[list[ir.Value]], list[Profile]]
    cache: Cache

    def __call__(self, program: Program) -> tuple[RankPlan, list[str]]:
        """Returns the plan, and why nodes are not on the best backend."""
        graph = program.graph
        candidates = {node: self._candidates(node) for node in graph}
        passed_over = Counter(node.op_type for node in graph if candidates[node][0] and not self._excluded(node))
        notes = [f"{self.backends[0].name} does not take {count} x {op}" for op, count in passed_over.items()]
        while True:
            groups = group_nodes(candidates, self.options.min_nodes)
            partitions = self._save(program, groups)
            refused = False
            for group, partition in zip(groups, partitions, strict=True):
                if group.backend == len(self.backends) - 1:
                    continue
                reasons = self.backends[group.backend].refusals(partition)
                named = [node for node in group.nodes if node.name in reasons]
                for node in named or (group.nodes if reasons else ()):
                    candidates[node].remove(group.backend)
                    refused = True
                notes += [f"{partition.backend} refuses {name or 'a subgraph'}: {why}" for name, why in reasons.items()]
            if not refused:
                return RankPlan(
                    tuple(map(name_of, graph.inputs)), tuple(map(name_of, graph.outputs)), partitions
                ), notes

    def _excluded(self, node: ir.Node) -> bool:
        return node.op_type in self.options.exclude_ops or node.name in self.excluded_nodes

    def _candidates(self, node: ir.Node) -> list[int]:
        better = [] if self._excluded(node) else self.backends[:-1]
        return [*(number for number, backend in enumerate(better) if backend.accepts(node)), len(self.backends) - 1]

    def _save(self, program: Program, groups: list[Group]) -> tuple[Partition, ...]:
        group_of = {node: group for group in groups for node in group.nodes}
        crossing = {
            value: None
            for node, group in group_of.items()
            for value in reads(node)
            if (producer := value.producer()) is not None and group_of[producer] is not group
        }
        profiles = self.observe(list(crossing))
        partitions = []
        for group in groups:
            results = [v for node in group.nodes for v in node.outputs if v in crossing or v.is_graph_output()]
            part, backend = extract(program, group.nodes, results), self.backends[group.backend]
            inputs = tuple(map(name_of, part.graph.inputs))
            ranges = [{name: profile[name] for name in inputs} for profile in profiles] if backend.needs_shapes else []
            partitions.append(
                Partition(
                    backend=backend.name,
                    on_gpu=backend.on_gpu,
                    graph=self.cache.add(partial(save, part)),
                    inputs=inputs,
                    outputs=tuple(map(name_of, results)),
                    operators=dict(Counter(node.op_type for node in group.nodes).most_common()),
                    weight_bytes=weight_bytes(part.graph.initializers.values()),
                    profiles=tuple(profile for number, profile in enumerate(ranges) if profile not in ranges[:number]),
                )
            )
        return tuple(partitions)
