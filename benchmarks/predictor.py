"""Times `Predictor.run` on a model of one operator, beside a bare ONNX Runtime session."""

import tempfile
import timeit
from pathlib import Path

import numpy as np

import distinfer
from tests.support import models, reference

CALLS = 20_000


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        model = models.from_text(Path(folder, "m.onnx"), "(float[N, 4] x) => (float[N, 4] y) { y = Relu(x) }")
        predictor, session = distinfer.Predictor(model, device="cpu"), reference.session(model)
        inputs = {"x": np.ones((1, 4), np.float32)}
        for name, run in ("Predictor", lambda: predictor.run(inputs)), ("bare", lambda: session.run(None, inputs)):
            print(f"{name}: {min(timeit.repeat(run, number=CALLS)) / CALLS * 1e6:.1f} microseconds")


if __name__ == "__main__":
    main()
