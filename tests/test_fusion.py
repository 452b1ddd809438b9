"""The native backend's passes, on graphs from both of PyTorch's exporters and on near misses."""

import numpy as np
import pytest

import distinfer
from distinfer.analysis.simplify import simplify
from distinfer.models.onnx_file import load_onnx
from distinfer.program.inference import infer_shapes
from distinfer.program.lowering import Lowering
from tests.support import data, exports, models, native, reference
from tests.support.errors import worst_row
from tests.support.jobs import EMBED

RANDOM = np.random.default_rng(0)
MASKED = {"attention": 2, "row lengths": 2, "sum and norm": 5}
BERT = {**MASKED, "linear": 12, "merge linears": 2}
SPELT = {"gelu": 2}
FIRED = {
    "bert-eager-dynamo-20": BERT,
    "bert-eager-script-17": BERT | SPELT,
    "bert-sdpa-dynamo-20": BERT,
    "bert-sdpa-dynamo-23": BERT,
    "bert-sdpa-script-14": BERT | SPELT | {"layer norm": 5},
    "distilbert-eager-script-17": BERT | SPELT,
    "distilbert-sdpa-dynamo-20": BERT,
    "roberta-eager-script-17": BERT | SPELT | {"pointwise": 2},
    "roberta-sdpa-dynamo-20": BERT | {"pointwise": 2},
    "gpt2-eager-script-17": MASKED | SPELT | {"linear": 9},
    "gpt2-sdpa-script-17": MASKED | SPELT | {"linear": 9},
    "gpt2-sdpa-dynamo-20": MASKED | SPELT | {"linear": 8},
    "gpt2-sdpa-dynamo-23": MASKED | SPELT | {"linear": 8},
    "vit-eager-script-17": BERT | SPELT | {"conv": 1, "row lengths": 0},
    "vit-sdpa-script-17": BERT | SPELT | {"conv": 1, "row lengths": 0},
    "vit-sdpa-dynamo-20": BERT | {"conv": 1},
    "resnet-eager-script-13": {"conv": 12, "linear": 1},
    "resnet-eager-dynamo-20": {"conv": 12, "linear": 1},
}


def mask_of(lengths):
    return (np.arange(max(lengths)) < np.array(lengths)[:, None]).astype(np.int64)


def texts_like(lengths):
    return {"input_ids": RANDOM.integers(5, 1000, (len(lengths), max(lengths))), "attention_mask": mask_of(lengths)}


def fused(path, lowering):
    program = load_onnx(path)[0]
    simplify(program)
    infer_shapes(program)
    names = [value.name for value in program.graph.inputs]
    run, fired = native.opened(program, lowering=lowering)
    counts = {name.removeprefix("fuse "): count for name, count in fired.items() if name != "drop idle casts"}
    return lambda inputs: run([inputs[name] for name in names]), counts


def test_every_export_is_pinned():
    assert {path.stem for path in exports.FOLDER.glob("*.xz")} == FIRED.keys()


@pytest.mark.parametrize("name", FIRED)
def test_counts_and_values_on_real_exports(tmp_path, name):
    exports.filled(name, tmp_path)
    if name.startswith(("vit", "resnet")):
        batches = [{"pixel_values": RANDOM.standard_normal((rows, 3, 16, 16), np.float32)} for rows in (2, 3)]
        lowering = Lowering(probes=batches[:1])
    else:
        batches = [texts_like([9, 3, 1]), texts_like([4, 17])]
        lowering = Lowering(masks=["attention_mask"], probes=[texts_like([5, 2]), texts_like([1, 64])])
    run, counts = fused(tmp_path / "model.onnx", lowering)
    assert counts == {kind: count for kind, count in FIRED[name].items() if count}
    session = reference.session(tmp_path / "model.onnx")
    for inputs in batches * 2:
        assert worst_row(run(inputs)[0], session.run(None, inputs)[0]) < 1e-5


def test_counts_on_minilm(work, minilm_folder):
    work.define(str(minilm_folder), {"text": data.texts(3, 5, 9)}, backend="native", **EMBED)
    plan = distinfer.plan(work.file).plan
    assert {report.name: report.changes for report in plan.passes if report.name.startswith(("fuse", "merge"))} == {
        "fuse gelu": 6,
        "fuse layer norm": 13,
        "fuse attention": 6,
        "fuse row lengths": 6,
        "fuse linear": 36,
        "merge linears": 6,
        "fuse conv": 0,
        "fuse sum and norm": 13,
        "fuse pooling": 1,
        "fuse pointwise": 2,
    }
    assert [partition.backend for partition in plan.partitions] == ["native"]


def test_mask_that_may_have_holes_stays_a_bias(tmp_path):
    exports.filled("bert-sdpa-dynamo-20", tmp_path)
    run, counts = fused(tmp_path / "model.onnx", Lowering(probes=[texts_like([5, 2])]))
    inputs = texts_like([6, 6]) | {"attention_mask": np.array([[1, 0, 1, 1, 0, 1], [0] * 6])}
    assert (counts["attention"], "row lengths" in counts) == (2, False)
    assert worst_row(run(inputs)[0], reference.session(tmp_path / "model.onnx").run(None, inputs)[0]) < 1e-5


ATTENTION = """(float[N, 2, T, 8] q, int64[N, T] mask) => (float[N, 2, T, 8] y) {{
    keys = Transpose<perm = [0, 1, 3, 2]>(q)  scores = MatMul(q, keys)  wide = Unsqueeze(mask, middle)
    real = Cast<to = 9>(wide)  {bias}  weights = Softmax(masked)  y = MatMul(weights, q)
}}"""
NEAR = """size = Shape<start = 1>(mask)  count = Squeeze(size)  places = Range(first, count, step)
    column = Unsqueeze(places, last)  apart = Sub(places, column)  far = Abs(apart)  near = Less(far, reach)
    seen = And(real, near)"""


@pytest.mark.parametrize(
    ("bias", "expected"),
    [
        ("masked = Where(real, scores, lowest)", {"attention": 1, "row lengths": 1}),
        (f"{NEAR}  masked = Where(seen, scores, lowest)", {"attention": 1}),
        ("bias = Where(real, zero, mild)  masked = Add(scores, bias)", {"attention": 1}),
        ("masked = Where(real, scores, mild)", {}),
        ("bias = Where(real, zero, mild)  sum = Add(scores, bias)  masked = Mul(sum, half)", {}),
    ],
    ids=["padding", "sliding window", "weak bias", "weak choice", "scale after bias"],
)
def test_only_padding_becomes_lengths(tmp_path, bias, expected):
    floats = {name: np.float32(n) for name, n in {"zero": 0, "lowest": -1e12, "mild": -3, "half": 0.5}.items()}
    integers = {"middle": [1, 2], "first": 0, "step": 1, "last": [1], "reach": 20}
    models.from_text(tmp_path / "m.onnx", ATTENTION.format(bias=bias), **floats, **integers)
    short, long = (
        {"q": RANDOM.standard_normal((2, 2, size, 8), np.float32), "mask": mask_of([size, size - 2])}
        for size in (5, 40)
    )
    run, counts = fused(tmp_path / "m.onnx", Lowering(masks=["mask"], probes=[short, long]))
    assert {kind: count for kind, count in counts.items() if kind != "pointwise"} == expected
    assert worst_row(run(long)[0], reference.session(tmp_path / "m.onnx").run(None, long)[0]) < 1e-5


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("a = Div(x, root)  b = Erf(a)  c = Add(one, b)  d = Mul(half, c)  y = Mul(d, x)", {"gelu": 1}),
        ("a = Div(x, half)  b = Erf(a)  c = Add(one, b)  d = Mul(half, c)  y = Mul(d, x)", {"pointwise": 1}),
        ("a = MatMul(x, w)  b = Add(a, v)  c = Relu(b)  y = Add(c, b)", {"linear": 1, "pointwise": 1}),
        ("a = Conv(x, k)  b = BatchNormalization(a, v, v, v, v)  c = Add(b, x)  y = Relu(c)", {"conv": 1}),
        ("a = Conv(x, k)  b = Mul(a, v)  y = Add(b, b)", {"conv": 1, "pointwise": 1}),
        ("a = Conv(x, k)  m = GlobalAveragePool(x)  y = Add(m, a)", {"conv": 1}),
        ("a = Add(x, v)  b = LayerNormalization(a, v)  y = Sub(b, a)", {"sum and norm": 1}),
        ("y = LayerNormalization<axis = 2>(x, w)", {}),
    ],
    ids=["gelu", "not gelu", "read twice", "conv", "factor by column", "small residual", "sum goes on", "two axes"],
)
def test_near_misses_keep_their_values(tmp_path, body, expected):
    scalars = {name: np.float32(n) for name, n in {"root": 2**0.5, "one": 1, "half": 0.5}.items()}
    weights = {
        name: RANDOM.random(shape, np.float32) for name, shape in {"w": (4, 4), "v": 4, "k": (4, 4, 1, 1)}.items()
    }
    graph = f"(float[N, 4, 4, 4] x) => (float[N, 4, 4, 4] y) {{ {body} }}"
    models.from_text(tmp_path / "m.onnx", graph, **scalars, **weights)
    run, counts = fused(tmp_path / "m.onnx", Lowering())
    inputs = {"x": RANDOM.standard_normal((3, 4, 4, 4), np.float32)}
    assert counts == expected
    assert worst_row(run(inputs)[0], reference.session(tmp_path / "m.onnx").run(None, inputs)[0]) < 1e-5
