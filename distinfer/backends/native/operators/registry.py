"""Binds a node to the function that computes it.

An operator's function takes the device, then the node's inputs, then its attributes as keywords. What was an attribute
in one opset and is an input in another is one parameter. A node with anything that the function lacks is not accepted.
A function may also ask for `opset`, the number of `outputs`, and the first output's `dtype`.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import onnx_ir as ir

from distinfer.backends.native.numbers import Array, Formula
from distinfer.program.graph import attribute_values, holds_only

F = TypeVar("F", bound=Callable[..., Any])
FUSED = "distinfer.fused"
_TYPES = {
    *("FLOAT", "FLOAT16", "BFLOAT16", "DOUBLE", "BOOL"),
    *(f"{sign}INT{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)),
}


@dataclass(frozen=True)
class Operator:
    """`on_host` are parameters, such as a shape, that come as Python numbers and lists."""

    function: Callable[..., Any]
    on_host: tuple[str, ...] = ()
    only: Callable[[ir.Node], bool] | None = None
    is_formula: bool = False  # a function of one element of each input, which takes no device
    most_outputs: int = 1


@dataclass(frozen=True)
class Bound:
    function: Callable[..., Any]  # with the attributes filled in
    on_host: frozenset[int]  # positions among the inputs
    is_formula: bool


OPERATORS: dict[tuple[str, str], Operator] = {}


def operator(*names: str, domain: str = "", **options: Any) -> Callable[[F], F]:
    def register(function: F) -> F:
        OPERATORS.update({(domain, name): Operator(function, **options) for name in names})
        return function

    return register


def accepts(node: ir.Node) -> bool:
    known = OPERATORS.get((node.domain, node.op_type))
    if known is None or any(value.name for value in node.outputs[known.most_outputs :]):
        return False
    if not holds_only(node, _TYPES):
        return False
    try:
        inspect.signature(known.function).bind(*[None] * (not known.is_formula), *node.inputs, **_keywords(node, known))
    except TypeError:
        return False
    return known.only is None or known.only(node)


def bind(node: ir.Node) -> Bound:
    known = OPERATORS[node.domain, node.op_type]
    parameters = list(inspect.signature(known.function).parameters)[not known.is_formula :]
    on_host = frozenset(parameters.index(name) for name in known.on_host)
    return Bound(partial(known.function, **_keywords(node, known)), on_host, known.is_formula)


def _keywords(node: ir.Node, known: Operator) -> dict[str, Any]:
    assert node.graph is not None
    keywords = {
        name: _formula_of(own) if isinstance(own, ir.Graph) else own for name, own in attribute_values(node).items()
    }
    dtype = node.outputs[0].dtype
    facts = {"opset": node.graph.opset_imports.get(""), "outputs": len(node.outputs), "dtype": dtype and dtype.numpy()}
    return keywords | {name: facts[name] for name in facts.keys() & inspect.signature(known.function).parameters}


def _formula_of(body: ir.Graph) -> Formula:
    steps = [(bind(node).function, node) for node in body]

    def formula(*arrays: Array) -> Array:
        values: dict[ir.Value | None, Array] = {None: None, **dict(zip(body.inputs, arrays, strict=True))}
        for function, node in steps:
            values[node.outputs[0]] = function(*(values[value] for value in node.inputs))
        return values[body.outputs[0]]

    return formula
