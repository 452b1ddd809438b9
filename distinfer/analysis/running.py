"""Runs a list of passes, and says which one failed."""

from collections.abc import Mapping

from distinfer.errors import DistinferError, Refused, RowFault, one_line
from distinfer.program.graph import Program
from distinfer.program.support import Pass


def run_passes(program: Program, passes: Mapping[str, Pass]) -> dict[str, int]:
    """Returns each one's count of changes."""
    changes: dict[str, int] = {}
    for name, run in passes.items():
        try:
            changes[name] = run(program)
        except (DistinferError, OSError, RowFault):
            raise
        except Exception as error:
            done, cause = ", ".join(changes) or "none", one_line(error.__cause__ or error)
            raise Refused(f"the pass '{name}' failed (passes before it: {done}): {cause}", ("model",)) from error
    return changes
