"""Turns a formula that is written with NumPy into C, by running it on symbols."""

import math
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from distinfer.backends.native.numbers import FLOAT8, HALVES

C_TYPES: dict[np.dtype[Any], str] = {
    **{np.dtype(name): c for name, c in (("bool", "bool"), ("float32", "float"), ("float64", "double"))},
    **{np.dtype(f"int{8 * n}"): f"signed {c}" for n, c in ((1, "char"), (2, "short"), (4, "int"), (8, "long long"))},
    **{np.dtype(f"uint{8 * n}"): f"unsigned {c}" for n, c in ((1, "char"), (2, "short"), (4, "int"), (8, "long long"))},
    HALVES[0]: "__half",
    HALVES[1]: "__nv_bfloat16",
    FLOAT8: "__nv_fp8_e4m3",
}
_THROUGH_FLOAT = (*HALVES, FLOAT8)
_INFIX = {
    "add": "+",
    "subtract": "-",
    "multiply": "*",
    "divide": "/",
    "equal": "==",
    "not_equal": "!=",
    "less": "<",
    "less_equal": "<=",
    "greater": ">",
    "greater_equal": ">=",
    "logical_and": "&&",
    "logical_or": "||",
    "logical_xor": "!=",
}
_CODE = {
    **{name: f"{{0}} {sign} {{1}}" for name, sign in _INFIX.items()},
    **{
        name: f"{name}({{0}})"
        for name in ("exp", "log", "log1p", "sqrt", "sin", "cos", "tanh", "floor", "ceil", "rint")
    },
    "negative": "-{0}",
    "logical_not": "!{0}",
    "isnan": "{0} != {0}",
    "absolute": "{0} < 0 ? -{0} : {0}",
    # Unlike fmax, these pass a NaN on, so that it shows in the result.
    "maximum": "{0} > {1} || {0} != {0} ? {0} : {1}",
    "minimum": "{0} < {1} || {0} != {0} ? {0} : {1}",
    "power": "pow({0}, {1})",
    "fmod": "fmod({0}, {1})",
    "remainder": "fmod({0}, {1}) + (fmod({0}, {1}) != 0 && ({0} < 0) != ({1} < 0) ? {1} : 0)",
}
_CODE_FOR_INTEGERS = {
    "fmod": "{1} ? {0} % {1} : 0",
    "remainder": "{1} ? {0} % {1} + ({0} % {1} != 0 && ({0} < 0) != ({1} < 0) ? {1} : 0) : 0",
    "floor_divide": "{1} ? {0} / {1} - ({0} % {1} != 0 && ({0} < 0) != ({1} < 0)) : 0",
}


class Symbol(NDArrayOperatorsMixin):
    """One element. Each operation on it adds a statement to `lines`."""

    def __init__(self, lines: list[str], dtype: np.dtype[Any], code: str) -> None:
        self._lines, self.dtype, self.name = lines, dtype, f"v{len(lines)}"
        lines.append(f"const {C_TYPES[dtype]} {self.name} = {code};")

    def astype(self, dtype: Any) -> "Symbol":
        dtype = np.dtype(dtype)
        return self if dtype == self.dtype else Symbol(self._lines, dtype, _as(self, dtype))

    def view(self, dtype: Any) -> "Symbol":
        return Symbol(self._lines, np.dtype(dtype), f"*(const {C_TYPES[np.dtype(dtype)]}*)&{self.name}")

    def call(self, function: str) -> "Symbol":
        return Symbol(self._lines, self.dtype, f"{function}({self.name})")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **_: Any) -> "Symbol":
        common = _common_type(operands)
        result = ufunc(*[np.zeros(0, common)] * len(operands)).dtype
        common = result if result.kind == "f" else common
        code = (_CODE | _CODE_FOR_INTEGERS if common.kind in "iu" else _CODE)[ufunc.__name__]
        return Symbol(self._lines, result, code.format(*(_as(operand, common) for operand in operands)))

    def __array_function__(self, function: Any, types: Any, operands: Any, options: Any) -> "Symbol":
        assert function is np.where
        common = _common_type(operands[1:])
        return Symbol(
            self._lines, common, f"{operands[0].name} ? {_as(operands[1], common)} : {_as(operands[2], common)}"
        )


def _common_type(operands: Any) -> np.dtype[Any]:
    return np.result_type(*(operand.dtype if isinstance(operand, Symbol) else operand for operand in operands))


def _as(operand: Any, dtype: np.dtype[Any]) -> str:
    if not isinstance(operand, Symbol):
        return f"(({C_TYPES[dtype]}){_literal(np.asarray(operand).item())})"
    if operand.dtype == dtype:
        return operand.name
    through = "(float)" if operand.dtype in _THROUGH_FLOAT or dtype in _THROUGH_FLOAT else ""
    return f"(({C_TYPES[dtype]}){through}{operand.name})"


def _literal(number: float) -> str:
    if math.isinf(number):
        return f"({'-' * (number < 0)}__int_as_float(0x7f800000))"
    return f"({number!r})" if isinstance(number, float) else f"({int(number)}LL)"
