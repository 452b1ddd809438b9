"""The protocol by which analysis asks a backend what it can run."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    import onnx_ir as ir


class Support(Protocol):
    name: str
    on_gpu: bool
    needs_shapes: bool  # whether it compiles for ranges of shapes

    def accepts(self, node: ir.Node) -> bool:
        """A quick answer from the node alone."""

    def refusals(self, graph: Path) -> dict[str, str]:
        """The final answer on a saved subgraph: a reason by node name, or under "" for the whole of it."""
