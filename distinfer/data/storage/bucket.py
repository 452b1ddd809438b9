"""One bucket of an object store."""

import datetime
import errno
import fnmatch
import functools
import glob
import os
import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import takewhile

import pyarrow as pa
from pyarrow import fs

from distinfer.data.storage.clients import CLIENTS, endpoint_of
from distinfer.data.storage.store import Listing, Stamp, Store, lies_hidden
from distinfer.errors import one_line
from distinfer.job.address import Address, without_credentials
from distinfer.job.storage import StoreOptions

_SECOND = 10**9
_SECRET_VARIABLES = (
    *("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"),
    *("AZURE_STORAGE_ACCOUNT_KEY", "AZURE_STORAGE_SAS_TOKEN"),
)
# pyarrow raises a plain OSError for all of these.
_DENIAL = re.compile(
    r"ACCESS_DENIED|INVALID_ACCESS_KEY_ID|SIGNATURE_DOES_NOT_MATCH|ExpiredToken|HTTP status 40[13]"
    r"|PERMISSION_DENIED|UNAUTHENTICATED|AuthenticationFailed|Authorization\w*(Failure|Mismatch)"
)
_CREDENTIALS = {
    "s3": "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE",
    "gs": "GOOGLE_APPLICATION_CREDENTIALS",
    "abfs": "AZURE_STORAGE_ACCOUNT_KEY or AZURE_STORAGE_SAS_TOKEN",
}
_connecting = threading.Lock()


@dataclass(frozen=True)
class Bucket(Store):
    is_remote = True
    most_moved_bytes = 5 << 30  # that S3 copies in one request

    address: Address
    options: StoreOptions

    @classmethod
    def at(cls, address: Address, options: StoreOptions) -> "Bucket":
        """The endpoint is settled here, so that all nodes use the driver's."""
        own = {name: getattr(options, name) for name in StoreOptions.model_fields}
        settled = StoreOptions(**own).model_copy(update={"endpoint": endpoint_of(address, options)})
        return cls(replace(address, key=""), settled)

    @property
    def client(self) -> fs.FileSystem:
        """It takes paths as `inner` gives them."""
        with _connecting:
            return _client(self, tuple(map(os.environ.get, (*_SECRET_VARIABLES, "AWS_PROFILE"))))

    def inner(self, path: str) -> str:
        return self.address.bucket.partition("@")[0] + path.removeprefix(self.address.root)

    def find(self, location: str) -> Listing:
        kind = self.client.get_file_info(self.inner(location)).type
        if kind == fs.FileType.File:
            return Listing(os.path.dirname(location), [location], [self.stamp(location)])
        parts = location.split("/")
        literal = len(parts if kind == fs.FileType.Directory else list(takewhile(_is_literal, parts)))
        root, pattern = "/".join(parts[:literal]), parts[literal:]
        files = [
            stamp
            for stamp in self.walk(root)
            if not lies_hidden(names := stamp.path[len(root) + 1 :].split("/")) and _matches(names, pattern)
        ]
        return Listing(root, [location] if kind == fs.FileType.Directory else [file.path for file in files], files)

    def walk(self, folder: str) -> list[Stamp]:
        """All files at any depth, hidden ones too."""
        inner = self.inner(folder)
        found = self.client.get_file_info(fs.FileSelector(inner, allow_not_found=True, recursive=True))
        return [_listed(folder + info.path.removeprefix(inner), info) for info in found if info.is_file]

    def open(self, path: str) -> pa.NativeFile:
        return self.client.open_input_file(self.inner(path))

    def stamp(self, path: str, opened: pa.NativeFile | None = None) -> Stamp:
        file = self.open(path) if opened is None else opened
        told = {name.lower(): value.decode(errors="replace") for name, value in file.metadata().items()}
        etag = told.get("etag", "").strip('"') or None
        if self.address.scheme != "s3":  # the others name the time in ways of their own
            return replace(_listed(path, self.client.get_file_info(self.inner(path))), etag=etag)
        return Stamp(
            path, file.size(), int(datetime.datetime.fromisoformat(told["last-modified"]).timestamp()) * _SECOND, etag
        )

    def names(self, folder: str) -> set[str]:
        found = self.client.get_file_info(fs.FileSelector(inner := self.inner(folder), allow_not_found=True))
        if not found and self.client.get_file_info(inner).is_file:
            raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR))
        return {info.base_name for info in found}

    def exists(self, path: str) -> bool:
        return bool(self.client.get_file_info(self.inner(path)).type != fs.FileType.NotFound)

    @contextmanager
    def create(self, path: str) -> Iterator[pa.NativeFile]:
        with self.client.open_output_stream(self.inner(path), compression=None) as file:
            yield file

    def move(self, source: str, target: str) -> None:
        self.client.copy_file(self.inner(source), self.inner(target))
        self.remove(source)

    def remove(self, path: str) -> None:
        with suppress(FileNotFoundError):
            self.client.delete_file(self.inner(path))

    def remove_folder(self, folder: str) -> None:
        with suppress(FileNotFoundError):
            self.client.delete_dir(self.inner(folder))

    def make_folder(self, folder: str) -> None:
        """A key needs none."""

    def sync(self, folder: str) -> None:
        """What the store has answered is durable."""

    def explain(self, error: Exception) -> str:
        text = without_credentials(str(error))
        if _DENIAL.search(text):
            return f"access is denied; check {_CREDENTIALS[self.address.scheme]}, or set 'anonymous' if it is public"
        for secret in (*(self.address.login or ()), self.address.query, *map(os.environ.get, _SECRET_VARIABLES)):
            text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "***", text) if secret else text
        return "there is no such object" if isinstance(error, FileNotFoundError) else one_line(text)


@functools.lru_cache(maxsize=32)
def _client(bucket: Bucket, credentials: tuple[str | None, ...]) -> fs.FileSystem:
    """Kept for its connections, until the environment has other `credentials`."""
    return CLIENTS[bucket.address.scheme](bucket.address, bucket.options)


def _listed(path: str, info: fs.FileInfo) -> Stamp:
    # Some stores list a finer time than they tell for one object.
    return Stamp(path, info.size, (info.mtime_ns or 0) // _SECOND * _SECOND)


def _is_literal(name: str) -> bool:
    return not glob.has_magic(name)


def _matches(names: Sequence[str], pattern: Sequence[str]) -> bool:
    """Whether the pattern names this file, or a folder above it."""
    if not (pattern and names):
        return not pattern
    if pattern[0] == "**":
        return _matches(names, pattern[1:]) or _matches(names[1:], pattern)
    return fnmatch.fnmatchcase(names[0], pattern[0]) and _matches(names[1:], pattern[1:])
