"""What a backend needs to know to put a plain fp32 partition into its own form."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

Ranges = dict[str, tuple[float, float]]  # the least and the greatest value of each tensor
QUANTISED = ("int8", "fp8")


@dataclass(frozen=True)
class Lowering:
    precision: str = "fp32"
    allow: Sequence[str] = ()  # operators
    deny: Sequence[str] = ()
    ranges: Ranges = field(default_factory=dict)
    sensitive: Sequence[str] = ()  # tensors whose measured values need fp32
    checked_ids: Sequence[str] = ()  # inputs that never index beyond their table
    masks: Sequence[str] = ()  # inputs whose rows are always ones and then zeros
    probes: Sequence[Mapping[str, Any]] = ()  # batches up to the largest that can come; none if there is no largest
