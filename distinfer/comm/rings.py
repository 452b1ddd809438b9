"""Opens the communicators that a rank needs."""

import os

from distinfer.comm.communicator import Communicator
from distinfer.comm.host import HostCommunicator
from distinfer.comm.post import Post
from distinfer.program.rings import Rings


def pose_as_own_host(rank: int) -> None:
    """NCCL refuses two ranks on one GPU, unless it takes them for different machines and connects them by socket."""
    os.environ.update(NCCL_HOSTID=f"distinfer-rank-{rank}", NCCL_SOCKET_IFNAME="lo")


class Communicators:
    """Each is made once, and outlives a plan that fails its check."""

    def __init__(self, rings: Rings, post: Post) -> None:
        self._rings, self._post = rings, post
        self._open: dict[tuple[int, bool], Communicator] = {}

    def open(self, on_gpu: bool) -> dict[int, Communicator]:
        """All ranks go up the ids, so the lowest ring that anyone waits for always has all its members."""
        kind: type[Communicator] = HostCommunicator
        if on_gpu:
            from distinfer.comm.nccl import NcclCommunicator as kind
        own = sorted(ring for ring, members in self._rings.items() if self._post.rank in members)
        for ring in own:
            if (ring, on_gpu) not in self._open:
                self._open[ring, on_gpu] = kind(ring, self._rings[ring], self._post)
        return {ring: self._open[ring, on_gpu] for ring in own}
