"""Compiles the job's pre- and post-processing into the graph, so that it runs on the device."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from distinfer.analysis.widening import widen
from distinfer.errors import Refused
from distinfer.program.edits import LIKELIHOOD_STEPS, ROUNDING_STEPS, Edits, Pixels, Tail
from distinfer.program.graph import Builder, Program, values_by_name
from distinfer.program.signature import is_exotic

PREFIX = "job"
_FLOAT, _INT = ir.DataType.FLOAT, ir.DataType.INT64
_OPSET, _IR_VERSION = 18, 9
_OPSET_OF_INDEXING = 11
_SMALLEST_NORM = 1e-12


def share_out(edits: Edits, programs: Sequence[Program]) -> list[Edits]:
    """Each fetch goes to the first program that has its tensor as an input or output, or to the only one."""
    ends = [{value.name for value in (*program.graph.inputs, *program.graph.outputs)} for program in programs]
    owners = {tail: next((n for n, names in enumerate(ends) if tail.tensor in names), 0) for tail in edits.tails}
    inputs = {value.name: value for program in programs for value in program.graph.inputs}
    shares = []
    for number, program in enumerate(programs):
        tails, own = tuple(tail for tail in edits.tails if owners[tail] == number), ends[number]
        for name in sorted({name for tail in tails for name in tail.inputs if name in inputs} - own):
            program.graph.inputs.append(ir.Value(name=name, type=inputs[name].type, shape=inputs[name].shape))
        constants = {name: data for name, data in edits.constants.items() if name in own}
        pixels = {name: how for name, how in edits.pixels.items() if name in own}
        shares.append(replace(edits, tails=tails, constants=constants, pixels=pixels))
    return shares


def add_job_steps(program: Program, edits: Edits) -> int:
    """Afterwards every input is per row and the outputs are the tails'. Returns how many nodes it added."""
    graph, before = program.graph, len(program.graph)
    widen(program)
    build, values = Builder(program, PREFIX), values_by_name(program)
    for mask in sorted({tail.mask for tail in edits.tails if tail.mask and tail.mask not in values}):
        values[mask] = ir.val(mask, ir.DataType.INT64, [None, None])
        graph.inputs.append(values[mask])
    graph.outputs.clear()
    for tail in edits.tails:
        _add_tail(build, tail, values)
    for name, data in edits.constants.items():
        value = values[name]
        value.replace_all_uses_with(build.constant(data, value.dtype or _FLOAT))
        graph.inputs.remove(value)
    for value in [value for value in graph.inputs if value.name not in edits.pixels]:
        if _is_exotic(value) or value.name in edits.half_inputs:
            _take_as(build, value, _FLOAT if _is_exotic(value) else ir.DataType.FLOAT16)
    for name, pixels in edits.pixels.items():
        _take_pixels(build, values[name], pixels)
    graph.sort()
    return len(graph) - before


def steps_alone(tail: Tail, dtype: str, row_shape: Sequence[int | None]) -> Program:
    """A program that takes the tail's tensor and applies its steps."""
    given = ir.val(tail.tensor, ir.DataType.from_numpy(np.dtype(dtype)), ir.Shape([None, *row_shape]))
    graph = ir.Graph([given], [], nodes=[], opset_imports={"": _OPSET}, name="steps")
    add_job_steps(program := ir.Model(graph, ir_version=_IR_VERSION), Edits((tail,)))
    return program


def _take_as(build: Builder, given: ir.Value, dtype: ir.DataType) -> None:
    other = ir.val(given.name, dtype, given.shape)
    given.replace_all_uses_with(build.cast(other, given.dtype or _FLOAT))
    build.graph.inputs[list(build.graph.inputs).index(given)] = other


def _take_pixels(build: Builder, image: ir.Value, pixels: Pixels) -> None:
    dims = list(image.shape or [None] * 4)
    rows, height, width = (dims[0], *dims[2:]) if pixels.channels_first else dims[:3]
    encoded = ir.val(image.name, ir.DataType.UINT8, ir.Shape([rows, height, width, len(pixels.factor)]))
    per_channel = (-1, 1, 1) if pixels.channels_first else (-1,)
    result = build.cast(encoded, _FLOAT)
    if pixels.channels_first:
        result = build("Transpose", result, perm=[0, 3, 1, 2])
    for op_type, numbers in (("Mul", pixels.factor), ("Add", pixels.offset)):
        result = build(op_type, result, build.constant(np.reshape(numbers, per_channel), _FLOAT))
    result.dtype = _FLOAT
    image.replace_all_uses_with(build.cast(result, image.dtype or _FLOAT))
    build.graph.inputs[list(build.graph.inputs).index(image)] = encoded


def _add_tail(build: Builder, tail: Tail, values: dict[str, ir.Value]) -> None:
    def output(name: str, value: ir.Value) -> None:
        result = build("Identity", value)
        result.name = name
        build.graph.outputs.append(result)

    value = values[tail.tensor]
    dtype = ir.DataType.DOUBLE if value.dtype == ir.DataType.DOUBLE else _FLOAT
    if tail.applies("mean_pool", "normalize", "softmax", "sigmoid", *LIKELIHOOD_STEPS) or _is_exotic(value):
        value = build.cast(value, dtype)
    if (tail.counts or tail.applies(*LIKELIHOOD_STEPS)) and build.opset < _OPSET_OF_INDEXING:
        cause = f"this needs a model of opset {_OPSET_OF_INDEXING} or later, and it has {build.opset}"
        raise Refused(cause, ("fetch", tail.name))
    if tail.counts and tail.length:
        counts = build("Reshape", build.cast(values[tail.counts], _INT), build.constant([-1]))
        value, counts = _unpacked(build, value, counts) if tail.is_packed else (value, counts)
        output(tail.length, counts)
    guards, rounded = iter(tail.guards), False
    for step, argument in tail.steps:
        if step in ROUNDING_STEPS and not rounded:
            output(tail.checked, value)
            rounded = True
        if step in ROUNDING_STEPS:
            output(next(guards), _extremes(build, value))
        if step == "top_k":
            assert tail.classes
            value, indices = _top_k(build, value, int(argument or 1))
            output(tail.classes, indices)
        elif step == "cast":
            value = build.cast(value, ir.DataType.from_numpy(np.dtype(str(argument))))
        elif step == "mean_pool":
            value = _mean_pool(build, value, values[tail.mask] if tail.mask else None, dtype)
        elif step in LIKELIHOOD_STEPS:
            ids = values[str(argument)]
            value, count = _log_likelihood(build, value, ids, values[tail.mask] if tail.mask else None, dtype)
            value = build("Exp", build("Div", build("Neg", value), count)) if step == "perplexity" else value
        elif step == "cls_pool":
            value = build("Gather", value, build.constant(0), axis=1)
        elif step == "normalize":
            norm = build("ReduceL2", value, axes=[-1], keepdims=1)
            value = build("Div", value, build("Max", norm, build.constant(_SMALLEST_NORM, dtype)))
        elif step == "softmax":
            value = build("Softmax", value, axis=-1)
        elif step == "sigmoid":
            value = build("Sigmoid", value)
        else:
            value = build("ArgMax", value, axis=-1, keepdims=0)
    output(tail.value, value)


def _is_exotic(value: ir.Value) -> bool:
    return bool(value.dtype and is_exotic(value.dtype.numpy()))


def _extremes(build: Builder, value: ir.Value) -> ir.Value:
    rows = build("Flatten", build.cast(value, _FLOAT), axis=1)
    return build("Concat", *(build(op, rows, axes=[1]) for op in ("ReduceL1", "ReduceMin", "ReduceMax")), axis=1)


def _mean_pool(build: Builder, tokens: ir.Value, mask: ir.Value | None, dtype: ir.DataType) -> ir.Value:
    if mask is None:
        return build("ReduceMean", tokens, axes=[1], keepdims=0)
    weights = build.cast(mask, dtype)
    count = build("Max", build("ReduceSum", weights, axes=[1], keepdims=1), build.constant(_SMALLEST_NORM, dtype))
    total = build("MatMul", build("Unsqueeze", weights, axes=[1]), tokens)
    return build("Div", build("Squeeze", total, axes=[1]), count)


def _log_likelihood(
    build: Builder, logits: ir.Value, ids: ir.Value, mask: ir.Value | None, dtype: ir.DataType
) -> tuple[ir.Value, ir.Value]:
    """Each row's sum of log p(token | those before it), and the number of terms. The first token has none."""

    def tokens(value: ir.Value, start: int, stop: int = np.iinfo(np.int32).max) -> ir.Value:
        return build("Slice", value, *(build.constant([number]) for number in (start, stop, 1)))

    # The ids are rotated, since to cut the far larger logits would copy them.
    ids = build.cast(ids, _INT)
    following = build("Unsqueeze", build("Concat", tokens(ids, 1), tokens(ids, 0, 1), axis=1), axes=[2])
    chosen = build("GatherElements", build("LogSoftmax", logits, axis=2), following, axis=2)
    terms = tokens(build("Squeeze", chosen, axes=[2]), 0, -1)
    real = build.cast(mask or build("Equal", ids, ids), ir.DataType.BOOL)
    counted = build("And", tokens(real, 1), tokens(real, 0, -1))
    parts = (build("Where", counted, terms, build.constant(0, dtype)), build.cast(counted, dtype))
    total, count = (build("ReduceSum", part, axes=[1], keepdims=0) for part in parts)
    return total, count


def _unpacked(build: Builder, entries: ir.Value, counts: ir.Value) -> tuple[ir.Value, ir.Value]:
    """From [all entries, ...] to [rows, most entries, ...]. Counts that do not add up to the entries become -1."""
    zero, one, shape = build.constant(0), build.constant(1), build("Shape", entries)
    size, total = build("Gather", shape, zero), build("ReduceSum", counts, keepdims=0)
    # Some models give one entry of filler where no row has any.
    adds_up = build("Or", build("Equal", total, size), build("Equal", total, zero))
    counts = build("Where", adds_up, counts, build.constant(-1))
    most = build("ReduceMax", build("Concat", counts, build.constant([1]), axis=0), keepdims=0)
    places = build("Range", zero, most, one)
    starts = build("Unsqueeze", build("CumSum", counts, zero, exclusive=1), axes=[1])
    is_real = build("Less", places, build("Unsqueeze", counts, axes=[1]))
    inner = build("Slice", shape, build.constant([1]), build.constant([np.iinfo(np.int32).max]))
    blank_shape = build("Concat", build.constant([1]), inner, axis=0)
    blank = build("Expand", build.constant(0, entries.dtype or _FLOAT), blank_shape)
    index = build("Where", is_real, build("Add", starts, places), size)
    return build("Gather", build("Concat", entries, blank, axis=0), index), counts


def _top_k(build: Builder, scores: ir.Value, k: int) -> tuple[ir.Value, ir.Value]:
    if build.opset < 10:
        values, indices = build.node("TopK", scores, outputs=2, axis=-1, k=k).outputs
    else:
        values, indices = build.node("TopK", scores, build.constant([k]), outputs=2, axis=-1).outputs
    return values, indices
