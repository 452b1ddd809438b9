"""What analysis decides, as plain data that can be printed, cached and shipped."""

from dataclasses import dataclass, replace

from distinfer.errors import listing
from distinfer.program.rings import Rings

Shape = tuple[int, ...]
GRAPH_FILE = "model.onnx"
LAST_RESORT = "onnxruntime"


@dataclass(frozen=True)
class Range:
    low: Shape
    typical: Shape
    high: Shape

    def holds(self, sizes: Shape) -> bool:
        return len(sizes) == len(self.low) and all(
            low <= size <= high for low, size, high in zip(self.low, sizes, self.high, strict=True)
        )

    def widened(self, sizes: Shape) -> "Range":
        return Range(tuple(map(min, self.low, sizes)), self.typical, tuple(map(max, self.high, sizes)))


@dataclass(frozen=True)
class TensorRange:
    """The shapes that a tensor takes, and its values where it is itself a shape."""

    shape: Range
    values: Range | None = None


# The ranges of several tensors over one family of batches, such as those of short texts.
Profile = dict[str, TensorRange]


@dataclass(frozen=True)
class Partition:
    """A subgraph that one backend runs.

    `graph` is the cache entry that holds it in plain fp32, and `lowered` the one with the backend's own form, if any.
    That form may have one more output, its `alarm`.
    """

    backend: str
    on_gpu: bool
    graph: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    operators: dict[str, int]
    weight_bytes: int
    profiles: tuple[Profile, ...] = ()
    precision: str = "fp32"
    lowered: str | None = None
    alarm: str | None = None

    @property
    def form(self) -> str:
        return self.lowered or self.graph

    @property
    def results(self) -> tuple[str, ...]:
        return (*self.outputs, self.alarm) if self.alarm else self.outputs

    @property
    def entries(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys([self.graph, self.form]))

    def plain(self) -> "Partition":
        """As the last resort runs it."""
        return replace(self, backend=LAST_RESORT, on_gpu=False, precision="fp32", lowered=None, alarm=None)


@dataclass(frozen=True)
class Collective:
    """`kind` is all_reduce, all_gather, reduce_scatter, broadcast, send or receive.

    `peer` is a position in the ring: the other end of a send or receive, or the root of a broadcast.
    """

    kind: str
    ring: int
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    peer: int = 0
    axis: int = 0
    op: str = "sum"

    @property
    def is_pairwise(self) -> bool:
        return self.kind in ("send", "receive")

    def described(self, rings: Rings) -> str:
        direction = {"send": "to", "receive": "from", "broadcast": "from"}.get(self.kind)
        other = f" {direction} rank {rings[self.ring][self.peer]}" if direction else ""
        return f"{self.kind.replace('_', '-')} {listing(self.inputs or self.outputs, 4)}{other} on ring {self.ring}"


@dataclass(frozen=True)
class RankPlan:
    """`inputs` and `outputs` are those of the model that this rank reads and returns."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    steps: tuple[Partition | Collective, ...]
    collectives_on_gpu: bool = False
    activation_bytes: int | None = None  # an estimate, for the largest batch

    @property
    def partitions(self) -> list[Partition]:
        return [step for step in self.steps if isinstance(step, Partition)]

    @property
    def weight_bytes(self) -> int:
        return sum(partition.weight_bytes for partition in self.partitions)

    @property
    def on_gpu(self) -> bool:
        return any(partition.on_gpu for partition in self.partitions)

    @property
    def needs_stream(self) -> bool:
        return self.on_gpu or self.collectives_on_gpu

    def plain(self) -> "RankPlan":
        return replace(self, steps=tuple(step.plain() if isinstance(step, Partition) else step for step in self.steps))


@dataclass(frozen=True)
class PassReport:
    name: str
    changes: int


@dataclass(frozen=True)
class Plan:
    ranks: tuple[RankPlan, ...]
    rings: Rings
    ready_made: bool
    passes: tuple[PassReport, ...]
    profiles: tuple[Profile, ...]  # of the model's inputs
    notes: tuple[str, ...] = ()
    operations: float = 0.0  # for a typical batch, where they have been counted

    @property
    def partitions(self) -> list[Partition]:
        return [partition for rank in self.ranks for partition in rank.partitions]

    @property
    def narrows_integers(self) -> bool:
        """Whether int64 may be computed in 32 bits."""
        return any(partition.backend in ("openvino", "tensorrt") for partition in self.partitions)
