"""Transformer blocks in the forms that exporters give, and a way to run the ranks of a sharded program."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime

from tests.support.models import FLOAT, Graph

WIDTH, HEADS, HEAD = 48, 6, 8


def run_ranks(programs, batches):
    """For each batch, each rank's outputs. The ranks become one graph, in which an all-reduce is a Sum."""
    models = [ir.to_proto(program) for program in programs]
    graphs = [onnx.compose.add_prefix_graph(m.graph, f"{rank}:", rename_inputs=False) for rank, m in enumerate(models)]
    nodes = []
    for peers in zip(*(graph.node for graph in graphs), strict=True):
        partials = [node.input[0] for node in peers]
        nodes += [onnx.helper.make_node("Sum", partials, n.output) if n.op_type == "AllReduce" else n for n in peers]
    outputs, weights, declared = (
        [item for graph in graphs for item in getattr(graph, field)]
        for field in ("output", "initializer", "value_info")
    )
    merged = onnx.helper.make_graph(nodes, "ranks", graphs[0].input, outputs, weights, value_info=declared)
    model = onnx.helper.make_model(merged, ir_version=models[0].ir_version, opset_imports=models[0].opset_import)
    onnx.shape_inference.infer_shapes(model, strict_mode=True)  # fails on a stale shape
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    count = len(graphs[0].output)
    results = [session.run(None, batch) for batch in batches]
    return [[flat[start : start + count] for start in range(0, len(flat), count)] for flat in results]


class Layer(Graph):
    """From `x` of shape [rows, tokens, WIDTH] to `y`."""

    def shape(self, *sizes, like="x"):
        """A string among the sizes names an axis of `x`."""
        axes = {"rows": 0, "tokens": 1}
        pieces = [
            self("Gather", self("Shape", like), self.ints([axes[s]])) if s in axes else self.ints([s]) for s in sizes
        ]
        return self("Concat", *pieces, axis=0)

    def reshape(self, x, *sizes):
        return self("Reshape", x, self.shape(*sizes))

    def several(self, op_type, count, *inputs, **attributes):
        first = self(op_type, *inputs, **attributes)
        self.nodes[-1].output.extend(f"{first}_{n}" for n in range(1, count))
        return list(self.nodes[-1].output)

    def slice(self, x, start, end, axis=-1):
        return self("Slice", x, self.ints([start]), self.ints([end]), self.ints([axis]))

    def to_heads(self, x, heads=-1, head=HEAD):
        return self("Transpose", self.reshape(x, "rows", "tokens", heads, head), perm=[0, 2, 1, 3])

    def heads(self, count=HEADS):
        return self.to_heads(self.linear("x", WIDTH, count * HEAD))

    def attend(self, q, k, v, bias=None):
        scores = self("MatMul", q, self("Transpose", k, perm=[0, 1, 3, 2]))
        return self("MatMul", self("Softmax", self("Add", scores, bias) if bias else scores, axis=3, name="weights"), v)

    def merge(self, heads):
        merged = self.reshape(self("Transpose", heads, perm=[0, 2, 1, 3]), "rows", "tokens", -1)
        return self.linear(merged, WIDTH, WIDTH)

    def finish(self, path, y, opset=18, **outputs):
        self("Identity", y, name="y")
        outputs = dict.fromkeys(("y", *outputs), (FLOAT, None))
        return self.save(path, {"x": (FLOAT, ["rows", "tokens", WIDTH])}, outputs, opset)


def fused_then_split(g):
    """GPT-2, with Gemm on flattened rows."""
    weight = g.normal(WIDTH, 3 * WIDTH, scale=0.1)
    fused = g.reshape(g("Gemm", g.reshape("x", -1, WIDTH), weight, g.normal(3 * WIDTH)), "rows", "tokens", 3 * WIDTH)
    mixed = g.attend(*map(g.to_heads, g.several("Split", 3, fused, axis=2)))
    flat = g.reshape(g("Transpose", mixed, perm=[0, 2, 1, 3]), -1, WIDTH)
    return g("Gemm", flat, g.normal(WIDTH, WIDTH), g.normal(WIDTH), transB=1, alpha=0.5, beta=2.0)


def fused_then_reshaped(g):
    """timm."""
    fused = g.reshape(g.linear("x", WIDTH, 3 * WIDTH), "rows", "tokens", 3, HEADS, HEAD)
    stacked = g("Transpose", fused, perm=[2, 0, 3, 1, 4])
    return g.merge(g.attend(*(g("Gather", stacked, g.ints(n)) for n in range(3))))


def fused_within_heads(g):
    """GPT-NeoX."""
    fused = g.to_heads(g.linear("x", WIDTH, 3 * WIDTH), HEADS, -1)
    return g.merge(g.attend(*(g.slice(fused, n * HEAD, (n + 1) * HEAD) for n in range(3))))


def grouped_rotary(g, key_heads=3):
    """Llama."""

    def rotated(x):
        turned = g("Concat", g("Neg", g.slice(x, HEAD // 2, HEAD)), g.slice(x, 0, HEAD // 2), axis=-1)
        return g("Add", g("Mul", x, g("Cos", angles)), g("Mul", turned, g("Sin", angles)))

    def repeated(x):
        copies = g.shape("rows", key_heads, HEADS // key_heads, "tokens", HEAD)
        return g.reshape(g("Expand", g("Unsqueeze", x, g.ints([2])), copies), "rows", HEADS, "tokens", HEAD)

    angles = g("Slice", g.normal(64, HEAD), g.ints([0]), g.shape("tokens"))
    return g.merge(g.attend(rotated(g.heads()), repeated(rotated(g.heads(key_heads))), repeated(g.heads(key_heads))))


def biased_by_head(g):
    """A constant for each head, and a mask that is already expanded to the shape of a split tensor."""
    q, k, v = g.heads(), g.heads(), g.heads()
    mask = g("Mul", g.reshape(g.slice("x", 0, 1), "rows", 1, 1, "tokens"), g.normal(HEADS, 1, 1))
    mask = g("Expand", mask, g("Concat", g.slice(g("Shape", q), 0, 3), g.ints([1]), axis=0))
    return g.merge(g.attend(g("Mul", q, g.normal(HEADS, 1, HEAD)), k, v, mask))


def heads_among_rows(g):
    """torch.nn.MultiheadAttention, which multiplies tensors of shape [rows * heads, tokens, features]."""
    q, k, v = (g.reshape(g.heads(), -1, "tokens", HEAD) for _ in range(3))
    bias = g.reshape(g("Transpose", g.slice("x", 0, HEADS), perm=[0, 2, 1]), -1, 1, "tokens")
    scores = g("Add", g("MatMul", q, g("Transpose", k, perm=[0, 2, 1])), bias)
    return g.merge(g.reshape(g("MatMul", g("Softmax", scores), v), "rows", HEADS, "tokens", HEAD))


def attention_operator(g):
    k, v, q = g.heads(3), g.heads(3), g.heads()
    return g.merge(g("Attention", q, k, v, is_causal=1))


def gated(g):
    gate = g.linear("x", WIDTH, 50)
    return g.linear(g("Mul", g("Mul", gate, g("Sigmoid", gate)), g.linear("x", WIDTH, 50)), 50, WIDTH)


def gated_and_fused(g):
    fused = g.linear("x", WIDTH, 100)
    return g.linear(g("Mul", g("Relu", g.slice(fused, 0, 50)), g.slice(fused, -50, np.iinfo(np.int64).max)), 50, WIDTH)
