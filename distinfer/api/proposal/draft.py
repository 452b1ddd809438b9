"""A job in the making, with a comment on each choice, and its text."""

import json
import math
import re
from dataclasses import dataclass, field
from typing import Any

from distinfer.errors import KeyPath, one_line
from distinfer.job import yaml_file


@dataclass
class JobDraft:
    values: dict[str, Any]
    comments: dict[KeyPath, list[str]] = field(default_factory=dict)  # by the key or entry that they stand above
    doubts: list[str] = field(default_factory=list)

    def explain(self, at: KeyPath, comment: str) -> None:
        self.comments.setdefault(at, []).append(comment)

    def doubt(self, at: KeyPath, comment: str) -> None:
        """A choice that the user should look at."""
        self.explain(at, f"CHECK: {comment}")
        self.doubts.append(comment)

    def text(self) -> str:
        lines = self._above(())
        for key, value in self.values.items():
            lines += self._above((key,))
            if key not in ("feed", "fetch"):
                lines.append(f"{key}: {_flow(value)}")
                continue
            lines.append(f"{key}:")
            for name, entry in value.items() if key == "fetch" else enumerate(value):
                lines += [f"  {comment}" for comment in self._above((key, name))]
                lines.append(f"  {f'{_flow(name)}:' if key == 'fetch' else '-'} {_flow(entry)}")
        return "\n".join(lines)

    def _above(self, at: KeyPath) -> list[str]:
        return [f"# {one_line(comment)}" for comment in dict.fromkeys(self.comments.get(at, ()))]


def _flow(value: Any) -> str:
    if isinstance(value, dict):
        return f"{{{', '.join(f'{_flow(key)}: {_flow(inner)}' for key, inner in value.items())}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(_flow, value))}]"
    if not isinstance(value, str):
        return ".nan" if math.isnan(value) else json.dumps(value)
    is_plain = re.fullmatch(r"[\w/][\w./:@=*-]*(?<!:)", value) and yaml_file.parse(value)[0] == value
    return value if is_plain else json.dumps(value, ensure_ascii=not value.isprintable())
