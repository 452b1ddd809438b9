"""The job: every key, its type and its default."""

import math
from typing import Annotated, Self

from pydantic import BeforeValidator, ByteSize, Field, model_validator

from distinfer.job.feed import FeedEntry
from distinfer.job.fetch import FetchEntry
from distinfer.job.model import Model
from distinfer.job.section import AsList, Count, Location, Names, NoFlag, Positive, Section, problem
from distinfer.job.settings import Settings
from distinfer.job.storage import Input, Output

_MOST_RANKS = 1024


class ShardSize(Section):
    rows: Count


class Batch(Section):
    rows: Count | None = None
    tokens: Count | None = None


class Parallel(Section):
    replicas: Count | None = None
    pipeline: Count | None = None
    tensor: Count = 1
    rings: Location | None = None
    cuts: Names = ()
    memory: Annotated[ByteSize, Field(gt=0)] | None = None
    micro_batches: Count | None = None
    share_gpu: bool = False
    deadline: Positive = 120.0
    wait: Positive = 600.0

    @model_validator(mode="after")
    def _cuts_suit_stages(self) -> Self:
        if self.cuts and self.pipeline not in (None, len(self.cuts) + 1):
            raise problem(f"{self.pipeline} stages need {self.stages - 1} cuts, not {len(self.cuts)}", "cuts")
        if len(set(self.cuts)) < len(self.cuts):
            raise problem("a tensor is named twice", "cuts")
        if self.stages * self.tensor > _MOST_RANKS:
            raise problem(f"a replica may have {_MOST_RANKS} ranks at most")
        return self

    @property
    def stages(self) -> int:
        return self.pipeline or len(self.cuts) + 1

    @property
    def may_add_stages(self) -> bool:
        return not (self.pipeline or self.cuts or self.rings)


class MaxFailed(Section):
    shorthand = "share"

    share: Annotated[float, Field(ge=0, le=1), NoFlag] | None = None
    rows: Annotated[int, Field(ge=0)] | None = None

    @model_validator(mode="after")
    def _one_limit(self) -> Self:
        if (self.share is None) == (self.rows is None):
            raise problem("give a share from 0 to 1, or {rows: N}")
        return self

    def allowed(self, rows: int) -> int:
        # The small term keeps 0.29 of 100 rows from rounding down to 28.
        return self.rows if self.rows is not None else math.floor((self.share or 0) * rows + 1e-9)


class Job(Settings):
    model: Model
    input: Input
    output: Output
    feed: Annotated[tuple[FeedEntry, ...], AsList] = ()
    fetch: Annotated[dict[str, FetchEntry], Field(min_length=1)] | None = None
    keep: Annotated[Names | None, BeforeValidator(lambda keep: None if keep == "all" else keep)] = None
    shard: ShardSize | None = None
    batch: Batch = Field(default_factory=Batch)
    parallel: Parallel = Field(default_factory=Parallel)
    cluster: Annotated[str, Field(min_length=1)] = "auto"
    max_failed: MaxFailed = Field(default_factory=lambda: MaxFailed(share=0.001))

    @model_validator(mode="after")
    def _cluster_is_named(self) -> Self:
        if self.cluster not in ("auto", "local") and ":" not in self.cluster:
            raise problem("expected 'auto', 'local' or a Ray address such as 'head:6379'", "cluster")
        return self
