"""What analysis decides, as plain data that can be printed, cached and shipped."""

from dataclasses import dataclass

Shape = tuple[int, ...]
GRAPH_FILE = "model.onnx"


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
    """A subgraph that one backend runs. `graph` is the cache entry that holds it and its weights."""

    backend: str
    on_gpu: bool
    graph: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    operators: dict[str, int]
    weight_bytes: int
    profiles: tuple[Profile, ...] = ()


@dataclass(frozen=True)
class RankPlan:
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    partitions: tuple[Partition, ...]

    @property
    def weight_bytes(self) -> int:
        return sum(partition.weight_bytes for partition in self.partitions)

    @property
    def on_gpu(self) -> bool:
        return any(partition.on_gpu for partition in self.partitions)


@dataclass(frozen=True)
class PassReport:
    name: str
    changes: int


@dataclass(frozen=True)
class Plan:
    ranks: tuple[RankPlan, ...]
    passes: tuple[PassReport, ...]
    profiles: tuple[Profile, ...]  # of the model's inputs
    notes: tuple[str, ...] = ()

    @property
    def partitions(self) -> list[Partition]:
        return [partition for rank in self.ranks for partition in rank.partitions]
