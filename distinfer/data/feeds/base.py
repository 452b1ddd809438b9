"""What every feed is: plain data on the driver, which a worker opens into an encoder."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import ClassVar

from distinfer.cache import Cache, FileSet
from distinfer.data.reader import Window
from distinfer.runtime.rows import RowSet

# Adds its tensors for a window's rows, and fails those rows that it cannot encode.
Encoder = Callable[[Window, RowSet], None]


@dataclass(frozen=True)
class Workshop:
    """What a worker lends to feeds and fetches. `resources` closes when the job ends."""

    cache: Cache
    cores: int
    resources: ExitStack
    has_gpu: bool = False


@dataclass(frozen=True)
class Feed(ABC):
    sample_rows: ClassVar[int] = 256  # how many rows are cheap enough to encode for a look

    columns: tuple[str, ...]

    @property
    def files(self) -> tuple[FileSet, ...]:
        return ()

    @property
    def can_use_gpu(self) -> bool:
        return False

    @abstractmethod
    def open(self, workshop: Workshop) -> Encoder: ...
