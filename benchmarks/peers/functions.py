"""The function that a user gives to Ray Data or Daft: Arrow columns in, an array of results out."""

import functools
import io
import json
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa

MAX_LENGTH = 256
MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


@dataclass(frozen=True)
class Task:
    kind: str  # tabular, text or images
    model: str
    input: str
    output: str
    columns: Sequence[str]
    rows_a_call: int | None  # that the runner hands to the function; None for a whole block
    batch: int  # rows for the engine; for text, tokens
    workers: int  # calls of the function at once
    threads: int = 1  # of the engine, for each
    torch: str | None = None  # the device, where the model is PyTorch's
    settings: dict = field(default_factory=dict, hash=False)  # of the runner

    @classmethod
    def given(cls) -> "Task":
        keys = json.loads(sys.argv[1])
        return cls(**keys | {"columns": tuple(keys["columns"])})


def _onnx_runtime(task: Task) -> Callable[..., np.ndarray]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = task.threads
    graph = next(path for name in ("model.onnx", "onnx/model.onnx") if (path := Path(task.model, name)).exists())
    session = onnxruntime.InferenceSession(graph, options)
    names = [value.name for value in session.get_inputs()]

    def run(*arrays: np.ndarray) -> np.ndarray:
        return session.run(None, dict(zip(names, arrays, strict=True)))[0]

    def embed(ids: np.ndarray, mask: np.ndarray) -> np.ndarray:
        sums = (mask[:, np.newaxis].astype(np.float32) @ run(ids, mask, np.zeros_like(ids)))[:, 0]
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)

    def classify(pixels: np.ndarray) -> np.ndarray:
        mean, std = (255 * np.array(values, np.float32)[:, np.newaxis, np.newaxis] for values in (MEAN, STD))
        return run((np.ascontiguousarray(pixels.transpose(0, 3, 1, 2)) - mean) / std).argmax(1)

    return {"tabular": lambda features: run(features)[:, 0], "text": embed, "images": classify}[task.kind]


def _pytorch(task: Task) -> Callable[..., np.ndarray]:
    import torch

    model = torch.export.load(Path(task.model, "model.pt2")).module()

    @torch.inference_mode()
    def run(*arrays: np.ndarray) -> np.ndarray:
        result = model(*(torch.tensor(array, device=task.torch) for array in arrays))
        return (result.argmax(1) if task.kind == "images" else result).cpu().numpy()

    return run


@functools.cache
def engine(task: Task) -> Callable[..., np.ndarray]:
    return _pytorch(task) if task.torch else _onnx_runtime(task)


@functools.cache
def _tokenizer(folder: str):
    import tokenizers

    compiled = tokenizers.Tokenizer.from_file(Path(folder, "tokenizer.json")).compile()
    return functools.partial(compiled.encode_batch, padding=None, truncation=tokenizers.Truncation(MAX_LENGTH))


def pixels_of(images: pa.Array) -> np.ndarray:
    from PIL import Image

    def cropped(data: bytes) -> np.ndarray:
        image = Image.open(io.BytesIO(data)).convert("RGB")
        width, height = (side * 256 // min(image.size) for side in image.size)
        left, top = (width - 224) // 2, (height - 224) // 2
        resized = image.resize((width, height), Image.Resampling.BILINEAR)
        return np.asarray(resized.crop((left, top, left + 224, top + 224)))

    return np.stack(list(map(cropped, images.to_pylist())))


def batches(task: Task, columns: Sequence):
    """Each as its rows' places and the engine's inputs. Texts are sorted by length; images may be pixels already."""
    if task.kind == "text":
        rows = [np.from_dlpack(found.ids_dlpack) for found in _tokenizer(task.model)(columns[0].to_pylist())]
        lengths = np.array(list(map(len, rows)))
        order = np.argsort(-lengths)
        while len(order):
            places, order = np.split(order, [max(1, task.batch // lengths[order[0]])])
            mask = np.arange(lengths[places[0]]) < lengths[places, np.newaxis]
            ids = np.zeros(mask.shape, np.int64)
            ids[mask] = np.concatenate([rows[place] for place in places])
            yield places, (ids, mask.astype(np.int64))
        return
    arrays = [column.to_numpy() for column in columns] if task.kind == "tabular" else columns
    for start in range(0, len(columns[0]), task.batch):
        own = [array[(places := slice(start, start + task.batch))] for array in arrays]
        if task.kind == "tabular":
            yield places, (np.ascontiguousarray(np.array(own).T),)
        else:
            yield places, (own[0] if isinstance(own[0], np.ndarray) else pixels_of(own[0]),)


def score(task: Task, columns: Sequence) -> pa.Array:
    results = None
    for places, inputs in batches(task, columns):
        found = engine(task)(*inputs)
        results = np.empty((len(columns[0]), *found.shape[1:]), found.dtype) if results is None else results
        results[places] = found
    flat = pa.array(results.ravel())
    return pa.FixedSizeListArray.from_arrays(flat, results.shape[1]) if results.ndim > 1 else flat
