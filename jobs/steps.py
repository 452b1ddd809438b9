"""The Python steps of detect.yaml, ocr.yaml and own_steps.yaml."""

from itertools import groupby
from pathlib import Path

import numpy as np
import pyarrow as pa

Tensors = dict[str, np.ndarray]
OBJECT = pa.struct([("class", pa.int64()), ("score", pa.float32()), ("box", pa.list_(pa.float32()))])


def confident_boxes(tensors: Tensors, batch: pa.RecordBatch, threshold: float) -> pa.Array:
    """A box is its centre, width and height, as shares of the photo's. DETR's last class means "no object"."""
    powers = np.exp(tensors["logits"] - tensors["logits"].max(axis=2, keepdims=True))
    scores = (powers / powers.sum(axis=2, keepdims=True))[..., :-1]
    photos = [
        [(own.argmax(), own.max(), box) for own, box in zip(*photo, strict=True) if own.max() > threshold]
        for photo in zip(scores, tensors["pred_boxes"], strict=True)
    ]
    return pa.array(photos, pa.list_(OBJECT))  # the type is stated, since the sample may show no object


def raised_fee(batch: pa.RecordBatch, percent: float) -> Tensors:
    fees = batch["monthly_fee"].to_numpy(zero_copy_only=False)  # a null becomes NaN
    return {"monthly_fee": fees[:, np.newaxis] * (1 + percent / 100)}


class Offer:
    """Built once in each worker."""

    def __init__(self, risk: float) -> None:
        self._risk = risk

    def __call__(self, tensors: Tensors, batch: pa.RecordBatch) -> pa.Array:
        leaving = tensors["output_probability"][:, 0] > self._risk  # the classes are "leaves" and "stays"
        plans = batch["plan"].to_pylist()
        offers = [
            f"discount on {plan or 'any plan'}" if at_risk else None
            for plan, at_risk in zip(plans, leaving, strict=True)
        ]
        return pa.array(offers, pa.string())


class Spell:
    """A recogniser gives a character for each slice of the line: repeats are merged, and blanks dropped."""

    def __init__(self, dictionary: str) -> None:
        self._characters = ["", *(Path(__file__).parent / dictionary).read_text("utf-8").splitlines(), " "]

    def __call__(self, tensors: Tensors, batch: pa.RecordBatch) -> pa.Array:
        (scores,) = tensors.values()
        lines = ["".join(self._characters[place] for place, _ in groupby(line.argmax(axis=1))) for line in scores]
        return pa.array(lines, pa.string())
