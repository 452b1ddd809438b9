"""Scales, biases and batch norms go into the convolutions beside them, and no value changes."""

import numpy as np
import pytest

from distinfer.analysis.folding import fold_scales
from distinfer.models.loading import load_program
from tests.paddle import writing
from tests.paddle.running import assert_matches, run
from tests.paddle.writing import op
from tests.test_paddle_models import PUBLIC, assert_gives_expected, model_folder

RANDOM = np.random.default_rng(0)
INPUTS = {"x": RANDOM.standard_normal((2, 4, 4, 4), np.float32)}
SHAPES = {"full": (4, 4, 3, 3), "halves": (4, 2, 3, 3), "a": (4,), "b": (4,), "c": (4,), "d": (4,)}
WEIGHTS = {name: RANDOM.uniform(0.5, 2, shape).astype(np.float32) for name, shape in SHAPES.items()}


def convolution(kind="conv2d", groups=1, padding=0):
    weights, settings = "full" if groups == 1 else "halves", {"groups": groups, "paddings": [padding] * 2}
    return lambda x, y: op(kind, {"Input": x, "Filter": weights}, {"Output": y}, **settings)


def along(axis, kind):
    return lambda x, y: op(f"elementwise_{kind}", {"X": x, "Y": "a"}, y, axis=axis)


def norm(x, y):
    return op("batch_norm", {"X": x, "Scale": "a", "Bias": "b", "Mean": "c", "Variance": "d"}, {"Y": y})


def shift(x, y):
    return op("scale", {"X": x}, y, scale=-0.5, bias=2.0)


def relu(x, y):
    return op("relu", x, y)


@pytest.mark.parametrize(
    ("steps", "also_fetched", "left"),
    [
        ([convolution(padding=1), along(1, "add"), norm, shift], (), ["Conv"]),
        ([convolution(groups=2), along(1, "mul")], (), ["Conv"]),
        ([convolution("conv2d_transpose", groups=2), norm], (), ["ConvTranspose"]),
        ([relu, norm, shift, convolution(groups=2), norm], (), ["Relu", "Conv"]),
        ([relu, along(1, "mul"), convolution(padding=1)], (), ["Relu", "Conv"]),
        ([relu, shift, convolution(padding=1)], (), ["Relu", "BatchNormalization", "Conv"]),
        ([convolution(padding=1), along(3, "mul")], (), ["Conv", "Mul"]),
        ([convolution(), norm, norm], ("t1",), ["Conv", "BatchNormalization"]),
        ([convolution(), norm, norm], ("t2",), ["Conv", "BatchNormalization"]),
    ],
)
def test_folding(steps, also_fetched, left):
    names = ["x", *(f"t{number}" for number in range(1, len(steps))), "y"]
    operations = [step(*names[number : number + 2]) for number, step in enumerate(steps)]
    parameters = b"".join(writing.record(WEIGHTS[name]) for name in sorted(WEIGHTS))
    program = load_program(writing.program(operations, INPUTS, WEIGHTS, ("y", *also_fetched)), parameters)
    expected = run(program, INPUTS)
    fold_scales(program)
    assert [node.op_type for node in program.graph] == left
    for name, actual in run(program, INPUTS).items():
        assert_matches(actual, expected[name], 1e-5)


@pytest.mark.parametrize("name", ["tiny_cnn_perfile", *PUBLIC[:3]])
def test_folded_models(name):
    program = load_program(model_folder(name))
    assert fold_scales(program)
    assert_gives_expected(program, model_folder(name))
