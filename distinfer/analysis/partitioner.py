"""Divides a rank's work among backends, and saves each partition in the cache."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby

import onnx_ir as ir

from distinfer.analysis.alarms import alarm_of
from distinfer.analysis.grouping import Group, group_nodes
from distinfer.analysis.observer import Observer
from distinfer.analysis.rank_work import RankWork
from distinfer.analysis.running import PassRunner
from distinfer.analysis.shape_ranges import Envelope, profile_of
from distinfer.analysis.simplify import remove_unused
from distinfer.cache import Cache
from distinfer.job.settings import Partitioning
from distinfer.program.graph import Program, extract, name_of, reads, save, weight_bytes
from distinfer.program.lowering import Lowering
from distinfer.program.plan import Collective, Partition, RankPlan
from distinfer.program.support import Support


def nodes_touching(program: Program, tensors: Sequence[str]) -> frozenset[str]:
    """Ask this of the program as loaded, because passes rename tensors."""
    return frozenset(
        name_of(node) for node in program.graph if any(v.name in tensors for v in (*reads(node), *node.outputs))
    )


@dataclass(frozen=True)
class Partitioner:
    """`backends` come best first, and the last takes every node. `notes` gathers why nodes are not on the best."""

    backends: Sequence[Support]
    options: Partitioning
    excluded_nodes: frozenset[str]
    observer: Observer
    envelopes: Sequence[Envelope]
    cache: Cache
    run_passes: PassRunner
    lowering: Lowering
    changes: Counter[str] = field(default_factory=Counter)  # by the backends' own passes
    notes: list[str] = field(default_factory=list)

    def __call__(self, work: RankWork) -> RankPlan:
        graph, steps = work.program.graph, list[Partition | Collective]()
        readers: dict[ir.Value, set[ir.Node]] = {}
        for node in graph:
            for value in reads(node):
                readers.setdefault(value, set()).add(node)
        # A collective ends a partition, so every rank meets its collectives in the program's order.
        for _, run in groupby(work.steps, lambda step: isinstance(step, Collective)):
            items = list(run)
            steps += [item for item in items if isinstance(item, Collective)]
            steps += self._partitions(work, [item for item in items if isinstance(item, ir.Node)], readers)
        read, made = ({name for step in steps for name in getattr(step, side)} for side in ("inputs", "outputs"))
        own = {value.name for node in work.nodes for value in node.outputs} & made if work.returns_outputs else set()
        return RankPlan(
            inputs=tuple(name for name in map(name_of, graph.inputs) if name in read),
            outputs=tuple(name for name in map(name_of, graph.outputs) if name in own),
            steps=tuple(steps),
            collectives_on_gpu=self.backends[0].on_gpu,
        )

    def _partitions(
        self, work: RankWork, nodes: list[ir.Node], readers: dict[ir.Value, set[ir.Node]]
    ) -> list[Partition]:
        candidates = {node: self._candidates(node) for node in nodes}
        passed_over = {node.op_type: None for node in nodes if candidates[node][0] and not self._excluded(node)}
        self.notes.extend(f"{self.backends[0].name} does not take {op_type}" for op_type in passed_over)
        while True:
            groups = group_nodes(candidates, self.options.min_nodes)
            changes = Counter[str]()
            partitions = [self._save(work, group, readers, changes) for group in groups]
            refused = False
            for group, partition in zip(groups, partitions, strict=True):
                reasons = self.backends[group.backend].refusals(partition)
                for node in [node for node in group.nodes if node.name in reasons] or (group.nodes if reasons else ()):
                    candidates[node].remove(group.backend)
                    refused = True
                self.notes.extend(
                    f"{partition.backend} refuses {n or 'a subgraph'}: {why}" for n, why in reasons.items()
                )
            if not refused:
                self.changes.update(changes)
                return partitions

    def _excluded(self, node: ir.Node) -> bool:
        return node.op_type in self.options.exclude_ops or node.name in self.excluded_nodes

    def _candidates(self, node: ir.Node) -> list[int]:
        better = [] if self._excluded(node) else self.backends[:-1]
        return [*(number for number, backend in enumerate(better) if backend.accepts(node)), len(self.backends) - 1]

    def _save(
        self, work: RankWork, group: Group, readers: dict[ir.Value, set[ir.Node]], changes: Counter[str]
    ) -> Partition:
        inside, backend = set(group.nodes), self.backends[group.backend]
        outer = (
            v for node in group.nodes for v in reads(node) if v.producer() not in inside and not v.is_initializer()
        )
        given = list(dict.fromkeys(outer))
        results = [v for n in group.nodes for v in n.outputs if v.is_graph_output() or readers.get(v, inside) - inside]
        for value in given:
            self._declare(value, work.source, backend.needs_shapes)
        part = extract(work.program, group.nodes, results)
        envelopes = self.envelopes if backend.needs_shapes else ()
        profiles = [profile_of(given, envelope, self.observer, work.source) for envelope in envelopes]
        plain = self.cache.add(partial(save, part))
        # What a better backend leaves to the last resort runs there in fp32.
        lowering = self.lowering if group.backend < max(1, len(self.backends) - 1) else Lowering()
        own_changes = self.run_passes(part, backend.passes(lowering))
        changes.update(own_changes)
        if is_lowered := any(own_changes.values()):
            remove_unused(part)
        return Partition(
            backend=backend.name,
            on_gpu=backend.on_gpu,
            graph=plain,
            precision=lowering.precision,
            lowered=self.cache.add(partial(save, part)) if is_lowered else None,
            alarm=alarm_of(part) if is_lowered else None,
            inputs=tuple(map(name_of, part.graph.inputs)),
            outputs=tuple(map(name_of, results)),
            operators=dict(Counter(node.op_type for node in part.graph).most_common()),
            weight_bytes=weight_bytes(part.graph.initializers.values()),
            profiles=tuple(profile for number, profile in enumerate(profiles) if profile not in profiles[:number]),
        )

    def _declare(self, value: ir.Value, source: int, needs_rank: bool) -> None:
        """A partition's input needs a type, which inference cannot give behind an operator that it does not know."""
        if value.dtype and (value.shape is not None or not needs_rank):
            return
        if seen := self.observer.sizes(self.envelopes[0].low, source)(value):
            value.type = value.type if value.dtype else ir.TensorType(ir.DataType.from_numpy(seen.dtype))
            value.shape = ir.Shape([None] * len(seen.shape)) if value.shape is None else value.shape
