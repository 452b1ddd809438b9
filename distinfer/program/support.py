"""The protocol by which analysis asks a backend what it can run, and in what form."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

from distinfer.program.lowering import Lowering
from distinfer.program.plan import Partition

if TYPE_CHECKING:
    import onnx_ir as ir

# A pass changes the program in place, and returns how many changes it made.
Pass = Callable[["ir.Model"], int]


class Support(Protocol):
    name: str
    on_gpu: bool
    needs_shapes: bool  # whether it compiles for ranges of shapes

    def accepts(self, node: ir.Node) -> bool:
        """A quick answer from the node alone."""

    def passes(self, lowering: Lowering) -> dict[str, Pass]:
        """From a plain partition to the form that it runs."""

    def refusals(self, partition: Partition) -> dict[str, str]:
        """The final answer on a partition: a reason by node name, or under "" for the whole of it."""
