"""Carries cache entries and the user's files between nodes, in pieces, so that nodes need no shared disk."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from distinfer.cache import Cache, FileSet, files_in

_PIECE_BYTES = 16 << 20
Item = str | FileSet  # a cache entry's key, or files of the user's
# Calls a depot's method, wherever that depot is, and waits for the result.
Remote = Callable[..., Any]


def key_of(item: Item) -> str:
    return item if isinstance(item, str) else item.key


class Depot:
    """One process's end of a transfer."""

    def __init__(self, cache: Cache, resources: ExitStack) -> None:
        self._cache, self._resources = cache, resources
        self._sending: dict[str, dict[str, Path]] = {}
        self._receiving: dict[str, Path] = {}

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
        if key not in self._receiving:
            self._receiving[key] = self._resources.enter_context(self._cache.scratch()) / key
        path = self._receiving[key] / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(path, "ab" if offset else "wb") as file:
            file.write(piece)

    def seal(self, key: str) -> None:
        self._cache.adopt(self._receiving.pop(key), key)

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
