"""What every store offers. A path is absolute, or an address without credentials such as `s3://bucket/key`."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import ClassVar

import pyarrow as pa


@dataclass(frozen=True, slots=True)
class Stamp:
    """A file as it was when listed. One whose stamp differs has changed."""

    path: str
    size: int
    modified_ns: int
    etag: str | None = None  # which an object store tells for an open file, but not in pyarrow's listings

    def describes(self, now: "Stamp") -> bool:
        return (self.size, self.modified_ns) == (now.size, now.modified_ns) and self.etag in (None, now.etag)


@dataclass(frozen=True)
class Listing:
    root: str  # the folder that the location names, or the last one before its pattern
    matches: list[str]  # the files and folders that it names; none if there are none
    files: list[Stamp]  # those, and all that lie in those, less hidden ones


class Store(ABC):
    """Plain data that can be sent to workers. Its methods raise OSError once a fault has outlasted the retries."""

    is_remote: ClassVar[bool]
    most_moved_bytes: ClassVar[float] = math.inf

    @abstractmethod
    def find(self, location: str) -> Listing:
        """`location` is a file, a folder or a glob."""

    @abstractmethod
    def open(self, path: str) -> pa.NativeFile:
        """For reading at any place."""

    @abstractmethod
    def stamp(self, path: str, opened: pa.NativeFile | None = None) -> Stamp:
        """A file that has just been opened spares a request."""

    @abstractmethod
    def names(self, folder: str) -> set[str]:
        """Of the files and folders directly in it; none if it does not exist. Raises NotADirectoryError for a file."""

    @abstractmethod
    def exists(self, path: str) -> bool: ...

    @abstractmethod
    def create(self, path: str) -> AbstractContextManager[pa.NativeFile]:
        """The file is whole and durable once the block has ended without an error."""

    @abstractmethod
    def move(self, source: str, target: str) -> None:
        """The target appears, or is replaced, in one step. Fails if the source is gone."""

    @abstractmethod
    def remove(self, path: str) -> None:
        """A file, which may be gone already."""

    @abstractmethod
    def remove_folder(self, folder: str) -> None:
        """With all that it holds. It may be gone already."""

    @abstractmethod
    def make_folder(self, folder: str) -> None: ...

    @abstractmethod
    def sync(self, folder: str) -> None:
        """Makes the moves and removals in it durable."""

    def put(self, path: str, content: bytes = b"") -> None:
        with self.create(path) as file:
            file.write(content)

    @abstractmethod
    def explain(self, error: Exception) -> str:
        """The cause in one line without credentials, and what to do about it."""


def is_hidden(name: str, is_file: bool = False) -> bool:
    """A file that starts with `_` is listed, since cameras name photos so."""
    return name.startswith(".") or (name.startswith("_") and "=" not in name and not is_file)


def lies_hidden(names: Sequence[str], is_file: bool = True) -> bool:
    """`names` is a path's parts."""
    return any(is_hidden(name, is_file and place == len(names)) for place, name in enumerate(names, 1))
