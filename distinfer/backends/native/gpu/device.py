"""Gives each heavy operation to a library or a generated kernel. What those do not take runs as on any device."""

import functools
import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import cupy
import numpy as np

from distinfer.backends.cuda import Stream
from distinfer.backends.native.device import Device, Term, by_channel
from distinfer.backends.native.gpu import cublaslt, kernels
from distinfer.backends.native.gpu.arena import Arena
from distinfer.backends.native.gpu.cudnn_graphs import Cudnn
from distinfer.backends.native.numbers import FLOAT, HALVES, Array, Formula, widened
from distinfer.backends.native.windows import Window
from distinfer.cache import Cache

_MOST_CHOSEN = 64
_MOST_TAPS = 256
_FEWEST_CHANNELS = 4  # that tensor cores take
_LOWEST_BIAS = -1e30  # hides a key as well as -inf, and does not overflow inside the library


class Gpu(Device):
    """One lane's. Use it inside its stream."""

    def __init__(self, stream: Stream, cache: Cache, kind: str) -> None:
        self.xp, self.stream, self.arena = cupy, stream, Arena()
        self.waits = 0  # how often it has had to wait for the GPU, which a CUDA graph cannot replay
        self._products = cublaslt.Products(stream.handle)
        self._open_cudnn = functools.cache(lambda: Cudnn(stream.handle, cache, kind))

    def upload(self, array: Array) -> Array:
        """Waits, since other lanes may use a weight at once."""
        result = cupy.asarray(np.asarray(array, order="C"))
        self.stream.wait()
        return result

    def download(self, array: Array) -> Array:
        return self.stream.download([kernels.dense(array)])[0]

    def pointwise(self, formula: Formula, *arrays: Array) -> Array:
        return kernels.pointwise(formula, arrays)

    def least(self, keys: Array, count: int) -> Array:
        if keys.dtype == FLOAT and count <= _MOST_CHOSEN:
            return kernels.least(keys, count)
        self.waits += 1
        return cupy.argsort(keys)[..., :count]

    def matmul(self, a: Array, b: Array) -> Array:
        if a.shape[-1] != b.shape[-2]:
            raise ValueError(f"cannot multiply the shapes {list(a.shape)} and {list(b.shape)}")
        batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        shape = (*batch, a.shape[-2], b.shape[-1])
        if not (a.size and b.size):
            return cupy.zeros(shape, a.dtype)
        if math.prod(b.shape[:-2]) == 1:
            return self._products(a.reshape(-1, a.shape[-1]), b.reshape(b.shape[-2:])).reshape(shape)
        return self._products(*(cupy.broadcast_to(x, (*batch, *x.shape[-2:])) for x in (a, b)))

    def linear(self, x: Array, weight: Array, bias: Array, activation: str) -> Array:
        if x.size and x.shape[-1] == weight.shape[1] and x.dtype in (FLOAT, *HALVES):
            # The library's GELU is the tanh form, whose error of 5e-4 only a half hides.
            inside = {"gelu": "gelu_tanh" if x.dtype in HALVES else ""}.get(activation, activation)
            with suppress(cublaslt.Unsupported):
                y = self._products(x.reshape(-1, x.shape[-1]), weight.T, bias, inside)
                return self.finish(y, x.dtype, "" if inside else activation).reshape(*x.shape[:-1], len(weight))
        return super().linear(x, weight, bias, activation)

    def narrow_product(self, x: Array, weight: Array, kind: np.dtype[Any]) -> Array:
        if x.size and x.shape[1] == weight.shape[1] and not (weight.shape[0] % 16 or weight.shape[1] % 16):
            with suppress(cublaslt.Unsupported):  # as fp8 is before Ada
                return self._products(kernels.dense(x), weight.T, kind=kind)
        return super().narrow_product(x, weight, kind)

    def attend(self, q: Array, k: Array, v: Array, bias: Array, lengths: Array, scale: float, causal: bool) -> Array:
        alike = q.ndim == 4 and q.shape[::3] == k.shape[::3] and k.shape[:3] == v.shape[:3] and q.size and v.size
        if alike and q.dtype == k.dtype == v.dtype and q.dtype in HALVES and q.shape[1] % k.shape[1] == 0:
            wide = None
            if bias is not None:
                shape = np.broadcast_shapes(bias.shape, (1, 1, q.shape[2], k.shape[2]))
                wide = self.pointwise(lambda b: np.maximum(widened(b), _LOWEST_BIAS), cupy.broadcast_to(bias, shape))
            if (result := self._open_cudnn().attention(q, k, v, wide, lengths, scale, causal)) is not None:
                return result
        return super().attend(q, k, v, bias, lengths, scale, causal)

    def norm(
        self, terms: Sequence[Term], scale: Array, bias: Array, epsilon: float, dtype: np.dtype[Any], with_sum: bool
    ) -> list[Array]:
        parameters = [array.shape for array in (scale, bias) if array is not None]
        widths = {*parameters, *(term.shape[-1:] for term in terms)}
        has_size = all(math.prod(term.shape) for term in terms)
        if len(widths) == 1 and has_size and scale.size <= kernels.WIDEST_NORM and dtype in (FLOAT, *HALVES):
            return kernels.norm(terms, scale, bias, epsilon, dtype, with_sum)
        return super().norm(terms, scale, bias, epsilon, dtype, with_sum)

    def weighted_sum(self, weights: Array, tokens: Array) -> Array:
        if weights.shape[::2] == tokens.shape[:2]:
            return kernels.weighted_sum(weights, tokens)
        return super().weighted_sum(weights, tokens)

    def conv(
        self, x: Array, weight: Array, bias: Array, residual: Array, window: Window, group: int, activation: str
    ) -> Array:
        if x.ndim != 4 or not x.size or x.dtype not in (FLOAT, *HALVES) or x.shape[1] != weight.shape[1] * group:
            return super().conv(x, weight, bias, residual, window, group, activation)
        image, filters, library = x, weight, self._open_cudnn()
        if group == 1 and x.dtype in HALVES and (lacking := _FEWEST_CHANNELS - x.shape[1]) > 0:
            widths = [(0, 0), (0, 0), (0, 0), (0, lacking)]
            image, filters = (
                self.padded(a.transpose(0, 2, 3, 1), widths, 0).transpose(0, 3, 1, 2) for a in (x, weight)
            )
        fits = residual is None or residual.shape == (len(x), len(weight), *window.places)
        if fits and (whole := library.conv(image, filters, bias, residual, window, bool(activation))) is not None:
            return whole
        if (bare := library.conv(image, filters, None, None, window, False)) is not None:
            return self.finish(bare, x.dtype, activation, by_channel(bias, x), residual)
        return super().conv(x, weight, bias, residual, window, group, activation)

    def pool(self, x: Array, window: Window, largest: bool, counts_padding: bool) -> Array:
        if x.ndim == 4 and math.prod(window.kernel) <= _MOST_TAPS and x.dtype in (FLOAT, *HALVES):
            return kernels.pool(x, window, largest, counts_padding)
        return super().pool(x, window, largest, counts_padding)
