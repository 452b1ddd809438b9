"""Runs lists of passes as the user's settings have them, and says which one failed."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from distinfer.analysis.drawing import to_dot
from distinfer.errors import DistinferError, Refused, one_line
from distinfer.job.settings import Passes
from distinfer.program.graph import Program
from distinfer.program.support import Pass


@dataclass(frozen=True)
class PassRunner:
    """`added` are the user's own."""

    options: Passes = field(default_factory=Passes)
    added: Mapping[str, Pass] = field(default_factory=dict)
    _numbers: Iterator[int] = field(default_factory=itertools.count)

    def __call__(self, program: Program, passes: Mapping[str, Pass]) -> dict[str, int]:
        """Returns the count of changes of each that ran."""
        changes: dict[str, int] = {}
        for name, run in passes.items():
            if not self.options.runs(name):
                continue
            try:
                changes[name] = int(run(program) or 0)
            except (DistinferError, OSError):
                raise
            except Exception as error:
                done, cause = ", ".join(changes) or "none", one_line(error.__cause__ or error)
                raise Refused(f"the pass '{name}' failed (passes before it: {done}): {cause}", ("model",)) from error
            if self.options.dump:
                self._dump(program, name, Path(self.options.dump))
        return changes

    def _dump(self, program: Program, name: str, folder: Path) -> None:
        stem = "".join(letter if letter.isalnum() else "-" for letter in name)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / f"{next(self._numbers):02}-{stem}.dot").write_text(to_dot(program), "utf-8")
        except OSError as error:
            raise Refused(f"cannot write in {folder}: {error.strerror}", ("passes", "dump")) from None
