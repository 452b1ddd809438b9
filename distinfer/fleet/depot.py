"""Carries cache entries and the user's files between nodes, in pieces, so that nodes need no shared disk."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from distinfer.cache import Cache, FileSet, files_in
from distinfer.errors import Lost

_PIECE_BYTES = 16 << 20
Item = str | FileSet  # a cache entry's key, or files of the user's
# Calls a depot's method, wherever that depot is, and waits for the result.
Remote = Callable[..., Any]


def key_of(item: Item) -> str:
    return item if isinstance(item, str) else item.key


class Depot:
    """One process's end of a transfer."""

    def __init__(self, cache: Cache, resources: ExitStack) -> None:
        self._cache, self._folders, self._lock, self._is_closed = cache, ExitStack(), threading.Lock(), False
        self._sending: dict[str, dict[str, Path]] = {}
        self._receiving: dict[str, Path] = {}
        resources.callback(self._close)

    def _close(self) -> None:
        """A job may end while a late replica is still being fitted out."""
        with self._lock:
            self._is_closed = True
            self._folders.close()

    @contextmanager
    def _folder_for(self, key: str) -> Iterator[Path]:
        with self._lock:
            if self._is_closed:
                raise Lost("the job has ended")
            if key not in self._receiving:
                self._receiving[key] = self._folders.enter_context(self._cache.scratch()) / key
            yield self._receiving[key]

    def _find(self, item: Item) -> dict[str, Path] | None:
        if isinstance(item, FileSet):
            return item.find(self._cache)
        folder = self._cache.get(item)
        return files_in(folder) if folder else None

    def lacks(self, items: Iterable[Item]) -> list[Item]:
        return [item for item in items if self._find(item) is None]

    def sizes(self, item: Item) -> dict[str, int]:
        files = item.require(self._cache) if isinstance(item, FileSet) else files_in(self._cache.require(item))
        self._sending[key_of(item)] = files
        return {name: path.stat().st_size for name, path in files.items()}

    def read(self, key: str, name: str, offset: int) -> bytes:
        with open(self._sending[key][name], "rb") as file:
            file.seek(offset)
            return file.read(_PIECE_BYTES)

    def write(self, key: str, name: str, offset: int, piece: bytes) -> None:
        with self._folder_for(key) as folder:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with open(folder / name, "ab" if offset else "wb") as file:
                file.write(piece)

    def seal(self, key: str) -> None:
        with self._folder_for(key) as folder:
            del self._receiving[key]
            self._cache.adopt(folder, key)

    def __call__(self, method: str, *arguments: Any) -> Any:
        return getattr(self, method)(*arguments)


def carry(items: Iterable[Item], source: Remote, target: Remote) -> None:
    """Copies those items that the target lacks."""
    for item in target("lacks", list(items)):
        key = key_of(item)
        for name, size in source("sizes", item).items():
            for offset in range(0, max(size, 1), _PIECE_BYTES):
                target("write", key, name, offset, source("read", key, name, offset))
        target("seal", key)
