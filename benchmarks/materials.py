"""Models and rows of realistic size, for benchmarks. No two rows are alike."""

import functools
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import huggingface_hub.utils
import numpy as np
import pyarrow as pa
import pyarrow.compute
from PIL import Image

from benchmarks.peers.functions import MAX_LENGTH, MEAN, STD
from tests.support import data, jobs, models

EMBED = {"feed": [{"text": "text", "max_length": MAX_LENGTH}], "fetch": jobs.EMBED["fetch"]}
CLASSIFY = {
    "feed": [{"image": "image", "resize": 256, "crop": 224, "mean": MEAN, "std": STD}],
    "fetch": {"class": {"apply": ["argmax"]}},
}


@functools.cache
def minilm() -> Path:
    huggingface_hub.utils.disable_progress_bars()
    files = ["*.json", "onnx/model.onnx"]
    return Path(huggingface_hub.snapshot_download("Xenova/all-MiniLM-L6-v2", allow_patterns=files))


def resnet50(folder: Path) -> Path:
    """With random weights, and its batch norms folded as PyTorch's exporter leaves them."""
    g = models.Graph()

    def conv(x, inputs, outputs, kernel, stride=1, gain=2.0):
        weight = g.normal(outputs, inputs, kernel, kernel, scale=(gain / inputs / kernel**2) ** 0.5)
        shape = {"kernel_shape": [kernel] * 2, "pads": [kernel // 2] * 4, "strides": [stride] * 2}
        return g("Conv", x, weight, g.normal(outputs, scale=0.05), **shape)

    x = g("Relu", conv("pixel_values", 3, 64, 7, 2))
    x, depth = g("MaxPool", x, kernel_shape=[3, 3], pads=[1] * 4, strides=[2, 2]), 64
    for width, blocks in {64: 3, 128: 4, 256: 6, 512: 3}.items():
        for block in range(blocks):
            stride = 1 if block or width == 64 else 2
            inner = g("Relu", conv(g("Relu", conv(x, depth, width, 1)), width, width, 3, stride))
            shortcut = x if block else conv(x, depth, 4 * width, 1, stride, gain=1.0)
            x, depth = g("Relu", g("Add", conv(inner, width, 4 * width, 1, gain=0.2), shortcut)), 4 * width
    pooled = g("Flatten", g("GlobalAveragePool", x))
    g("Gemm", pooled, g.normal(1000, depth, scale=depth**-0.5), g.normal(1000, scale=0.05), transB=1, name="logits")
    ends = {"pixel_values": (models.FLOAT, ["rows", 3, 224, 224])}, {"logits": (models.FLOAT, ["rows", 1000])}
    g.save(folder / "model.onnx", *ends)
    return folder


def texts(count: int, mean_tokens: int = 59, seed: int = 0) -> pa.Table:
    """Log-normal lengths, and MiniLM's own English words at the frequencies of Zipf's law."""
    vocabulary = json.loads((minilm() / "tokenizer.json").read_bytes())["model"]["vocab"]
    words = pa.array(word for word in vocabulary if word.isascii() and word.isalpha() and len(word) > 1)
    random, odds = np.random.default_rng(seed), 1 / np.arange(3, len(words) + 3)
    lengths = np.maximum(4, random.lognormal(np.log(mean_tokens - 0.5) - 0.32, 0.8, count).astype(int))
    chosen = words.cast(pa.large_string()).take(random.choice(len(words), lengths.sum(), p=odds / odds.sum()))
    sentences = pa.LargeListArray.from_arrays(np.concatenate([[0], lengths.cumsum()]), chosen)
    joined = pa.compute.binary_join(sentences, pa.scalar(" ", pa.large_string()))
    return pa.table({"id": np.arange(count), "text": joined.cast(pa.string())})


def photos(count: int) -> pa.Table:
    """JPEGs of about 500 x 375 pixels and 62 kB: colours of their own under a grain."""
    grain = np.random.default_rng(0).integers(0, 256, (512, 512, 1), np.uint8).repeat(3, 2)
    grain = Image.fromarray(grain).resize((1024, 1024), Image.Resampling.BICUBIC)

    def photo(seed: int) -> bytes:
        random = np.random.default_rng(seed)
        left, top, width, height = random.integers([0, 0, 450, 335], [450, 450, 550, 415]).tolist()
        tint = Image.new("RGB", (width, height), tuple(random.integers(0, 256, 3).tolist()))
        colours = Image.blend(data.picture(width, height, seed), tint, random.random())
        return data.encoded(Image.blend(colours, grain.crop((left, top, left + width, top + height)), 0.24), quality=85)

    with ThreadPoolExecutor() as pool:
        return pa.table({"id": np.arange(count), "image": pa.array(pool.map(photo, range(count)), pa.large_binary())})
