"""Measures the values that tensors take on the job's own rows."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import onnx_ir as ir

from distinfer.analysis.observer import Arrays, Evaluate
from distinfer.analysis.quantise import quantisable
from distinfer.analysis.simplify import remove_unused
from distinfer.program.graph import Builder, Program, name_of, reads
from distinfer.program.lowering import Ranges

_LARGEST_SAFE = 8192.0  # an eighth of what fp16 holds
_OFFSET, _OFFSET_IN_SPREADS = 16.0, 4.0


def calibrate(program: Program, batches: Iterable[Arrays], evaluate: Evaluate) -> Ranges:
    """The ranges of what could be quantised. Changes the program."""
    inputs = [value for node in quantisable(program) if (value := node.inputs[0]) is not None]
    ranges: Ranges = {}
    for found in _measure(program, inputs, batches, evaluate):
        for name, (low, high) in found.items():
            before = ranges.get(name, (low, high))
            ranges[name] = min(low, before[0]), max(high, before[1])
    return ranges


def find_sensitive(program: Program, rows: Iterable[Arrays], evaluate: Evaluate) -> list[str]:
    """Tensors that would overflow as halves, or lie so far from zero that their differences would be lost."""
    values = (value for node in program.graph for value in (*reads(node), *node.outputs))
    floats = [value for value in values if value.dtype == ir.DataType.FLOAT and value.const_value is None]
    return sorted(
        {
            name
            for found in _measure(program, floats, rows, evaluate)
            for name, (low, high) in found.items()
            if max(-low, high) > _LARGEST_SAFE or max(low, -high) > max(_OFFSET, _OFFSET_IN_SPREADS * (high - low))
        }
    )


def _measure(
    program: Program, values: Sequence[ir.Value], batches: Iterable[Arrays], evaluate: Evaluate
) -> Iterator[Ranges]:
    build = Builder(program, "measure")
    ends = {name_of(v): [build(op, v, keepdims=0) for op in ("ReduceMin", "ReduceMax")] for v in dict.fromkeys(values)}
    if not ends:
        return
    program.graph.outputs[:] = [end for pair in ends.values() for end in pair]
    remove_unused(program)
    run = evaluate(program)
    for batch in batches:
        found = run(batch)
        pairs = {name: (float(found[name_of(low)]), float(found[name_of(high)])) for name, (low, high) in ends.items()}
        yield {name: pair for name, pair in pairs.items() if np.isfinite(pair).all()}
