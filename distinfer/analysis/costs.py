"""Estimates what a run of nodes costs in time and in memory, and what crosses a cut."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from distinfer.analysis.observer import Seen
from distinfer.program.graph import reads

Sizes = Callable[[ir.Value], Seen | None]
# How many operations fit in the time that it takes to move a byte through memory, on a CPU and on a GPU.
_OPERATIONS_A_BYTE = {False: 2.0, True: 50.0}
_TO_ANOTHER_RANK = 10  # times as slow as through memory
_VIEWS = {"Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity", "Shape", "Size"}
_LOOK_UPS = {"Gather", "GatherND", "GatherElements", "Slice"}
_SCRATCH_FACTOR = 2  # a node's own results, and the scratch space and slack of a backend


def _bytes(seen: Seen | None) -> int:
    return math.prod(seen.shape) * seen.dtype.itemsize if seen else 0


def node_time(node: ir.Node, sizes: Sizes, on_gpu: bool) -> float:
    """In arithmetic operations, or what would take as long."""
    if node.op_type in _VIEWS:
        return 0.0
    given = [seen for value in reads(node) if (seen := sizes(value))]
    made = [seen for value in node.outputs if value.name and (seen := sizes(value))]
    moved = sum(map(_bytes, made)) * 2 if node.op_type in _LOOK_UPS else sum(map(_bytes, given + made))
    arithmetic = 2 * _products(node, [seen.shape for seen in given], made[0].shape) if len(given) > 1 and made else 0
    return max(arithmetic, moved * _OPERATIONS_A_BYTE[on_gpu])


def _products(node: ir.Node, given: list[tuple[int, ...]], made: tuple[int, ...]) -> int:
    first, second = given[0], given[1]
    if "MatMul" in node.op_type and first:
        return math.prod(made) * first[-1]
    if node.op_type == "Gemm":
        return math.prod(made) * first[0 if node.attributes.get_int("transA", 0) else 1]
    if node.op_type in ("Conv", "ConvInteger", "ConvTranspose"):
        return math.prod(first if node.op_type == "ConvTranspose" else made) * math.prod(second[1:])
    if node.op_type == "Attention" and len(second) > 2:
        return 2 * math.prod(first) * second[-2]
    if node.op_type in ("LSTM", "GRU", "RNN"):
        return math.prod(first[:2]) * sum(map(math.prod, given[1:3]))
    return 0


def transfer_time(on_gpu: bool) -> float:
    """For one byte, in the unit of `node_time`."""
    return _TO_ANOTHER_RANK * _OPERATIONS_A_BYTE[on_gpu]


def lifetimes(nodes: Sequence[ir.Node]) -> dict[ir.Value, tuple[int, int]]:
    """For each tensor that one of the nodes makes and a later one reads: the positions of its maker and last reader."""
    position = {node: number for number, node in enumerate(nodes)}
    return {
        value: (position[maker], number)
        for number, node in enumerate(nodes)
        for value in reads(node)
        if (maker := value.producer()) is not None and maker in position
    }


def live_bytes(nodes: Sequence[ir.Node], sizes: Sizes) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
    """At each place between nodes, the bytes that are alive across it, and whether all of them can be sent."""
    changes = np.zeros((2, len(nodes) + 2))
    for value, (made, last_read) in lifetimes(nodes).items():
        seen = sizes(value)
        entry = [_bytes(seen), seen is None or seen.dtype == object]
        changes[:, made + 1] += entry
        changes[:, last_read + 1] -= entry
    totals = changes.cumsum(axis=1)[:, :-1]
    return totals[0], totals[1] == 0


def activation_bytes(live: NDArray[np.float64]) -> int:
    return int(_SCRATCH_FACTOR * live.max(initial=0))
