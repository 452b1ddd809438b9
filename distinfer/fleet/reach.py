"""Whether a node shares the job's storage. Light enough to ask of every node before any work."""

import os
import secrets
import socket
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import pyarrow as pa

from distinfer.data.image_cells import image_bytes, image_files
from distinfer.data.input_file import InputFile
from distinfer.data.output.lease import claim_in
from distinfer.data.reader import Reader, Window
from distinfer.data.shards import Segment
from distinfer.data.storage import DISK, Stamp, Store
from distinfer.errors import Refused, RowFault
from distinfer.job.feed import ImageFeed
from distinfer.job.schema import Job

_ROWS_OF_A_FILE = 2


@dataclass(frozen=True)
class Storage:
    """`staging` has a name that only this run knows, so a node that finds it does not have a mere namesake."""

    inputs: Sequence[tuple[Store, Stamp]]  # a few of the files
    staging: str | None
    output: Store = DISK
    images: Sequence[tuple[Store, str]] = ()  # a few that rows point to, of which a node may have its own copies

    def refusal(self) -> Refused | None:
        node = socket.gethostname()
        stamped = [(store, stamp.path, stamp) for store, stamp in self.inputs]
        for store, path, stamp in (*stamped, *((store, path, None) for store, path in self.images)):
            try:
                with store.open(path) as file:
                    if stamp and not stamp.describes(store.stamp(path, file)):
                        return Refused(f"the node {node} has another {path}; {_advice(store)}", ("input",))
            except OSError as error:
                cause = store.explain(error)
                return Refused(f"the node {node} cannot read {path}: {cause}; {_advice(store)}", ("input",))
        if self.staging and (hindrance := self._hindrance(self.staging)):
            return Refused(
                f"the node {node} cannot write in this folder: {hindrance}; {_advice(self.output)}", ("output",)
            )
        return None

    def _hindrance(self, staging: str) -> str | None:
        if not self.output.is_remote:
            return None if os.access(staging, os.W_OK) else "it is missing or read-only there"
        try:
            if not self.output.exists(claim_in(staging)):
                return "this run's files are not there"
            self.output.put(f"{staging}/{secrets.token_hex(4)}.tmp")
        except OSError as error:
            return self.output.explain(error)
        return None


def _advice(store: Store) -> str:
    if store.is_remote:
        return "each node needs its own access to the store"
    return "use storage that all nodes have at the same path"


def some_images(job: Job, schema: pa.Schema, files: Sequence[InputFile]) -> list[tuple[Store, str]]:
    """Those that the first rows of the files point to, and that this machine has."""
    found: dict[str, Store] = {}
    for field in map(schema.field, _image_columns(job)):
        if "binary" in str(field.type) and not pa.types.is_struct(field.type):
            continue
        starts = (Segment(file, 0, min(file.rows, _ROWS_OF_A_FILE)) for file in files if file.rows)
        for window in Reader(pa.schema([field])).windows(starts, _ROWS_OF_A_FILE):
            for store, path in image_files(window, field.name):
                with suppress(OSError):
                    store.stamp(path)
                    found[path] = store
    return [(store, path) for path, store in found.items()]


def fetch_images(job: Job, window: Window) -> None:
    """Reads those that its rows point to, only to see that the storage answers."""
    for column in _image_columns(job):
        for _, path in image_files(window, column):
            with suppress(RowFault):
                image_bytes(path, "", window.stores)


def _image_columns(job: Job) -> list[str]:
    return [entry.image for entry in job.feed if isinstance(entry, ImageFeed)]
