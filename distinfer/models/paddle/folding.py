"""A pass that folds chains of scales, biases and batch norms into the convolutions beside them.

Paddle's models spell these out one by one, and each costs a pass over the tensor. It is no part of the import, since
a job may fetch any tensor in the chain.
"""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from distinfer.program.graph import Builder, Program

_FLOAT = ir.DataType.FLOAT


@dataclass(frozen=True)
class _Chain:
    """Its nodes compute `source * factor + offset`, with one number of each for every channel."""

    source: ir.Value
    nodes: list[ir.Node]
    factor: np.ndarray
    offset: np.ndarray

    @property
    def result(self) -> ir.Value:
        return self.nodes[-1].outputs[0]


def fold_scales(program: Program) -> int:
    """Returns how many chains it folded. Needs shapes, and leaves the former weights for `remove_unused`."""
    graph, build, folded = program.graph, Builder(program, "folded"), 0
    for node in list(graph):
        if node.graph is not graph or (chain := _chain_from(node)) is None:
            continue
        if _into_maker(build, chain) or _into_reader(build, chain):
            graph.remove(chain.nodes, safe=True)
        elif len(chain.nodes) > 1:
            _into_batch_norm(build, chain)
            graph.remove(chain.nodes[:-1], safe=True)
        else:
            continue
        folded += 1
    return folded


def _numbers(value: ir.Value | None) -> np.ndarray | None:
    return None if value is None or value.const_value is None else value.const_value.numpy()


def _only_reader(value: ir.Value) -> ir.Node | None:
    uses, maker = list(value.uses()), value.producer()
    is_private = len(uses) == 1 and not value.is_graph_output() and maker is not None
    return uses[0].node if is_private and maker and uses[0].node.graph is maker.graph else None


def _link(node: ir.Node) -> _Chain | None:
    varying = [value for value in node.inputs if value is not None and value.const_value is None]
    if node.domain or len(varying) != 1 or len(node.outputs) != 1 or (source := varying[0]).dtype != _FLOAT:
        return None
    if source.shape is None or len(source.shape) != 4 or not isinstance(channels := source.shape[1], int):
        return None
    constants = [array for array in map(_numbers, node.inputs) if array is not None]
    if node.op_type == "BatchNormalization" and source is node.inputs[0]:
        scale, bias, mean, variance = (array.astype(np.float64) for array in constants)
        factor = scale / np.sqrt(variance + node.attributes.get_float("epsilon", 1e-5))
        return _Chain(source, [node], factor, bias - mean * factor)
    if node.op_type not in ("Add", "Mul"):
        return None
    (given,) = constants
    if (*[1] * (4 - given.ndim), *given.shape) not in ((1, 1, 1, 1), (1, channels, 1, 1)):
        return None
    numbers, ones = np.broadcast_to(given.ravel().astype(np.float64), channels), np.ones(channels)
    factor, offset = (numbers, 0 * ones) if node.op_type == "Mul" else (ones, numbers)
    return _Chain(source, [node], factor, offset) if np.isfinite(numbers).all() else None


def _chain_from(node: ir.Node) -> _Chain | None:
    chain = _link(node)
    while chain and (reader := _only_reader(chain.result)) and (link := _link(reader)):
        factor, offset = chain.factor * link.factor, chain.offset * link.factor + link.offset
        chain = _Chain(chain.source, [*chain.nodes, reader], factor, offset)
    return chain


def _convolution(node: ir.Node | None, *op_types: str) -> tuple[np.ndarray, np.ndarray, int] | None:
    """Its weights, its bias and its number of groups, where all are constant."""
    if node is None or node.domain or node.op_type not in op_types:
        return None
    weights, bias = _numbers(node.inputs[1]), _numbers(node.inputs[2]) if any(node.inputs[2:]) else np.zeros(1)
    return None if weights is None or bias is None else (weights, bias, node.attributes.get_int("group", 1))


def _set_weights(build: Builder, node: ir.Node, *arrays: np.ndarray) -> None:
    node.resize_inputs(1 + len(arrays))
    for position, array in enumerate(arrays, 1):
        node.replace_input_with(position, build.constant(array, _FLOAT))


def _scaled(weights: np.ndarray, groups: int, factor: np.ndarray, axis: int) -> np.ndarray:
    """`factor` goes along the weights' first axis, or along the second within each group."""
    grouped = weights.reshape(groups, -1, *weights.shape[1:])
    scaled: np.ndarray = grouped * np.expand_dims(factor.reshape(groups, -1, 1, 1), 2 - axis)
    return scaled.reshape(weights.shape)


def _into_maker(build: Builder, chain: _Chain) -> bool:
    maker = chain.source.producer()
    if not maker or not _only_reader(chain.source) or not (found := _convolution(maker, "Conv", "ConvTranspose")):
        return False
    weights, bias, groups = found
    axis = int(maker.op_type == "ConvTranspose")
    _set_weights(build, maker, _scaled(weights, groups, chain.factor, axis), bias * chain.factor + chain.offset)
    chain.result.replace_all_uses_with(chain.source, replace_graph_outputs=True)
    chain.source.name = chain.result.name
    return True


def _into_reader(build: Builder, chain: _Chain) -> bool:
    """Not where the convolution pads, since its zeros would get the offset too."""
    if not (reader := _only_reader(chain.result)) or not (found := _convolution(reader, "Conv")):
        return False
    pads = any(reader.attributes.get_ints("pads", ())) or "SAME" in reader.attributes.get_string("auto_pad", "")
    if pads and chain.offset.any():
        return False
    weights, bias, groups = found
    shift = _scaled(weights, groups, chain.offset, 1).sum(axis=(1, 2, 3))
    _set_weights(build, reader, _scaled(weights, groups, chain.factor, 1), bias + shift)
    reader.replace_input_with(0, chain.source)
    return True


def _into_batch_norm(build: Builder, chain: _Chain) -> None:
    """One pass over the tensor, which runtimes make without leaving their convolutions' layout."""
    last, ones, epsilon = chain.nodes[-1], np.ones_like(chain.factor), 2.0**-10
    last.op_type = "BatchNormalization"
    last.attributes.clear()
    last.attributes.add(ir.AttrFloat32("epsilon", epsilon))
    last.replace_input_with(0, chain.source)
    _set_weights(build, last, chain.factor, chain.offset, 0 * ones, ones - epsilon)
