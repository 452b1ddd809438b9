"""Collectives on the CPU, with the tensors themselves as the messages."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from distinfer.comm.communicator import Communicator, require_one_shape
from distinfer.program.plan import Collective

if TYPE_CHECKING:
    from distinfer.backends.cuda import Stream

_REDUCTIONS = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}


class HostCommunicator(Communicator):
    def run(self, step: Collective, arrays: Sequence[Any], stream: Stream | None) -> Sequence[Any]:
        silent = step.kind == "broadcast" and self.position != step.peer
        heard = self.exchange(step, None if silent else list(arrays))
        if step.is_pairwise or step.kind == "broadcast":
            return heard[0 if step.is_pairwise else step.peer] if heard else []
        parts = [message[0] for message in heard]
        if step.kind == "all_gather":
            return [np.concatenate(parts, step.axis)]
        require_one_shape([part.shape for part in parts])
        # In the ring's order, so that every rank gets the very same bits.
        total = np.asarray(functools.reduce(_REDUCTIONS[step.op], parts))
        if step.kind == "all_reduce":
            return [total]
        length = total.shape[step.axis]
        return [total.take(np.arange(length)[self.share_of(length)], step.axis)]
