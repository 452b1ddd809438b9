"""The artefact cache: folders of files, keyed by content and verified before use."""

import hashlib
import json
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from distinfer.errors import JobFailed, Refused

_MANIFEST = ".manifest.json"
_MOST_BYTES = 32 << 30
_CLOCK_SECONDS = 2.0  # the coarsest step of a file system's times
_IDLE_SECONDS = 7 * 24 * 3600  # younger entries may belong to a running job
_known_digests: dict[tuple[int | str, ...], str] = {}


def digest(*parts: object) -> str:
    """A key for values that JSON can hold."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def file_digest(path: str | Path) -> str:
    """A process reads a file again only if it has changed, or had so lately that another change might not show."""
    with open(path, "rb") as file:
        now, began = os.fstat(file.fileno()), time.time()
        stamp = (now.st_dev, now.st_ino, now.st_size, now.st_ctime_ns, now.st_mtime_ns, os.fspath(path))
        found = _known_digests.get(stamp) or hashlib.file_digest(file, "sha256").hexdigest()[:32]
    if began - now.st_ctime > _CLOCK_SECONDS:
        _known_digests[stamp] = found
    return found


def _digests(paths: Mapping[str, str | Path]) -> dict[str, str]:
    return {name: file_digest(path) for name, path in paths.items()}


def files_in(folder: Path) -> dict[str, Path]:
    found = (path for path in sorted(folder.rglob("*")) if path.is_file() and path.name != _MANIFEST)
    return {path.relative_to(folder).as_posix(): path for path in found}


class Cache:
    """Entries appear whole or not at all, so several processes can share one cache."""

    def __init__(self, root: Path | None = None) -> None:
        user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        self.root = (root or Path(os.environ.get("DISTINFER_CACHE") or user_cache / "distinfer")).absolute()
        self._verified: set[str] = set()
        try:
            # Engines are executable code, so other users get no access.
            self.root.mkdir(parents=True, exist_ok=True, mode=0o700)
        except OSError as error:
            raise Refused(f"cannot use the cache {self.root}: {error.strerror}; set DISTINFER_CACHE") from None

    def get(self, key: str) -> Path | None:
        """The entry's folder. A damaged entry is removed and counts as absent."""
        folder = self.root / key
        if not folder.is_dir():
            return None
        if key not in self._verified:
            try:
                manifest = json.loads((folder / _MANIFEST).read_bytes())
                intact = manifest == _digests({name: folder / name for name in manifest})
            except (OSError, ValueError, TypeError):
                intact = False
            if not intact:
                self.remove(key)
                return None
            self._verified.add(key)
            with suppress(FileNotFoundError):  # another job may just have replaced it
                os.utime(folder)
        return folder

    def require(self, key: str) -> Path:
        folder = self.get(key)
        if folder is None:
            raise JobFailed(f"an entry left the cache {self.root} while the job ran; submit it again")
        return folder

    def add(self, write: Callable[[Path], object], key: str | None = None) -> str:
        """Stores what `write` puts in a folder, under `key` or else under its own content."""
        with self.scratch() as scratch:
            (folder := scratch / "entry").mkdir()
            write(folder)
            return self.adopt(folder, key)

    def adopt(self, folder: Path, key: str | None = None) -> str:
        """Turns a folder inside `scratch()` into an entry."""
        manifest = _digests(files_in(folder))
        key = key or digest(manifest)
        (folder / _MANIFEST).write_text(json.dumps(manifest))
        if self.get(key) is None:
            try:
                folder.rename(self.root / key)
            except OSError:
                if self.get(key) is None:  # else another process was faster
                    raise
            self._verified.add(key)
            self._trim()
        return key

    def remove(self, key: str) -> None:
        self._verified.discard(key)
        with self.scratch() as scratch, suppress(FileNotFoundError):
            (self.root / key).rename(scratch / key)

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="scratch-", dir=self.root) as folder:
            yield Path(folder)

    def _trim(self) -> None:
        """Drops idle entries, oldest first, while the cache is too large, and what killed processes left."""
        entries = []
        for folder in self.root.iterdir():
            is_scratch = folder.name.startswith("scratch-")
            if is_scratch or (folder / _MANIFEST).exists():
                with suppress(FileNotFoundError):
                    size = sum(path.stat().st_size for path in files_in(folder).values())
                    entries.append((folder.stat().st_mtime, size, is_scratch, folder))
        total = sum(size for _, size, _, _ in entries)
        for used, size, is_scratch, folder in sorted(entries):
            if used < time.time() - _IDLE_SECONDS and (is_scratch or total > _MOST_BYTES):
                shutil.rmtree(folder, ignore_errors=True)
                total -= size


@dataclass(frozen=True)
class FileSet:
    """Files of the user's that workers need. A node that cannot see them gets a copy in its cache, under `key`."""

    key: str
    paths: dict[str, str]  # by the names that they have in a copy

    @classmethod
    def of(cls, paths: Mapping[str, Path]) -> "FileSet":
        return cls(digest(_digests(paths)), {name: str(path) for name, path in paths.items()})

    def is_unchanged(self) -> bool:
        with suppress(OSError):
            return digest(_digests(self.paths)) == self.key
        return False

    def find(self, cache: Cache) -> dict[str, Path] | None:
        """The files on this node: the originals where they are here and unchanged, or else the copy."""
        if self.is_unchanged():
            return {name: Path(path) for name, path in self.paths.items()}
        folder = cache.get(self.key)
        return {name: folder / name for name in self.paths} if folder else None

    def require(self, cache: Cache) -> dict[str, Path]:
        found = self.find(cache)
        if found is None:
            raise self._changed()
        return found

    def require_unchanged(self, found: Mapping[str, Path]) -> None:
        """`found` is what `require` gave."""
        if not FileSet(self.key, {name: str(path) for name, path in found.items()}).is_unchanged():
            raise self._changed()

    def _changed(self) -> JobFailed:
        return JobFailed(f"{next(iter(self.paths.values()))} or a file that goes with it changed while the job ran")
