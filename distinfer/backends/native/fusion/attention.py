"""softmax(scale * q @ keys + bias) @ v as one operator, and its bias as the rows' lengths."""

import functools
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from distinfer.analysis.precision import Role
from distinfer.backends.native.device import Device
from distinfer.backends.native.fusion import matching as m
from distinfer.backends.native.numbers import Array
from distinfer.backends.native.operators.registry import FUSED
from distinfer.backends.native.trace import evaluate
from distinfer.program.graph import Builder, Program, name_of
from distinfer.program.lowering import Lowering

_ROLE = Role(frozenset({"MatMul", "Softmax", "Attention"}), halves=(0, 1, 2))
_HIDES = -1e4  # added to a score, this leaves it no weight
_ABSORBS = -1e9  # and this gives the same as putting it in the score's place
_BIAS, _LENGTHS = 4, 5


@dataclass
class _Scores:
    q: ir.Value
    keys: ir.Value
    factors: list[tuple[str, ir.Value]] = field(default_factory=list)
    biases: list[ir.Value] = field(default_factory=list)
    choices: list[tuple[ir.Node, int]] = field(default_factory=list)  # a Where, and the place of the scores in it


def fuse_attention(program: Program) -> int:
    build, per_row, fired = Builder(program, "attention"), m.sources(program), 0

    def factor_of(value: ir.Value) -> tuple[ir.Value, tuple[str, ir.Value]] | None:
        """A factor may be computed, such as from the width of a head, but not from the rows."""
        if (node := m.private_maker(value, "Mul", "Div")) is None:
            return None
        for rest, factor in list(m.either_way(node))[: 2 if node.op_type == "Mul" else 1]:
            if not per_row.get(factor) and factor.shape is not None and list(factor.shape) in ([], [1]):
                return rest, (node.op_type, factor)
        return None

    def scores_of(value: ir.Value) -> _Scores | None:
        if product := m.private_maker(value, "MatMul"):
            sides, factors = m.operands(product), []
            for side in (0, 1):
                while found := factor_of(sides[side]):
                    sides[side] = found[0]
                    factors.append(found[1])
            return _Scores(sides[0], sides[1], factors) if all(map(_has_heads, sides)) else None
        if (found := factor_of(value)) and (scores := scores_of(found[0])) and not (scores.biases or scores.choices):
            scores.factors.append(found[1])
            return scores
        for inner, bias in m.either_way(add) if (add := m.private_maker(value, "Add")) else ():
            if scores := scores_of(inner):
                scores.biases.append(bias)
                return scores
        for place in (1, 2) if (where := m.private_maker(value, "Where")) else ():
            assert where is not None
            if (m.scalar(where.inputs[3 - place]) or 0) <= _ABSORBS and (scores := scores_of(m.operands(where)[place])):
                scores.choices.append((where, place))
                return scores
        return None

    for softmax in m.nodes_of(program, "Softmax"):
        axis = softmax.attributes.get_int("axis", -1 if build.opset >= 13 else 1)
        weights, zero = _without_nans(softmax.outputs[0])
        product = m.next_node(weights, "MatMul")
        if not (product and product.inputs[0] is weights and _has_heads(v := product.inputs[1]) and axis in (-1, 3)):
            continue
        if scores := scores_of(m.operands(softmax)[0]):
            _add(program, build, scores, v, product.outputs[0], zero_if_all_masked=int(zero))
            fired += 1
    for node in m.nodes_of(program, "Attention"):
        q, k, v, mask = m.operands(node, 4)[:4]
        if all(map(_has_heads, (q, k, v))) and (
            "scale" in node.attributes or (q.shape and isinstance(q.shape[3], int))
        ):
            scale = node.attributes["scale"].as_float() if "scale" in node.attributes else q.shape[3] ** -0.5
            scores = _Scores(q, _typed(build("Transpose", k, perm=[0, 1, 3, 2]), k))
            scores.factors.append(("Mul", build.constant(scale, ir.DataType.FLOAT)))
            if mask is not None and mask.dtype == ir.DataType.BOOL:
                mask = _typed(build("Where", mask, *(build.constant(n, q.dtype) for n in (0, -math.inf))), q)
            scores.biases += [] if mask is None else [mask]
            causal = node.attributes.get_int("is_causal", 0)
            _add(program, build, scores, v, node.outputs[0], zero_if_all_masked=1, causal=causal)
            fired += 1
    program.graph.sort()
    return fired


def _has_heads(value: Any) -> bool:
    """Old opsets lose the rank at a reshape, but the transposition after it tells."""
    transpose = m.maker(value, "Transpose")
    axes = transpose.attributes.get_ints("perm", ()) if transpose and value.shape is None else value.shape
    return len(axes or ()) == 4 and value.dtype is not None


def _typed(value: ir.Value, like: ir.Value) -> ir.Value:
    value.type = like.type
    return value


def _without_nans(weights: ir.Value) -> tuple[ir.Value, bool]:
    """PyTorch follows its softmax with where(isnan(p), 0, p)."""
    for where in m.readers(weights) if len(m.readers(weights)) == 2 and not weights.is_graph_output() else ():
        if m.is_a(where, "Where") and where.inputs[2] is weights and m.scalar(where.inputs[1]) == 0:
            test = m.private_maker(where.inputs[0], "IsNaN")
            if test and test.inputs[0] is weights:
                return where.outputs[0], True
    return weights, False


def _add(program: Program, build: Builder, scores: _Scores, v: m.Value, result: ir.Value, **attributes: int) -> None:
    assert scores.q.dtype is not None
    scale, biases = build.constant(1, ir.DataType.FLOAT), list(scores.biases)
    for op_type, factor in scores.factors:
        scale = build(op_type, scale, factor)
    for where, place in scores.choices:
        options = m.operands(where)
        options[place] = build.constant(0, scores.q.dtype)
        biases.append(_typed(build("Where", *options), scores.q))
    bias = functools.reduce(lambda a, b: _typed(build("Add", a, b), a), biases) if biases else None
    keys = _plainly_transposed(program, build, scores.keys)
    m.fused(build, "Attention", [scores.q, keys, v, scale, bias], result, _ROLE, **attributes)  # type: ignore[arg-type]


def _plainly_transposed(program: Program, build: Builder, keys: ir.Value) -> ir.Value:
    """One exporter transposes between two reshapes, which would cost a copy."""
    outer = m.maker(keys, "Reshape")
    transpose = m.maker(outer.inputs[0], "Transpose") if outer else None
    inner = m.maker(transpose.inputs[0], "Reshape") if transpose else None
    if inner is None or not _has_heads(k := m.operands(inner)[0]):
        return keys
    shape = [
        size if isinstance(size, int) else other
        for size, other in zip(k.shape or [None] * 4, (2, 3, 5, 7), strict=True)
    ]
    graph, probe = m.piece(program, keys, [k]), np.arange(math.prod(shape)).reshape(shape)
    try:
        if len(graph.inputs) == 1 and np.array_equal(evaluate(graph)(probe)[0], probe.swapaxes(2, 3)):
            return _typed(build("Transpose", k, perm=[0, 1, 3, 2]), k)
    except ValueError:
        pass
    return keys


class _ShapesOnly(Device):
    """For products of which a mask needs the shape and not the values."""

    def matmul(self, a: Array, b: Array) -> Array:
        return np.zeros((*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]), a.dtype)

    def attention(self, q: Array, k: Array, v: Array, *_: Any) -> Array:
        return np.zeros((*q.shape[:-1], v.shape[-1]), q.dtype)


def use_lengths(program: Program, lowering: Lowering) -> int:
    """Masks are built in countless ways, so each is run on the probes, to see if it hides just padding and the future.

    Returns how many attentions are left without a bias.
    """
    build, per_row, fired = Builder(program, "lengths"), m.sources(program), 0
    nodes = [node for node in m.nodes_of(program, "Attention", domain=FUSED) if m.operands(node, 5)[_BIAS] is not None]

    @functools.cache
    def lengths_in(mask: ir.Value) -> ir.Value:
        lengths = build("ReduceSum", build.cast(mask, ir.DataType.INT32), axes=[1], keepdims=0)
        lengths.dtype = ir.DataType.INT32
        return lengths

    biases = dict.fromkeys(m.operands(node)[_BIAS] for node in nodes)
    verdicts = {bias: _is_causal(program, bias, per_row.get(bias, frozenset()), lowering) for bias in biases}
    for node in nodes:
        if (causal := verdicts[bias := m.operands(node)[_BIAS]]) is not None:
            node.resize_inputs(_LENGTHS + 1)
            node.replace_input_with(_BIAS, None)
            for mask in per_row.get(bias, ()):
                node.replace_input_with(_LENGTHS, lengths_in(mask))
            node.attributes["causal"] = ir.AttrInt64("causal", int(causal) | node.attributes.get_int("causal", 0))
            m.drop_unread(bias)
            fired += 1
    program.graph.sort()
    return fired


def _is_causal(program: Program, bias: ir.Value, masks: frozenset[ir.Value], lowering: Lowering) -> bool | None:
    """None for a bias that does anything else."""
    names = [name_of(mask) for mask in masks]
    if not lowering.probes or len(names) > 1 or not set(names) <= set(lowering.masks) or bias.producer() is None:
        return None
    graph = m.piece(program, bias)
    if not all(value.name in lowering.probes[0] for value in graph.inputs):
        return None
    run, possible = evaluate(graph, _ShapesOnly()), {False, True}
    for probe in lowering.probes:
        try:
            found = run(*(probe[name_of(value)] for value in graph.inputs))[0].astype(np.float32)
        except (ValueError, IndexError):
            return None
        if found.ndim < 2 or (names and (found.ndim != 4 or found.shape[::3] != probe[names[0]].shape)):
            return None
        real = probe[names[0]][:, None, None, :] != 0 if names else np.True_
        for causal in list(possible):
            seen = real & np.tri(found.shape[-1], dtype=bool) if causal else real
            fits = not causal or found.shape[-2] == found.shape[-1]
            if not (fits and np.where(seen, found == 0, found <= _HIDES).all()):
                possible.remove(causal)
    return min(possible, default=None)
