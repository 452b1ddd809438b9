"""Finds the bytes of the image that a cell holds or points to."""

import errno
import os
import posixpath
from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from distinfer.data.reader import Window
from distinfer.data.storage import Store, Stores
from distinfer.errors import JobFailed, RowFault, byte_size, one_line
from distinfer.job.address import SCHEMES, Address, without_credentials

_MOST_BYTES = 256_000_000
_MOST_KEY_BYTES = 1024
_ABOUT_THE_PATH = (errno.ENOENT, errno.EISDIR, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP)


def image_bytes(cell: Any, folder: str, stores: Stores) -> bytes:
    """`cell` is bytes, a path, an address or a `{bytes, path}` struct. `folder` and `stores` are its window's.

    Raises RowFault, whose text follows "the image ...", or JobFailed for a fault of the storage.
    """
    if not (cell := _content_or_path(cell)):
        raise RowFault("is null" if cell is None else "is empty")
    if isinstance(cell, bytes):
        return cell
    path = _located(cell, folder)
    try:
        store = stores.holding(path)
    except KeyError:
        raise RowFault(f"is at {one_line(path, 200)}, in a bucket that 'input.buckets' does not list") from None
    try:
        with store.open(path) as file:
            if file.size() > _MOST_BYTES:
                raise RowFault(f"has {byte_size(file.size())}; the limit is {byte_size(_MOST_BYTES)}")
            return bytes(file.read())
    except (OSError, pa.ArrowException) as error:
        if isinstance(error, FileNotFoundError) or getattr(error, "errno", None) in _ABOUT_THE_PATH:
            raise RowFault(f"cannot be read: {store.explain(error)}: {_shown(cell)}") from None
        raise JobFailed(f"cannot read the image {path}: {store.explain(error)}") from None


def image_files(window: Window, column: str) -> Iterator[tuple[Store, str]]:
    """Those that the window's rows point to, whether they exist or not."""
    for cell, folder in zip(window.column(column).to_pylist(), window.folders(), strict=True):
        if isinstance(path := _content_or_path(cell), str) and path:
            with suppress(RowFault, KeyError):
                yield window.stores.holding(path := _located(path, folder)), path


def _content_or_path(cell: Any) -> Any:
    return cell.get("bytes") or cell.get("path") if isinstance(cell, dict) else cell


def _located(cell: str, folder: str) -> str:
    """A row's own login and query are dropped, since they could name another server."""
    path = unquote(cell.removeprefix("file://")) if cell.startswith("file://") else cell
    if "\0" in path:
        raise RowFault("has a path with a null byte")
    if (address := Address.parse(path) or Address.parse(os.path.join(folder, path))) is None:
        return os.path.join(folder, path)
    if address.scheme not in SCHEMES:
        raise RowFault(f"is at a '{address.scheme}://' address, which is not fetched; download it first")
    key = posixpath.normpath(address.key)
    if key.partition("/")[0] in (".", "..") or len(key.encode()) > _MOST_KEY_BYTES:
        raise RowFault(f"has a path that names no object: {_shown(cell)}")
    return f"{address.root}/{key}"


def _shown(cell: str) -> str:
    return one_line(without_credentials(cell), 200)
