"""Recurrent layers: `rnn` over padded batches, and the older `gru` and `lstm` over LoD."""

from typing import Any

import numpy as np
from onnx_ir import DataType, Value

from distinfer.models.paddle.lowering import Op, Results, lowering
from distinfer.models.paddle.sequences import Sequences
from distinfer.models.paddle.source import Unusable
from distinfer.models.paddle.writer import END, Writer

# ONNX's operator, where each of its gates lies among Paddle's, and its settings for one direction.
_CELLS: dict[str, tuple[str, list[int], list[str]]] = {
    "RNN_TANH": ("RNN", [0], ["Tanh"]),
    "RNN_RELU": ("RNN", [0], ["Relu"]),
    "GRU": ("GRU", [1, 0, 2], ["Sigmoid", "Tanh"]),
    "LSTM": ("LSTM", [0, 3, 1, 2], ["Sigmoid", "Tanh", "Tanh"]),
}
_ACTIVATIONS = ("tanh", "sigmoid", "relu")


def _gates(g: Writer, weights: Value, order: list[int]) -> Value:
    """Reorders the equal blocks of the first axis."""
    return g.reshape(g("Gather", g.reshape(weights, len(order), -1), order), g.shape(weights))


@lowering(
    "rnn",
    "Input PreState WeightList SequenceLength DropoutStateIn -> Out DropoutState State",
    inert="DropoutStateIn seed input_size",
)
def rnn(g: Writer, op: Op) -> Results:
    if op.real("dropout_prob", 0) and not op.flag("is_test", True):
        raise Unusable("it drops values at random; export the model in evaluation mode")
    op_type, order, activations = _CELLS[op.choice("mode", *_CELLS)]
    directions, hidden, layers = 1 + op.flag("is_bidirec"), op.integer("hidden_size"), op.integer("num_layers", 1)
    # All layers' matrices come first, then their biases: for each direction, the input's and the state's.
    weights = [_gates(g, weight, order) for weight in op.inputs("WeightList")]
    if len(weights) != 4 * directions * layers:
        raise Unusable(f"it has {len(weights)} weights for {layers} layers")
    settings = {"hidden_size": hidden, "activations": activations * directions}
    settings |= {"direction": "bidirectional" if directions == 2 else "forward"}
    settings |= {"linear_before_reset": 1} if op_type == "GRU" else {}
    x, starts, lengths, ends = op.input("Input"), op.inputs("PreState"), op.optional("SequenceLength"), []
    for layer in range(layers):
        own, biases = (weights[2 * directions * n : 2 * directions * (n + 1)] for n in (layer, layers + layer))
        states = [g.slice(start, 0, layer * directions, (layer + 1) * directions) for start in starts]
        bias = g.reshape(g("Concat", *biases, axis=0), directions, -1)
        operands = (g.stack(own[::2], 0), g.stack(own[1::2], 0), bias, lengths and g.cast(lengths, DataType.INT32))
        steps, *last = g.several(1 + len(states), op_type, x, *operands, *states, **settings)
        x = g.reshape(g.transpose(steps, 0, 2, 1, 3), 0, 0, directions * hidden)
        ends.append(last)
    return x, g.constant([], DataType.UINT8), [g("Concat", *parts, axis=0) for parts in zip(*ends, strict=True)]


def _activation(op: Op, name: str, default: str) -> str:
    return str(op.choice(name, default, *_ACTIVATIONS)).capitalize()


def _over_sequences(
    g: Writer, op: Op, op_type: str, gates: Value, recurrent: Value, *rest: Value | None, **settings: Any
) -> Value:
    """`gates` are the packed inputs of all gates in ONNX's order, so its own matrix for the input is the identity."""
    x, width, hidden = op.input("Input"), g.fixed_size(recurrent, 0), g.fixed_size(recurrent, 1)
    sequences, identity = Sequences.of(g, x), g.constant(np.eye(width)[np.newaxis], g.dtype(x))
    operands = (identity, g.unsqueeze(recurrent, 0), None, sequences.lengths_int32)
    steps = g(
        op_type,
        g.transpose(sequences.pad(gates), 1, 0, 2),
        *operands,
        *(value and g.unsqueeze(value, 0) for value in rest),
        hidden_size=hidden,
        direction="reverse" if op.flag("is_reverse") else "forward",
        **settings,
    )
    return sequences.pack(g.transpose(g.squeeze(steps, 1), 1, 0, 2), like=x)


@lowering("gru", "Input H0 Weight Bias -> Hidden")
def gru(g: Writer, op: Op) -> Value:
    """Unless in `origin_mode`, Paddle's update gate is one minus ONNX's, which is the sigmoid of the negative."""
    x, weights, bias = op.input("Input"), op.input("Weight"), op.optional("Bias")
    hidden, gate = g.fixed_size(weights, 0), _activation(op, "gate_activation", "sigmoid")
    if not op.flag("origin_mode") and gate != "Sigmoid":
        raise Unusable("outside origin_mode, only a sigmoid is supported as gate_activation")
    signs = g.constant(np.repeat([1 if op.flag("origin_mode") else -1, 1, 1], hidden), g.dtype(x))
    # The matrix of both gates, and then that of the candidate, lie one after the other in memory.
    flat, cut = g.reshape(weights, -1), 2 * hidden * hidden
    matrix = g("Concat", *(g.reshape(g.slice(flat, 0, *ends), hidden, -1) for ends in ((0, cut), (cut, END))), axis=1)
    gates, recurrent = g("Mul", g("Add", x, bias) if bias else x, signs), g.transpose(g("Mul", matrix, signs), 1, 0)
    activations = [gate, _activation(op, "activation", "tanh")]
    return _over_sequences(g, op, "GRU", gates, recurrent, op.optional("H0"), activations=activations)


@lowering("lstm", "Input H0 C0 Weight Bias -> Hidden")
def lstm(g: Writer, op: Op) -> Value:
    """Paddle's gates are candidate, input, forget and output. The peepholes of the last three follow the bias."""
    weights, bias, order = op.input("Weight"), g.reshape(op.input("Bias"), -1), [1, 3, 2, 0]
    width = 4 * g.fixed_size(weights, 0)
    gates = g(
        "Gather", g("Add", op.input("Input"), g.slice(bias, 0, 0, width)), _gates(g, g.arange(width), order), axis=1
    )
    peepholes = _gates(g, g.slice(bias, 0, width, END), [0, 2, 1]) if op.flag("use_peepholes", True) else None
    defaults = {"gate_activation": "sigmoid", "candidate_activation": "tanh", "cell_activation": "tanh"}
    activations = [_activation(op, *pair) for pair in defaults.items()]
    recurrent, states = _gates(g, g.transpose(weights, 1, 0), order), (op.optional("H0"), op.optional("C0"))
    return _over_sequences(g, op, "LSTM", gates, recurrent, *states, peepholes, activations=activations)
