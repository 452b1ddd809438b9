"""Operators on single elements, as formulas. Chains of them run as one."""

import functools
from typing import Any

import numpy as np
import onnx_ir as ir

from distinfer.backends.native import numbers
from distinfer.backends.native.numbers import Array, Formula, in_fp32, is_float
from distinfer.backends.native.operators.registry import operator


def _divide(a: Array, b: Array) -> Array:
    return a / b if is_float(a.dtype) else (a - np.fmod(a, b)) // b  # ONNX rounds towards zero


def _power(base: Array, exponent: Array) -> Array:
    if is_float(base.dtype):
        return np.power(base, exponent.astype(base.dtype))
    exact = np.power(base.astype(np.float64), exponent.astype(np.float64))
    return (exact if is_float(exponent.dtype) else np.where(exponent < 0, exact, np.rint(exact))).astype(base.dtype)


def _clip(x: Array, min: Array = None, max: Array = None) -> Array:
    x = x if min is None else np.maximum(x, min)
    return x if max is None else np.minimum(x, max)


def _sigmoid(x: Array) -> Array:
    return 1 / (1 + np.exp(-x))


def _hard_sigmoid(x: Array, *, alpha: float = 0.2, beta: float = 0.5) -> Array:
    return _clip(alpha * x + beta, 0, 1)


def _unary(function: Formula) -> Formula:
    return lambda x: function(x)


def _binary(function: Formula) -> Formula:
    return lambda a, b: function(a, b)


def _of_many(function: Formula) -> Formula:
    return lambda *arrays: functools.reduce(function, arrays)


_UNARY: dict[str, Formula] = {
    **{name: getattr(np, name.lower()) for name in ("Abs", "Ceil", "Floor", "Exp", "Log", "Sqrt", "Sin", "Cos")},
    "Tanh": np.tanh,
    "Neg": np.negative,
    "Round": np.rint,
    "Not": np.logical_not,
    "IsNaN": np.isnan,
    "Erf": numbers.erf,
    "Sigmoid": _sigmoid,
    "Relu": numbers.ACTIVATIONS["relu"],
    "Reciprocal": lambda x: 1 / x,
    "HardSwish": lambda x: x * _hard_sigmoid(x, alpha=1 / 6),
    "Softplus": lambda x: np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x))),
}
_BINARY: dict[str, Formula] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": _divide,
    "Pow": _power,
    "And": np.logical_and,
    "Or": np.logical_or,
    "Xor": np.logical_xor,
    "Equal": np.equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "PRelu": lambda x, slope: np.where(x < 0, x * slope, x),
}
_FORMULAS: dict[str, Formula] = {
    **{name: _unary(function) for name, function in _UNARY.items()},
    **{name: _binary(function) for name, function in _BINARY.items()},
    "Max": _of_many(np.maximum),
    "Min": _of_many(np.minimum),
    "Sum": _of_many(np.add),
    "Where": lambda condition, a, b: np.where(condition, a, b),
    "Clip": _clip,
    "HardSigmoid": _hard_sigmoid,
    "Gelu": lambda x, *, approximate="none": numbers.gelu(x, approximate),
    "LeakyRelu": lambda x, *, alpha=0.01: np.where(x < 0, alpha * x, x),
    "Mod": lambda a, b, *, fmod=0: np.fmod(a, b) if fmod else np.remainder(a, b),
}
for _name, _formula in _FORMULAS.items():
    operator(_name, is_formula=True)(in_fp32(_formula))


@operator("Cast", is_formula=True)
def cast(x: Array, *, to: int, saturate: int = 1, round_mode: Any = None) -> Array:
    """The other attributes are for types that no accepted node has."""
    return x.astype(ir.DataType(to).numpy())


@operator("CastLike", is_formula=False)
def cast_like(on: Any, x: Array, like: Array, *, saturate: int = 1, round_mode: Any = None) -> Array:
    return on.cast(x, like.dtype)
