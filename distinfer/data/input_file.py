"""A file of the input, with all that a worker needs to read any part of it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from distinfer.data.storage import Stamp, Store, Stores
from distinfer.job.storage import Input


@dataclass(frozen=True, slots=True)
class InputFile:
    stamp: Stamp
    format: str
    blocks: tuple[int, ...]  # rows in each
    nbytes: int  # uncompressed, where the file tells
    keys: Mapping[str, str | None]  # from `key=value` folders
    options: Input = field(repr=False)
    stores: Stores = field(repr=False, compare=False)
    layout: Any = None  # what its format has found out, and needs again to read it
    rows: int = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "rows", sum(self.blocks))

    @property
    def store(self) -> Store:
        return self.stores.holding(self.stamp.path)
