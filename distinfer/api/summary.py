"""What `submit` returns."""

from dataclasses import dataclass, field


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
    notes: list[str] = field(default_factory=list)
