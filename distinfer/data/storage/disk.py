"""The file system of this machine."""

import errno
import glob
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from distinfer.data.storage.store import Listing, Stamp, Store, is_hidden, lies_hidden
from distinfer.errors import one_line


@dataclass(frozen=True)
class Disk(Store):
    is_remote = False

    def find(self, location: str) -> Listing:
        if os.path.exists(location):
            matches, root = [location], location if os.path.isdir(location) else os.path.dirname(location)
        else:
            # The part that exists is taken literally, whatever characters it has.
            root = str(next(parent for parent in Path(location).parents if parent.is_dir()))
            found = glob.glob(os.path.relpath(location, root), root_dir=root, recursive=True)
            whole = {name: os.path.join(root, name) for name in found}
            matches = [path for name, path in whole.items() if not lies_hidden(Path(name).parts, os.path.isfile(path))]
        paths = (path for match in matches for path in (_walk(match) if os.path.isdir(match) else [match]))
        return Listing(root, matches, [self.stamp(path) for path in paths])

    def open(self, path: str) -> pa.NativeFile:
        self.stamp(path)  # opening a pipe would wait for ever
        return pa.OSFile(os.fsencode(path))

    def stamp(self, path: str, opened: pa.NativeFile | None = None) -> Stamp:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            raise OSError(errno.EISDIR, "Not a regular file", path)
        return Stamp(path, status.st_size, status.st_mtime_ns)

    def names(self, folder: str) -> set[str]:
        try:
            return set(os.listdir(folder))
        except FileNotFoundError:
            return set()

    def exists(self, path: str) -> bool:
        return os.path.exists(path)

    @contextmanager
    def create(self, path: str) -> Iterator[pa.NativeFile]:
        with pa.OSFile(os.fsencode(path), "wb") as file:
            yield file
        self.sync(path)

    def move(self, source: str, target: str) -> None:
        os.rename(source, target)

    def remove(self, path: str) -> None:
        with suppress(FileNotFoundError):
            os.unlink(path)

    def remove_folder(self, folder: str) -> None:
        shutil.rmtree(folder, ignore_errors=True)  # NFS keeps a file that a late worker has open

    def make_folder(self, folder: str) -> None:
        os.makedirs(folder, exist_ok=True)

    def sync(self, folder: str) -> None:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

    def explain(self, error: Exception) -> str:
        if not (isinstance(error, OSError) and error.errno):
            return one_line(error)
        return str(error.strerror) if error.filename else os.strerror(error.errno)  # pyarrow's text repeats the path


DISK = Disk()


def _walk(folder: str) -> Iterator[str]:
    def unreadable(error: OSError) -> None:
        raise error

    visited = set()
    for parent, folders, names in os.walk(folder, onerror=unreadable, followlinks=True):
        if (real := os.path.realpath(parent)) in visited:
            raise OSError(errno.ELOOP, "it is a link to a folder that the input holds already", parent)
        visited.add(real)
        folders[:] = [name for name in folders if not is_hidden(name)]
        yield from (os.path.join(parent, name) for name in names if not is_hidden(name, is_file=True))
