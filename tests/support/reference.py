"""What results should be, from plain ONNX Runtime, NumPy and Pillow, with no code of distinfer's."""

import io
from pathlib import Path

import numpy as np
import onnxruntime
from PIL import Image, ImageOps


def session(model):
    path = Path(model) / "model.onnx" if Path(model).is_dir() else model
    return onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])


def one_at_a_time(model, rows):
    """The first output for each row's inputs, without its batch axis."""
    loaded = session(model)
    return [loaded.run(None, row)[0][0] for row in rows]


def tabular(model, table):
    matrix = np.stack([table[name].to_numpy() for name in table.column_names if name.startswith("f")], axis=1)
    return np.array(one_at_a_time(model, ({"x": row[np.newaxis]} for row in matrix))).squeeze(-1)


def embeddings(model, rows):
    pooled = np.array([hidden.mean(axis=0) for hidden in one_at_a_time(model, rows)])
    return pooled / np.linalg.norm(pooled, axis=1, keepdims=True)


def imagenet_inputs(data, size=None):
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB")
    if size:
        short, (width, height) = int(size / 0.875), image.size
        target = (short, int(short * height / width)) if width <= height else (int(short * width / height), short)
        left, top = (target[0] - size) // 2, (target[1] - size) // 2
        image = image.resize(target, Image.Resampling.BICUBIC).crop((left, top, left + size, top + size))
    pixels = (np.asarray(image) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return {"pixel_values": pixels.transpose(2, 0, 1)[np.newaxis].astype(np.float32)}


def softmax(scores):
    powers = np.exp(scores - np.max(scores, axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)
