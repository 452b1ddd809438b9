"""What every format is. A file is a run of blocks, such as row groups, and reading can start at any of them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import pyarrow as pa

from distinfer.data.input_file import InputFile
from distinfer.data.storage import Stamp, Store
from distinfer.errors import byte_size
from distinfer.job.storage import Input

# From the numbers of blocks to their rows. Blocks that are asked for in rising order cost one pass at most.
ReadBlocks = Callable[[Sequence[int]], Iterator[pa.RecordBatch]]


class Unreadable(Exception):
    """A fault in a file's content. Its text follows the file's name."""


@dataclass(frozen=True)
class Contents:
    stamp: Stamp
    schema: pa.Schema
    blocks: tuple[int, ...]
    nbytes: int
    layout: Any = None
    notes: tuple[str, ...] = ()
    oversized: Mapping[str, int] = field(default_factory=dict)  # the bytes a row of columns beyond the limit
    why_text: Mapping[str, str] = field(default_factory=dict)  # by column, a value that is no number


@dataclass(frozen=True)
class Format(ABC):
    is_text: ClassVar[bool] = False  # so its types are inferred, and inspecting it reads all of it

    suffixes: tuple[str, ...]
    magic: tuple[bytes, ...] = ()

    @abstractmethod
    def inspect(self, store: Store, listed: Stamp, options: Input) -> Contents: ...

    @abstractmethod
    def open(self, file: InputFile, source: pa.NativeFile, wanted: pa.Schema) -> ReadBlocks:
        """The batches have those of the `wanted` columns that the file has, in types that cast to theirs."""


def too_large(what: str, options: Input) -> str:
    return f"{what} is larger than 'input.max_row_size', which is {byte_size(options.max_row_size)}"
