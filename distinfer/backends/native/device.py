"""The heavy operations, in terms of the array interface. A GPU replaces those that a library does better."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from distinfer.backends.native.numbers import ACTIVATIONS, FLOAT, FLOAT8, Array, Formula, in_fp32, widened
from distinfer.backends.native.windows import Window

_LARGEST = {np.dtype(np.int8): (-128, 127), FLOAT8: (-448, 448)}


class Term(NamedTuple):
    """A tensor, or with `ids` those rows of a table."""

    values: Array
    ids: Array = None

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.values.shape if self.ids is None else (*self.ids.shape, *self.values.shape[1:]))


class Device:
    """The CPU. Halves are stored as such and computed in fp32, as on a GPU."""

    xp: Any = np

    def upload(self, array: Array) -> Array:
        return array

    def download(self, array: Array) -> Array:
        return array

    def pointwise(self, formula: Formula, *arrays: Array) -> Array:
        return np.asarray(formula(*arrays))

    def cast(self, x: Array, dtype: np.dtype[Any]) -> Array:
        return x if x.dtype == dtype else self.pointwise(lambda value: value.astype(dtype), x)

    def least(self, keys: Array, count: int) -> Array:
        """The places of the least keys along the last axis, in order. Of equal ones the first comes first."""
        return np.argsort(keys, kind="stable")[..., :count]

    def padded(self, x: Array, widths: Sequence[tuple[int, int]], value: Any) -> Array:
        """A negative width cuts."""
        axes = [(a, size, a + size + b) for size, (a, b) in zip(x.shape, widths, strict=True)]
        kept = x[tuple(slice(max(0, -a), max(0, total - a)) for a, _, total in axes)]
        if kept.shape == (shape := tuple(total for _, _, total in axes)):
            return kept
        result = self.xp.full(shape, value, x.dtype)
        result[tuple(slice(max(0, a), max(0, a) + size) for (a, _, _), size in zip(axes, kept.shape, strict=True))] = (
            kept
        )
        return result

    def matmul(self, a: Array, b: Array) -> Array:
        return np.matmul(widened(a), widened(b)).astype(a.dtype, copy=False)

    def finish(self, x: Array, dtype: np.dtype[Any], activation: str, *addends: Array) -> Array:
        def formula(*terms: Array) -> Array:
            return ACTIVATIONS[activation](functools.reduce(np.add, map(widened, terms))).astype(dtype)

        terms = [term for term in addends if term is not None]
        return self.pointwise(formula, x, *terms) if terms or activation else self.cast(x, dtype)

    def linear(self, x: Array, weight: Array, bias: Array, activation: str) -> Array:
        product = self.matmul(_rows_of(x), weight.T)
        return self.finish(product, x.dtype, activation, bias).reshape(*x.shape[:-1], len(weight))

    def quantised_linear(
        self,
        x: Array,
        step: float,
        weight: Array,
        kind: np.dtype[Any],
        factors: Array,
        bias: Array,
        activation: str,
        dtype: np.dtype[Any],
    ) -> Array:
        def to_steps(value: Array) -> Array:
            steps = np.minimum(np.maximum(widened(value) / step, _LARGEST[kind][0]), _LARGEST[kind][1])
            return (steps if kind == FLOAT8 else np.rint(steps)).astype(kind).view(weight.dtype)

        def from_steps(total: Array, factor: Array, offset: Array = None) -> Array:
            real = total.astype(FLOAT) * factor
            return ACTIVATIONS[activation](real if offset is None else real + widened(offset)).astype(dtype)

        product = self.narrow_product(self.pointwise(to_steps, _rows_of(x)), weight, kind)
        return self.pointwise(from_steps, product, factors, bias).reshape(*x.shape[:-1], len(weight))

    def narrow_product(self, x: Array, weight: Array, kind: np.dtype[Any]) -> Array:
        """Of two matrices in 8 bits, the second transposed."""
        x, weight = (self.pointwise(lambda value: value.view(kind).astype(FLOAT), side) for side in (x, weight))
        return self.matmul(x, weight.T)

    def softmax(self, x: Array, axis: int, log: bool = False) -> Array:
        if not x.size:
            return x
        top = widened(x).max(axis, keepdims=True)
        powers = self.pointwise(lambda x, top: np.exp(widened(x) - top), x, top)
        total = powers.sum(axis, keepdims=True)
        if log:
            return self.pointwise(in_fp32(lambda x, top, total: x - top - np.log(total)), x, top, total)
        return self.pointwise(lambda power, total: (power / total).astype(x.dtype), powers, total)

    def attention(
        self, q: Array, k: Array, v: Array, bias: Array, lengths: Array, scale: float, causal: bool, zero: bool
    ) -> Array:
        """Of [rows, heads, tokens, width]. With `zero`, a query whose keys are all masked gives zeros and not NaN."""
        result = self.attend(q, k, v, bias, lengths, scale, causal)
        if not zero or bias is None or not result.size:
            return result
        bias = self._masked(bias, q.shape[-2], k.shape[-2], None, causal)
        top = widened(bias).reshape(*bias.shape[:-1], -1).max(-1, keepdims=True)
        return self.pointwise(in_fp32(lambda value, top: np.where(top == -np.inf, 0, value)), result, top)

    def attend(self, q: Array, k: Array, v: Array, bias: Array, lengths: Array, scale: float, causal: bool) -> Array:
        if q.ndim == k.ndim == 4 and 1 < k.shape[1] < q.shape[1]:  # several queries share each head of keys
            k, v = (self.xp.repeat(x, q.shape[1] // k.shape[1], 1) for x in (k, v))
        scores = self.matmul(self.cast(q, _wide(q)), self.cast(k, _wide(q)).swapaxes(-1, -2))
        scores = self.pointwise(lambda x, b=None: x * scale if b is None else x * scale + widened(b), scores, bias)
        weights = self.softmax(self._masked(scores, q.shape[-2], k.shape[-2], lengths, causal), -1)
        return self.matmul(self.cast(weights, v.dtype), v)

    def _masked(self, scores: Array, queries: int, keys: int, lengths: Array, causal: bool) -> Array:
        limits = [] if lengths is None else [lengths.reshape(-1, 1, 1, 1)]
        for limit in limits + ([self.xp.arange(1, queries + 1).reshape(-1, 1)] if causal else []):
            hide = in_fp32(lambda score, key, end: np.where(key < end, score, -np.inf))
            scores = self.pointwise(hide, scores, self.xp.arange(keys), limit)
        return scores

    def norm(
        self, terms: Sequence[Term], scale: Array, bias: Array, epsilon: float, dtype: np.dtype[Any], with_sum: bool
    ) -> list[Array]:
        """The sum is fp32."""

        def formula(centred: Array, variance: Array, scale: Array, bias: Array = None) -> Array:
            scaled = centred / np.sqrt(variance + epsilon) * widened(scale)
            return (scaled if bias is None else scaled + widened(bias)).astype(dtype)

        parts = (widened(values if ids is None else self.xp.take(values, ids, 0)) for values, ids in terms)
        total = functools.reduce(self.xp.add, parts)
        centred = total - total.mean(-1, keepdims=True)
        result = self.pointwise(formula, centred, (centred * centred).mean(-1, keepdims=True), scale, bias)
        return [result, total] if with_sum else [result]

    def weighted_sum(self, weights: Array, tokens: Array) -> Array:
        """[rows, 1, tokens] times [rows, tokens, width], in fp32."""
        return self.matmul(weights, self.cast(tokens, weights.dtype))

    def conv(
        self, x: Array, weight: Array, bias: Array, residual: Array, window: Window, group: int, activation: str
    ) -> Array:
        """Axes are in ONNX's order. The result lies in memory with its channels last."""
        rows, filters, depth, taps = len(x), len(weight), weight.shape[1], list(window.taps())
        source = self._surrounded(x, window, 0)
        patches = self.xp.empty((group, rows, *window.places, len(taps), depth), x.dtype)
        for number, tap in enumerate(taps):
            met = source[(slice(None), *tap)].reshape(rows, *window.places, group, depth)
            patches[..., number, :] = self.xp.moveaxis(met, -2, 0)
        kernels = self.xp.moveaxis(weight, 1, -1).reshape(group, filters // group, len(taps) * depth)
        product = self.matmul(patches.reshape(group, -1, len(taps) * depth), kernels.swapaxes(1, 2))
        result = self.xp.moveaxis(product.swapaxes(0, 1).reshape(rows, *window.places, filters), -1, 1)
        return self.finish(result, x.dtype, activation, by_channel(bias, x), residual)

    def pool(self, x: Array, window: Window, largest: bool, counts_padding: bool) -> Array:
        def over_taps(combine: Any, source: Array) -> Array:
            return functools.reduce(combine, (source[(slice(None), *tap)] for tap in window.taps()))

        if window.kernel == x.shape[2:] and not any(window.before + window.after) and max(window.dilations) == 1:
            reduce = widened(x).max if largest else widened(x).mean
            return self.cast(reduce(tuple(range(2, x.ndim)), keepdims=True), x.dtype)
        if largest:
            result = over_taps(self.xp.maximum, self._surrounded(widened(x), window, -math.inf))
        else:
            ones = self.xp.ones((1, *x.shape[2:], 1), _wide(x))
            counted = self.padded(ones, _spatial(window.before, window.after), int(counts_padding))
            beyond = [reach - after for reach, after in zip(window.reach(x.shape[2:]), window.after, strict=True)]
            counts = over_taps(self.xp.add, self.padded(counted, _spatial([0] * len(beyond), beyond), 0))
            result = over_taps(self.xp.add, self._surrounded(widened(x), window, 0)) / counts
        return self.xp.moveaxis(self.cast(result, x.dtype), -1, 1)

    def _surrounded(self, x: Array, window: Window, value: float) -> Array:
        """With its channels last."""
        return self.padded(self.xp.moveaxis(x, 1, -1), _spatial(window.before, window.reach(x.shape[2:])), value)


def by_channel(bias: Array, x: Array) -> Array:
    return None if bias is None else bias.reshape(-1, *[1] * (x.ndim - 2))


def _spatial(before: Sequence[int], after: Sequence[int]) -> list[tuple[int, int]]:
    return [(0, 0), *zip(before, after, strict=True), (0, 0)]


def _rows_of(x: Array) -> Array:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _wide(x: Array) -> np.dtype[Any]:
    return x.dtype if x.dtype == np.float64 else FLOAT


HOST = Device()
