"""Whether a node shares the job's storage. Light enough to ask of every node before any work."""

import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass

from distinfer.data.storage import Stamp, Store
from distinfer.errors import Refused

_ADVICE = "use storage that all nodes have at the same path"


@dataclass(frozen=True)
class Storage:
    """`staging` has a name that only this run knows, so a node that finds it does not have a mere namesake."""

    inputs: Sequence[tuple[Store, Stamp]]  # a few of the files
    staging: str | None

    def refusal(self) -> Refused | None:
        node = socket.gethostname()
        for store, stamp in self.inputs:
            advice = "each node needs its own access to the store" if store.is_remote else _ADVICE
            try:
                with store.open(stamp.path) as file:
                    if not stamp.describes(store.stamp(stamp.path, file)):
                        return Refused(f"the node {node} has another {stamp.path}; {advice}", ("input",))
            except OSError as error:
                return Refused(
                    f"the node {node} cannot read {stamp.path}: {store.explain(error)}; {advice}", ("input",)
                )
        if self.staging and not os.access(self.staging, os.W_OK):
            return Refused(f"the node {node} cannot write in this folder; {_ADVICE}", ("output",))
        return None
