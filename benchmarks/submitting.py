"""Times `distinfer submit` as a whole process."""

import json
import os
import shutil
import sys

from benchmarks.processes import Run, run
from tests.support.jobs import Workspace


def timed(work: Workspace, *overrides: str, cold: bool = False, resume: bool = False) -> tuple[Run, dict]:
    """With its summary. The cache is the one that DISTINFER_CACHE names."""
    if cold:
        shutil.rmtree(os.environ["DISTINFER_CACHE"], ignore_errors=True)
    if not resume:
        shutil.rmtree(work.output, ignore_errors=True)
    ended = run(sys.executable, "-m", "distinfer", "submit", work.file, "--json", *overrides)
    return ended, json.loads(ended.output)


def read_through(work: Workspace) -> None:
    """Brings the input into the page cache, so that no run pays for the disk and spares the next."""
    for path in work.input.rglob("*"):
        if path.is_file():
            path.read_bytes()
