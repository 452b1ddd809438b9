"""The protocol by which analysis asks a backend what it can run."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

from distinfer.program.plan import Partition

if TYPE_CHECKING:
    import onnx_ir as ir


class Support(Protocol):
    name: str
    on_gpu: bool
    needs_shapes: bool  # whether it compiles for ranges of shapes

    def accepts(self, node: ir.Node) -> bool:
        """A quick answer from the node alone."""

    def refusals(self, partition: Partition) -> dict[str, str]:
        """The final answer on a partition: a reason by node name, or under "" for the whole of it."""
