"""Whether a node shares the job's storage. Light enough to ask of every node before any work."""

import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass

from distinfer.errors import Refused

_ADVICE = "use storage that all nodes have at the same path"


@dataclass(frozen=True)
class Storage:
    """`staging` has a name that only this run knows, so a node that finds it does not have a mere namesake."""

    inputs: Sequence[tuple[str, int, int]]  # a few files, each with its size and time
    staging: str | None

    def refusal(self) -> Refused | None:
        node = socket.gethostname()
        for path, size, modified_ns in self.inputs:
            status = os.stat(path) if os.access(path, os.R_OK) else None
            if status is None or (status.st_size, status.st_mtime_ns) != (size, modified_ns):
                return Refused(
                    f"the node {node} {'has another' if status else 'cannot read'} {path}; {_ADVICE}", ("input",)
                )
        if self.staging and not os.access(self.staging, os.W_OK):
            return Refused(f"the node {node} cannot write in this folder; {_ADVICE}", ("output",))
        return None
