"""Models with random weights, in the shapes that real exporters give."""

import json
from itertools import pairwise
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from tests.support.data import WORDS

FLOAT, INT64 = TensorProto.FLOAT, TensorProto.INT64


def from_text(path, graph, opset=18, **weights):
    """A model from ONNX's own text form; keywords are its weights."""
    model = onnx.parser.parse_model(
        f'<ir_version: 9, opset_import: ["": {opset}, "com.microsoft": 1, "distinfer": 1]> g {graph}'
    )
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(value), name) for name, value in weights.items())
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path)
    return str(path)


class Graph:
    def __init__(self, seed=0):
        self.random, self.nodes, self.weights = np.random.default_rng(seed), [], []

    def constant(self, value, dtype=np.float32):
        self.weights.append(numpy_helper.from_array(np.asarray(value, dtype), f"w{len(self.weights)}"))
        return self.weights[-1].name

    def ints(self, value):
        return self.constant(value, np.int64)

    def normal(self, *shape, scale=1.0):
        return self.constant(self.random.standard_normal(shape, np.float32) * scale)

    def __call__(self, op_type, *inputs, name=None, **attributes):
        name = name or f"{op_type.lower()}{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, inputs, [name], name=f"node_{name}", **attributes))
        return name

    def linear(self, x, inputs, outputs):
        return self(
            "Add", self("MatMul", x, self.normal(inputs, outputs, scale=inputs**-0.5)), self.normal(outputs, scale=0.1)
        )

    def layer_norm(self, x, width, name=None):
        centred = self("Sub", x, self("ReduceMean", x, axes=[-1]))
        variance = self("ReduceMean", self("Pow", centred, self.constant(2)), axes=[-1])
        unit = self("Div", centred, self("Sqrt", self("Add", variance, self.constant(1e-12))))
        scale = self.constant(1 + 0.1 * self.random.standard_normal(width))
        return self("Add", self("Mul", unit, scale), self.normal(width, scale=0.1), name=name)

    def save(self, path, inputs, outputs, opset=13, **options):
        inputs, outputs = (
            [helper.make_tensor_value_info(n, *info) for n, info in side.items()] for side in (inputs, outputs)
        )
        graph = helper.make_graph(self.nodes, "graph", inputs, outputs, self.weights)
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        onnx.save(
            helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", opset)]), path, **options
        )
        return str(path)


def mlp(path, widths=(32, 64, 32, 1), rows="rows", seed=0, **options):
    g, x = Graph(seed), "x"
    for inputs, outputs in pairwise(widths[:-1]):
        x = g("Relu", g.linear(x, inputs, outputs))
    g("Identity", g.linear(x, *widths[-2:]), name="score")
    return g.save(path, {"x": (FLOAT, [rows, widths[0]])}, {"score": (FLOAT, [rows, widths[-1]])}, **options)


def encoder(folder, width=32, layers=2, heads=4, positions=64, rows="rows", tokens="tokens", masked=True, seed=0):
    """A BERT with its tokenizer. Without `masked`, attention sees the padding."""
    g, head = Graph(seed), width // heads
    length = g("Gather", g("Shape", "input_ids"), g.ints([1]))
    places = g("Gather", g.normal(positions, width), g("Slice", g.ints(np.arange(positions)), g.ints([0]), length))
    x = g(
        "Add",
        g("Gather", g.normal(len(WORDS) + 4, width), "input_ids"),
        g("Gather", g.normal(2, width), "token_type_ids"),
    )
    x = g.layer_norm(g("Add", x, places), width)
    kept = g("Cast", g("Unsqueeze", "attention_mask", g.ints([1, 2])), to=FLOAT)
    bias = g("Mul", g("Sub", g.constant(1), kept), g.constant(-1e12 if masked else 0))
    for layer in range(layers):
        leading = g("Slice", g("Shape", x), g.ints([0]), g.ints([2]))
        split = g("Concat", leading, g.ints([heads]), g.ints([head]), axis=0)
        q, k, v = (
            g("Transpose", g("Reshape", g.linear(x, width, width), split), perm=perm)
            for perm in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
        )
        weights = g("Softmax", g("Add", g("Div", g("MatMul", q, k), g.constant(head**0.5)), bias), axis=-1)
        mixed = g("Transpose", g("MatMul", weights, v), perm=[0, 2, 1, 3])
        mixed = g("Reshape", mixed, g("Concat", leading, g.ints([width]), axis=0))
        x = g.layer_norm(g("Add", g.linear(mixed, width, width), x), width, name=f"attended{layer}")
        wide = g.linear(x, width, 4 * width)
        gate = g("Add", g("Erf", g("Div", wide, g.constant(2**0.5))), g.constant(1))
        wide = g("Mul", g("Mul", wide, gate), g.constant(0.5))
        name = "last_hidden_state" if layer == layers - 1 else f"hidden{layer}"
        x = g.layer_norm(g("Add", g.linear(wide, 4 * width, width), x), width, name=name)
    inputs = dict.fromkeys(("input_ids", "attention_mask", "token_type_ids"), (INT64, [rows, tokens]))
    g.save(Path(folder) / "model.onnx", inputs, {"last_hidden_state": (FLOAT, [rows, tokens, width])})
    write_tokenizer(folder, positions)
    return str(folder)


def write_tokenizer(folder, max_length):
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]"]
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "normalizer": {"type": "Lowercase"},
        "pre_tokenizer": {"type": "Whitespace"},
        "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", 2], "sep": ["[SEP]", 3]},
        "model": {
            "type": "WordLevel",
            "vocab": {word: n for n, word in enumerate([*special, *WORDS])},
            "unk_token": "[UNK]",
        },
    }
    (Path(folder) / "tokenizer.json").write_text(json.dumps(tokenizer))
    (Path(folder) / "tokenizer_config.json").write_text(
        json.dumps({"model_max_length": max_length, "pad_token": "[PAD]"})
    )


def token_inputs(text, second=None, max_length=None):
    """What that tokenizer should give for one row, worked out without it."""
    ids = [[WORDS.index(word) + 4 if word in WORDS else 1 for word in part.split()] for part in (text, second or "")]
    first = [2, *ids[0][: max_length and max_length - 2], 3]
    rest = [] if second is None else [*ids[1], 3]
    return {
        "input_ids": np.array([first + rest]),
        "attention_mask": np.ones((1, len(first + rest)), np.int64),
        "token_type_ids": np.array([[0] * len(first) + [1] * len(rest)]),
    }


def resnet(folder, size=32, widths=(8, 16, 32), blocks=1, classes=10, seed=0):
    """With its labels and a preprocessor config. `size` may be None, for any height and width."""
    g = Graph(seed)

    def conv(x, inputs, outputs, kernel, stride=1):
        weight = g.normal(outputs, inputs, kernel, kernel, scale=(inputs * kernel**2) ** -0.5)
        return g("Conv", x, weight, g.normal(outputs, scale=0.1), pads=[kernel // 2] * 4, strides=[stride] * 2)

    x, depth = g("Relu", conv("pixel_values", 3, widths[0], 3)), widths[0]
    for width in widths:
        for block in range(blocks):
            stride = 1 if block else 2
            inner = conv(g("Relu", conv(x, depth, width, 3, stride)), width, width, 3)
            x, depth = g("Relu", g("Add", inner, x if block else conv(x, depth, width, 1, stride))), width
    g(
        "Gemm",
        g("Flatten", g("GlobalAveragePool", x), name="pooled"),
        g.normal(classes, depth),
        g.normal(classes),
        transB=1,
        name="logits",
    )
    shape = ["rows", 3, size or "height", size or "width"]
    g.save(Path(folder) / "model.onnx", {"pixel_values": (FLOAT, shape)}, {"logits": (FLOAT, ["rows", classes])})
    (Path(folder) / "config.json").write_text(json.dumps({"id2label": {n: f"class {n}" for n in range(classes)}}))
    geometry = {"size": {"shortest_edge": size}, "crop_pct": 0.875} if size else {"do_resize": False}
    config = {"resample": 3, "image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225], **geometry}
    (Path(folder) / "preprocessor_config.json").write_text(json.dumps(config))
    return str(folder)
