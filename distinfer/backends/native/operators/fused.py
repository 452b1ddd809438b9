"""The operators that fusion makes. They exist only in a partition's native form."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from distinfer.backends.native.device import Device, Term
from distinfer.backends.native.numbers import FLOAT8, Array, Formula
from distinfer.backends.native.operators import layers
from distinfer.backends.native.operators.registry import FUSED, operator


@operator("Linear", domain=FUSED)
def linear(on: Device, x: Array, weight: Array, bias: Array = None, *, activation: str = "") -> Array:
    """`weight` is [outputs, inputs]."""
    return on.linear(x, weight, bias, activation)


@operator("QuantisedLinear", domain=FUSED)
def quantised_linear(
    on: Device,
    x: Array,
    weight: Array,
    factors: Array,
    bias: Array = None,
    *,
    step: float,
    activation: str = "",
    dtype: np.dtype[Any],
) -> Array:
    """`weight` is int8, or float8 held as uint8. `factors` take each output from integer steps back to real values."""
    kind = FLOAT8 if weight.dtype == np.uint8 else weight.dtype
    return on.quantised_linear(x, step, weight, kind, factors, bias, activation, dtype)


@operator("Conv", domain=FUSED)
def conv(on: Device, x: Array, weight: Array, bias: Array = None, residual: Array = None, **attributes: Any) -> Array:
    """`weight` is stored with its channels last."""
    return layers.conv(on, x, on.xp.moveaxis(weight, -1, 1), bias, residual, **attributes)


@operator("Attention", domain=FUSED, on_host=("scale",))
def attention(
    on: Device,
    q: Array,
    keys: Array,
    v: Array,
    scale: Any,
    bias: Array = None,
    lengths: Array = None,
    *,
    causal: int = 0,
    zero_if_all_masked: int = 0,
) -> Array:
    """`keys` come transposed, as the product takes them."""
    factor = float(np.ravel(scale)[0])
    return on.attention(q, keys.swapaxes(-1, -2), v, bias, lengths, factor, bool(causal), bool(zero_if_all_masked))


@operator("Norm", domain=FUSED, most_outputs=2)
def norm(
    on: Device,
    scale: Array,
    bias: Array,
    *parts: Array,
    looked_up: Sequence[int],
    epsilon: float,
    dtype: np.dtype[Any],
    outputs: int,
) -> list[Array]:
    """The LayerNorm of a sum, and perhaps that sum. A term is one part, or two where it is a table and its ids."""
    rest = iter(parts)
    terms = [Term(next(rest), next(rest) if is_table else None) for is_table in looked_up]
    return on.norm(terms, scale, bias, epsilon, dtype, outputs > 1)


@operator("WeightedSum", domain=FUSED)
def weighted_sum(on: Device, weights: Array, tokens: Array) -> Array:
    return on.weighted_sum(weights, tokens)


@operator("Pointwise", domain=FUSED)
def pointwise(on: Device, *arrays: Array, body: Formula) -> Array:
    return on.pointwise(body, *arrays)
