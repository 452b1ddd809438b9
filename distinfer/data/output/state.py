"""The job state that an output folder holds. docs/output.md describes the format."""

import base64
import json
import os
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
import pyarrow.ipc

from distinfer.data.storage import Stamp
from distinfer.errors import Refused

FORMAT = 1


@dataclass(frozen=True, slots=True)
class StoredShard:
    key: str
    ranges: tuple[tuple[Stamp, int, int], ...]  # a file, and the rows from and up to
    accepted: bool = False  # part of a run that succeeded, so its failed rows no longer count

    @property
    def rows(self) -> int:
        return sum(stop - start for _, start, stop in self.ranges)


@dataclass(frozen=True)
class State:
    fingerprint: dict[str, str]
    model: str
    revision: str | None
    folder: str  # where the output was, to recognise inputs that moved along with it
    suffix: str
    schema: pa.Schema | None
    shards: list[StoredShard]
    chosen: dict[str, Any] = field(default_factory=dict)  # what the first run measured, and later ones keep

    def encode(self) -> bytes:
        files = {
            stamp: n for n, stamp in enumerate(dict.fromkeys(s for shard in self.shards for s, _, _ in shard.ranges))
        }
        document = {
            "format": FORMAT,
            "fingerprint": self.fingerprint,
            "model": self.model,
            "revision": self.revision,
            "folder": self.folder,
            "suffix": self.suffix,
            "schema": None if self.schema is None else base64.b64encode(self.schema.serialize()).decode(),
            "chosen": self.chosen,
            "files": [[s.path, s.size, s.modified_ns, *([s.etag] if s.etag else [])] for s in files],
            "shards": [
                [shard.key, shard.accepted, [[files[stamp], start, stop] for stamp, start, stop in shard.ranges]]
                for shard in self.shards
            ],
        }
        return json.dumps(document, separators=(",", ":")).encode()

    @classmethod
    def decode(cls, content: bytes, path: str) -> "State":
        try:
            document = json.loads(content)
            if document["format"] != FORMAT:
                raise Refused(f"{path} has format {document['format']}; upgrade distinfer to open it", ("output",))
            files = [Stamp(*file) for file in document["files"]]
            shards = [
                StoredShard(key, tuple((files[file], start, stop) for file, start, stop in ranges), accepted)
                for key, accepted, ranges in document["shards"]
            ]
            # These become names of files that are deleted.
            if not all(shard.key.isdecimal() for shard in shards) or os.sep in document["suffix"]:
                raise ValueError("a part's name")
            schema = document["schema"] and pa.ipc.read_schema(pa.py_buffer(base64.b64decode(document["schema"])))
            fields = (document[key] for key in ("fingerprint", "model", "revision", "folder", "suffix"))
            return cls(*fields, schema, shards, dict(document.get("chosen", {})))  # type: ignore[call-arg]
        except (ValueError, KeyError, IndexError, TypeError, AttributeError, pa.ArrowException):
            raise Refused(
                f"the job state {path} is damaged; move the output away to start afresh", ("output",)
            ) from None
