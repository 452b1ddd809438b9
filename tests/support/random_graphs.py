"""Seeded graphs with branches, joins, shared weights, shape arithmetic and subgraphs."""

import numpy as np
from onnx import TensorProto, helper

from tests.support.models import FLOAT, Graph

WIDTH = 4


def random_graph(path, seed, most_nodes=30):
    """Returns the names of its outputs. Every tensor of the main flow is [rows, WIDTH]."""
    g = Graph(seed)
    random, flow, shared = g.random, ["x", "z"], g.normal(WIDTH, WIDTH, scale=0.5)

    def pick():
        return flow[-1 - min(int(random.exponential(3)), len(flow) - 1)]

    def branch(op_type):
        name = f"branch{len(g.nodes)}{op_type}"
        node = helper.make_node(op_type, [pick()], [name], name=f"node_{name}")
        return helper.make_graph([node], name, [], [helper.make_tensor_value_info(name, FLOAT, ["rows", WIDTH])])

    makers = [
        lambda: g(random.choice(["Relu", "Tanh", "Sigmoid", "Neg", "Abs", "Sin"]), pick()),
        lambda: g(random.choice(["Add", "Sub", "Max", "Min"]), pick(), pick()),
        lambda: g("Mul", g("Tanh", pick()), pick()),
        lambda: g("MatMul", pick(), shared),
        lambda: g.linear(pick(), WIDTH, WIDTH),
        lambda: g("Reshape", g("Reshape", pick(), g.ints([-1])), g("Shape", pick())),
        lambda: g("Where", g("Greater", pick(), g.constant(0.123)), pick(), pick()),
        lambda: g(
            "If",
            g("Cast", g("Size", pick()), to=TensorProto.BOOL),
            then_branch=branch("Neg"),
            else_branch=branch("Abs"),
        ),
    ]
    for _ in range(random.integers(2, most_nodes)):
        flow.append(makers[random.choice(len(makers), p=[0.25, 0.25, 0.1, 0.1, 0.1, 0.07, 0.07, 0.06])]())
    outputs = list(dict.fromkeys([flow[-1], flow[random.integers(2, len(flow))]]))
    g.save(path, *(dict.fromkeys(names, (FLOAT, ["rows", WIDTH])) for names in (["x", "z"], outputs)))
    return outputs


def random_inputs(rows, seed=0):
    random = np.random.default_rng(seed)
    return {name: random.standard_normal((rows, WIDTH), np.float32) for name in ("x", "z")}
