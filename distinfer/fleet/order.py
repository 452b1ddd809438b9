"""What the driver and the workers tell each other. All of it is plain data."""

from dataclasses import dataclass

import pyarrow as pa

from distinfer.cache import FileSet
from distinfer.data.binding import Binding
from distinfer.fleet.reach import Storage
from distinfer.job.schema import Job, TensorRT
from distinfer.program.plan import Plan, RankPlan
from distinfer.program.topology import Topology
from distinfer.runtime.batching import BatchRules
from distinfer.runtime.check import Comparison
from distinfer.runtime.scoring import Layout


@dataclass(frozen=True)
class WorkOrder:
    """The job, as every worker gets it."""

    version: str
    job: Job
    model: FileSet
    weight_bytes: int
    binding: Binding
    topology: Topology
    on_gpu: bool
    storage: Storage

    @property
    def plan_only(self) -> bool:
        return self.storage.staging is None

    @property
    def micro_batches(self) -> int:
        """In flight at once. Batches differ in cost, so with only two a stage it would often wait."""
        return self.job.parallel.micro_batches or 4 * len(self.topology.groups)


@dataclass(frozen=True)
class Host:
    """Workers of one `kind` share a plan, its engines and its check."""

    kind: str
    node: str


@dataclass(frozen=True)
class Variant:
    """One way to run the job. The driver tries each in turn until one passes the check."""

    on_gpu: bool
    tensorrt: TensorRT
    excluded_nodes: tuple[str, ...] = ()  # that an earlier build has blamed

    def __str__(self) -> str:
        return ("TensorRT with TF32" if self.tensorrt.tf32 else "TensorRT") if self.on_gpu else "ONNX Runtime"


@dataclass(frozen=True)
class Draft:
    """A plan with its batching, not yet built or checked."""

    key: str
    variant: Variant
    plan: Plan
    rules: BatchRules
    layouts: dict[str, Layout]
    window_rows: int
    sample_rows: int


@dataclass(frozen=True)
class LoadReport:
    plan: RankPlan  # with the backends that took it in the end
    artefacts: tuple[str, ...]
    blamed_nodes: tuple[str, ...]
    notes: tuple[str, ...]


@dataclass(frozen=True)
class Prepared:
    """A draft that has been built and has passed the check."""

    draft: Draft
    loaded: tuple[LoadReport, ...]
    comparisons: tuple[Comparison, ...]
    schema: pa.Schema
    notes: tuple[str, ...]
