"""Ready-made programs for several ranks."""

from pathlib import Path

import numpy as np

from distinfer.program.rings import format_rings
from tests.support import models

RANDOM = np.random.default_rng(0)
W1, W2, W3 = (RANDOM.standard_normal(shape, np.float32) for shape in ((4, 6), (6, 4), (4, 4)))


def write(folder, rings, *programs):
    """Each program is a graph in ONNX's text form, or that and its weights."""
    for rank, program in enumerate(programs):
        graph, weights = (program, {}) if isinstance(program, str) else program
        models.from_text(Path(folder) / f"rank_{rank}/model.onnx", graph, **weights)
    (Path(folder) / "rings.csv").write_text(format_rings(rings))
    return str(folder)


def every_collective(folder):
    """Two stages of two shards. Ring 21 catches a reader that takes a peer for a rank, and ring 1 is in reverse."""
    first = """(float[N, 4] x) => () {
        a = MatMul(x, w1)  b = Relu(a)  c = MatMul(b, w2)
        d = distinfer.AllReduce<ring = 0>(c)  e = Tanh(d)
         = distinfer.Send<ring = %d, peer = 1>(e)
         = distinfer.Send<ring = %d, peer = 1>(c)
    }"""
    second = """(float[N, 4] x) => (float[N, 4] y) {
        e = distinfer.Recv<ring = %d, peer = 0>()
        c = distinfer.Recv<ring = %d, peer = 0>()
        f = MatMul(e, w3)  g = distinfer.AllGather<ring = 1, axis = 1>(f)
        h = distinfer.ReduceScatter<ring = 1, axis = 1, op = "max">(c)  i = distinfer.AllGather<ring = 1, axis = -1>(h)
        j = distinfer.Broadcast<ring = 1, root = 0>(c)
        k = Add(g, i)  l = Add(k, j)  y = Add(l, x)
    }"""
    return write(
        folder,
        {0: (0, 1), 1: (3, 2), 20: (0, 2), 21: (1, 3)},
        (first % (20, 20), {"w1": W1[:, :3], "w2": W2[:3]}),
        (first % (21, 21), {"w1": W1[:, 3:], "w2": W2[3:]}),
        (second % (20, 20), {"w3": W3[:, 1:]}),
        (second % (21, 21), {"w3": W3[:, :1]}),
    )


def every_collective_in_numpy(x):
    hidden = np.maximum(x @ W1, 0)
    parts = hidden[:, :3] @ W2[:3], hidden[:, 3:] @ W2[3:]
    return np.tanh(sum(parts)) @ W3 + np.maximum(*parts) + parts[1] + x


def scattering_rows(folder):
    """Gives -2x."""
    graph = (
        "(float[N, 4] x) => (float[N, 4] y) { a = Neg(x)  b = distinfer.ReduceScatter(a)  y = distinfer.AllGather(b) }"
    )
    return write(folder, {0: (0, 1)}, graph, graph)
