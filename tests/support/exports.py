"""The graphs in tests/exports, with random weights."""

import lzma
from pathlib import Path

import numpy as np
import onnx

from tests.support.models import write_tokenizer

FOLDER = Path(__file__).parents[1] / "exports"


def filled(name, folder):
    model = onnx.load_from_string(lzma.decompress((FOLDER / f"{name}.xz").read_bytes()))
    random = np.random.default_rng(0)
    for weight in model.graph.initializer:
        if weight.data_type == onnx.TensorProto.FLOAT and not (weight.raw_data or weight.float_data):
            shape = tuple(weight.dims)
            is_gain = len(shape) == 1 and weight.name.endswith("weight")
            spread = np.prod(shape[1:]) ** -0.5 if len(shape) == 4 else 0.1
            weight.raw_data = (is_gain + spread * random.standard_normal(shape)).astype(np.float32).tobytes()
    Path(folder).mkdir(parents=True, exist_ok=True)
    onnx.save(model, Path(folder, "model.onnx"))
    write_tokenizer(folder, 64)
    return str(folder)
