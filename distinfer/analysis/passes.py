"""The list of passes, from a loaded model to a plan."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from distinfer.analysis.costs import activation_bytes, live_bytes, node_time
from distinfer.analysis.folding import fold_scales
from distinfer.analysis.job_steps import add_job_steps, share_out
from distinfer.analysis.observer import Arrays, Evaluate, Observer
from distinfer.analysis.partitioner import Partitioner, nodes_touching
from distinfer.analysis.pipeline import Cutter
from distinfer.analysis.rank_work import RankWork, as_given, in_stages
from distinfer.analysis.running import PassRunner
from distinfer.analysis.shape_ranges import Workload, input_profile
from distinfer.analysis.simplify import place_weights, remove_unused, simplify
from distinfer.cache import Cache
from distinfer.errors import Refused, byte_size
from distinfer.job.settings import Partitioning
from distinfer.program.edits import Edits
from distinfer.program.graph import Program, values_by_name
from distinfer.program.inference import infer_shapes
from distinfer.program.lowering import Lowering
from distinfer.program.plan import PassReport, Plan
from distinfer.program.support import Pass, Support
from distinfer.program.topology import Topology


@dataclass(frozen=True)
class Analysis:
    """`memory` is the limit for a rank. Without one, activations are only estimated where `measure` asks for it."""

    edits: Edits | None  # without any, the program keeps its inputs and outputs
    backends: Sequence[Support]
    workload: Workload
    evaluate: Evaluate
    cache: Cache
    run_passes: PassRunner = field(default_factory=PassRunner)
    lowering: Lowering = field(default_factory=Lowering)
    partitioning: Partitioning = field(default_factory=Partitioning)
    excluded_nodes: Sequence[str] = ()
    topology: Topology = field(default_factory=Topology)
    cuts: Sequence[str] = ()
    memory: float = math.inf
    measure: bool = False

    def _passes(self, edits: Edits | None, ready_made: bool) -> dict[str, Pass]:
        # The job's steps come first, because they may fetch a tensor that simplifying would remove.
        passes: dict[str, Pass] = {"add job steps": lambda program: add_job_steps(program, edits)} if edits else {}
        passes |= {**self.run_passes.added, "remove unused": remove_unused}
        # Simplifying would merge two receives that look alike.
        passes |= {} if ready_made else {"simplify": simplify}
        return passes | {"infer shapes": infer_shapes, "fold scales": fold_scales, "place weights": place_weights}

    def prepared(self, loaded: Program) -> Program:
        """A copy as partitioning would get it, for measuring."""
        quietly = replace(self.run_passes, options=self.run_passes.options.model_copy(update={"dump": None}))
        quietly(program := loaded.clone(), self._passes(self.edits, False))
        return program

    def plan(self, loaded: Sequence[Program]) -> Plan:
        """`loaded` is the model, or its ready-made program for each rank."""
        ready_made, changes, notes = len(loaded) > 1, Counter[str](), list[str]()
        programs = [program.clone() for program in loaded]
        for program, edits in zip(programs, share_out(self.edits, programs) if self.edits else [None], strict=True):
            changes.update(self.run_passes(program, self._passes(edits, ready_made)))
        if ready_made:
            observer = self._observer(programs, self.topology)
            work = as_given(programs)
        else:
            programs = self._shards(programs[0], changes, notes)
            observer = self._observer(programs, Topology.grid(1, len(programs)))
            work = in_stages(programs, self._places(loaded[0], programs, observer, changes), self.topology)

        tensors = self.partitioning.exclude_tensors
        excluded = frozenset(self.excluded_nodes).union(*(nodes_touching(program, tensors) for program in loaded))
        envelopes = self.workload.envelopes
        partition = Partitioner(
            self.backends,
            self.partitioning,
            excluded,
            observer,
            envelopes,
            self.cache,
            self.run_passes,
            self.lowering,
            changes,
            notes,
        )
        ranks = [replace(partition(own), activation_bytes=self._activations(own, observer)) for own in work]
        changes["partition"] = sum(len(rank.partitions) for rank in ranks)
        for number, rank in enumerate(ranks if ready_made else ()):
            if (needed := rank.weight_bytes + (rank.activation_bytes or 0)) > self.memory:
                sizes = f"needs {byte_size(needed)}, and has {byte_size(self.memory)}"
                raise Refused(f"rank {number} {sizes}", ("parallel",))
        return Plan(
            ranks=tuple(ranks),
            rings=self.topology.rings,
            ready_made=ready_made,
            passes=tuple(PassReport(name, count) for name, count in changes.items()),
            profiles=tuple(map(input_profile, envelopes)),
            notes=tuple(dict.fromkeys(notes)),
            operations=sum(self._operations(own, observer) for own in work) if self.measure else 0.0,
        )

    def _observer(self, programs: Sequence[Program], topology: Topology) -> Observer:
        return Observer(programs, topology.rings, self.evaluate, self.workload.envelopes[0].low.rows)

    def _shards(self, program: Program, changes: dict[str, int], notes: list[str]) -> list[Program]:
        if (ranks := len(self.topology.groups[0])) == 1:
            return [program]
        from distinfer.analysis.tensor_parallel.shard import shard

        def probe(values: Sequence[ir.Value]) -> list[Arrays]:
            observed = program.clone()
            by_name = values_by_name(observed)
            observed.graph.outputs[:] = [by_name[str(value.name)] for value in values]
            run, (low, *others) = self.evaluate(observed), self.workload.envelopes[0].corners
            # Small batches that differ in both rows and length, where the model allows that.
            return [run(e.batch(min(e.rows, low.rows + n))) for n, e in enumerate([low, *others, others[0]])]

        sharded = shard(program, ranks, probe)
        changes.update({f"shard {kind}": count for kind, count in sharded.blocks.items()})
        notes += sharded.notes
        return sharded.programs

    def _places(self, loaded: Program, shards: list[Program], observer: Observer, changes: dict[str, int]) -> list[int]:
        nodes, stages = list(shards[0].graph), len(self.topology.groups)
        if stages == 1 and self.memory == math.inf:
            return [0, len(nodes)]
        changes["pipeline cuts"] = stages - 1
        sizes = (observer.sizes(example, 0) for example in (self.workload.typical, self.workload.largest))
        cutter = Cutter(nodes, next(sizes), next(sizes), self.backends[0].on_gpu, self._shrinkage)
        if not self.cuts:
            return cutter.balanced(stages, self.memory)
        return cutter.named({name: _place_after(name, loaded, nodes) for name in self.cuts}, self.memory)

    def _operations(self, work: RankWork, observer: Observer) -> float:
        sizes = observer.sizes(self.workload.typical, work.source)
        return sum(node_time(node, sizes, self.backends[0].on_gpu) for node in work.nodes)

    def _activations(self, work: RankWork, observer: Observer) -> int | None:
        if not self.measure and self.memory == math.inf:
            return None
        live = live_bytes(work.nodes, observer.sizes(self.workload.largest, work.source))[0]
        return activation_bytes(live * self._shrinkage)

    @property
    def _shrinkage(self) -> float:
        """Sizes are those of the plain program. A quantised one keeps some tensors whole, so it counts as halves."""
        return 1.0 if self.lowering.precision == "fp32" else 0.5


def _place_after(tensor: str, loaded: Program, nodes: Sequence[ir.Node]) -> int:
    """By the tensor's name, or by its maker's where a pass has renamed it."""
    maker = values_by_name(loaded)[tensor].producer()
    by_tensor = (n for n, node in enumerate(nodes) if any(value.name == tensor for value in node.outputs))
    by_maker = (n for n, node in enumerate(nodes) if maker is not None and node.name == maker.name)
    if (found := next(by_tensor, next(by_maker, None))) is None:
        cause = "is an input, a constant, a copy of another tensor or not needed for any fetch"
        raise Refused(f"'{tensor}' {cause}, so no cut can follow it", ("parallel", "cuts"))
    return found + 1
