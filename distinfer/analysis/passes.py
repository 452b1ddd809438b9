"""The list of passes, from a loaded program to a plan."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from distinfer.analysis.job_steps import add_job_steps
from distinfer.analysis.partitioner import Partitioner, nodes_touching
from distinfer.analysis.precision import to_fp16
from distinfer.analysis.shape_ranges import Envelope, Evaluate, inner_profiles, input_profile
from distinfer.analysis.simplify import simplify
from distinfer.cache import Cache
from distinfer.errors import DistinferError, Refused, one_line
from distinfer.job.schema import Partitioning
from distinfer.program.edits import Edits
from distinfer.program.graph import Program
from distinfer.program.inference import infer_shapes
from distinfer.program.plan import PassReport, Plan, Profile
from distinfer.program.support import Support

# A pass changes the program in place, and returns how many changes it made.
Pass = Callable[[Program], int]


@dataclass(frozen=True)
class Analysis:
    edits: Edits
    backends: Sequence[Support]
    envelopes: Sequence[Envelope]
    evaluate: Evaluate
    cache: Cache
    precision: str = "fp32"
    partitioning: Partitioning = field(default_factory=Partitioning)
    excluded_nodes: Sequence[str] = ()

    def passes(self) -> dict[str, Pass]:
        # The job's steps come first, because they may fetch a tensor that simplifying would remove.
        passes: dict[str, Pass] = {
            "add job steps": lambda program: add_job_steps(program, self.edits),
            "simplify": simplify,
            "infer shapes": infer_shapes,
        }
        if self.precision == "fp16":
            passes["fp16"] = to_fp16
        return passes

    def plan(self, loaded: Program) -> Plan:
        program = loaded.clone()
        reports: list[PassReport] = []
        for name, run in self.passes().items():
            try:
                reports.append(PassReport(name, run(program)))
            except (DistinferError, OSError):
                raise
            except Exception as error:
                done = ", ".join(report.name for report in reports) or "none"
                cause = one_line(error.__cause__ or error)
                raise Refused(f"the pass '{name}' failed (passes before it: {done}): {cause}", ("model",)) from error

        inputs = [input_profile(envelope) for envelope in self.envelopes]

        def observe(values: list[ir.Value]) -> list[Profile]:
            if not values:
                return inputs
            inner = inner_profiles(program, values, self.envelopes, self.evaluate)
            return [outer | more for outer, more in zip(inputs, inner, strict=True)]

        excluded = nodes_touching(loaded, self.partitioning.exclude_tensors).union(self.excluded_nodes)
        rank, notes = Partitioner(self.backends, self.partitioning, excluded, observe, self.cache)(program)
        reports.append(PassReport("partition", len(rank.partitions)))
        return Plan((rank,), tuple(reports), tuple(inputs), tuple(notes))
