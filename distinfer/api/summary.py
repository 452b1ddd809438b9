"""What `submit` returns."""

from collections.abc import Callable, Sequence
from dataclasses import InitVar, dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pyarrow as pa


@dataclass(frozen=True)
class FetchError:
    """The worst sampled row of one fetch, against the plain fp32 model."""

    fetch: str
    error: float
    tolerance: float
    changed_labels: int


@dataclass(frozen=True)
class Check:
    rows: int
    batching: str
    fetches: list[FetchError]
    spot_checks: int = 0  # rows that were compared again while the job ran
    worst_spot_error: float = 0.0


@dataclass(frozen=True)
class Candidate:
    """A precision on a backend, and what became of it."""

    variant: str
    outcome: str
    error: float | None
    rows_per_second: float | None  # of one replica, on typical rows


@dataclass(frozen=True)
class Summary:
    output: str
    rows: int  # in the output
    failed_rows: int  # in the output
    scored_rows: int  # in this run, failed ones included
    truncated_rows: int  # in this run
    first_failure: str | None  # in this run
    seconds: float
    scoring_seconds: float  # without the start-up
    precision: str
    replicas: int = 0
    ranks: int = 0  # of all replicas
    restarts: int = 0
    device: str | None = None
    backends: list[str] = field(default_factory=list)
    check: Check | None = None
    candidates: list[Candidate] = field(default_factory=list)
    rescored_rows: int = 0  # in this run: those that the plain fp32 model scored instead
    batch: dict[str, int] = field(default_factory=dict)  # as the job's key would have it
    busy: dict[str, float] = field(default_factory=dict)  # the share of the time, for each step and rank
    advice: str | None = None
    report: str | None = None  # the HTML file
    notes: list[str] = field(default_factory=list)
    opener: InitVar[Callable[..., "pa.Table"] | None] = None

    def __post_init__(self, opener: Callable[..., "pa.Table"] | None) -> None:
        object.__setattr__(self, "opener", opener)  # no field, so that `asdict` gives plain data

    def read(self, columns: Sequence[str] | None = None, limit: int | None = None) -> "pa.Table":
        """The output's rows in order, or the first `limit` of them."""
        return vars(self)["opener"](columns, limit)
