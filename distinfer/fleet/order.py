"""What the driver and the workers tell each other. All of it is plain data."""

from dataclasses import dataclass, field

import pyarrow as pa

from distinfer.cache import FileSet
from distinfer.data.binding import Binding
from distinfer.data.steps import Step
from distinfer.fleet.reach import Storage
from distinfer.job.schema import Job
from distinfer.program.lowering import Ranges
from distinfer.program.plan import LAST_RESORT, Plan, RankPlan
from distinfer.program.topology import Topology
from distinfer.runtime.batch_scorer import Safeguards
from distinfer.runtime.batching import BatchRules
from distinfer.runtime.check import Comparison
from distinfer.runtime.scoring import Layout
from distinfer.runtime.tuning import Timing
from distinfer.runtime.variant import Variant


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
    extensions: dict[str, Step] = field(default_factory=dict)  # the user's operators and passes

    @property
    def files(self) -> list[FileSet]:
        """Of the user's, besides the model."""
        return [*self.binding.files, *(step.files for step in self.extensions.values())]

    @property
    def plan_only(self) -> bool:
        return self.storage.staging is None

    @property
    def micro_batches(self) -> int:
        """In flight at once. Batches differ in cost, so with only two a stage it would often wait."""
        return self.job.parallel.micro_batches or 4 * len(self.topology.groups)


@dataclass(frozen=True)
class Host:
    """Workers that differ only in `node` share a plan, its engines and its check."""

    kind: str
    node: str
    backends: tuple[str, ...] = (LAST_RESORT,)
    precisions: tuple[str, ...] = ("fp32",)


@dataclass(frozen=True)
class Kept:
    """What the first run chose. All parts of an output are scored alike."""

    precision: str
    backend: str
    careful: bool = False
    ranges: Ranges | None = None


@dataclass(frozen=True)
class RowSizes:
    """Means over sampled rows, in bytes. Operations are counted only for a job that is being planned."""

    read: float
    fed: float
    written: float
    operations: float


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
    row_sizes: RowSizes
    safeguards: Safeguards | None
    ranges: Ranges | None  # the calibration
    decodes_on_gpu: bool = False


@dataclass(frozen=True)
class Verdict:
    """On a draft that has been built. A short job, and one that fails the check, is not timed."""

    comparisons: tuple[Comparison, ...]
    timing: Timing | None
    seconds: float  # that it took to find out


@dataclass(frozen=True)
class Tried:
    variant: str
    outcome: str
    error: float | None = None
    rows_per_second: float | None = None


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
    tried: tuple[Tried, ...]
    notes: tuple[str, ...]

    @property
    def kept(self) -> Kept:
        variant = self.draft.variant
        return Kept(variant.precision, variant.backend, variant.careful, self.draft.ranges)
