"""What the pass over a text file finds. That of a large file is kept, so that resuming does not read it again."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import pyarrow as pa
import pyarrow.ipc

from distinfer.cache import Cache
from distinfer.data.formats.text_types import joined


@dataclass
class Findings:
    """Of one block, or of several that follow each other."""

    blocks: list[int]
    types: dict[str, pa.DataType]
    malformed: int = 0  # rows that are skipped
    empty: int = 0
    why_text: dict[str, str] = field(default_factory=dict)
    offsets: list[int] = field(default_factory=list)  # of each block, and of the end
    # By reader option, a value that could be read otherwise; or None, once any value has shown the default right.
    doubts: dict[str, str | None] = field(default_factory=dict)

    def add(self, later: "Findings") -> None:
        self.blocks += later.blocks
        self.malformed += later.malformed
        self.empty += later.empty
        for option, value in later.doubts.items():
            self.doubt(option, value)
        self.why_text = later.why_text | self.why_text
        for name, kind in later.types.items():
            self.types[name] = joined(self.types.get(name, kind), kind)

    def doubt(self, option: str, value: str | None) -> None:
        self.doubts[option] = value and self.doubts.get(option, value)

    def notes(self, path: str) -> tuple[str, ...]:
        counts = {"malformed": self.malformed, "empty_rows": self.empty}
        return tuple(f"{n:,} rows of {path} are left out, as 'input.{key}' is 'skip'" for key, n in counts.items() if n)


def remembered(key: str, scan: Callable[[], Findings]) -> Findings:
    if folder := (cache := Cache()).get(key):
        schema = pa.ipc.read_schema(pa.py_buffer((folder / "types").read_bytes()))
        types = {column.name: column.type for column in schema}
        return Findings(**json.loads((folder / "findings.json").read_bytes()) | {"types": types})
    found = scan()

    def write(folder: Path) -> None:
        (folder / "types").write_bytes(pa.schema(found.types).serialize())
        (folder / "findings.json").write_text(json.dumps(vars(found) | {"types": None}))

    cache.add(write, key)
    return found
