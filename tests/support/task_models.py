"""Tiny ONNX models with the inputs, outputs and config.json of each kind of Hugging Face model."""

import json
from pathlib import Path

import numpy as np

from tests.support import models

_TOKENS = "(int64[N, L] input_ids, int64[N, L] attention_mask)"
_PIXELS = "(float[N, 3, H, W] pixel_values)"
_COLOURS = "colours = ReduceMean<keepdims = 0>(pixel_values, sides)"
TABLE = np.random.default_rng(0).standard_normal((100, 100), np.float32)


def write_json(folder, name, content):
    (path := Path(folder) / name).parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))


def _described(folder, architecture, labels, **config):
    named = {"id2label": dict(enumerate(labels))} if labels else {}
    write_json(folder, "config.json", {"architectures": [architecture], **named, **config})
    return str(folder)


def text_classifier(folder, labels=("bad", "good"), **config):
    """Its scores are the row of `TABLE` for the first word."""
    graph = f"""{_TOKENS} => (float[N, {len(labels)}] logits) {{
        word = Gather<axis = 1>(input_ids, first)  logits = Gather(table, word) }}"""
    models.from_text(folder / "model.onnx", graph, table=TABLE[:, : len(labels)], first=1)
    models.write_tokenizer(folder, 64)
    return _described(folder, "BertForSequenceClassification", labels, **config)


def token_scorer(folder, architecture="BertForTokenClassification", labels=("O", "B-PER", "B-LOC")):
    width = len(labels) or len(TABLE)
    graph = f"{_TOKENS} => (float[N, L, {width}] logits) {{ logits = Gather(table, input_ids) }}"
    models.from_text(folder / "model.onnx", graph, table=TABLE[:, :width])
    models.write_tokenizer(folder, 64)
    return _described(folder, architecture, labels)


def language_model(folder):
    return token_scorer(folder, "GPT2LMHeadModel", ())


def image_encoder(folder):
    graph = f"{_PIXELS} => (float[N, 8] pooler_output) {{ {_COLOURS}  pooler_output = MatMul(colours, w) }}"
    models.from_text(folder / "model.onnx", graph, sides=[2, 3], w=TABLE[:3, :8])
    write_json(folder, "preprocessor_config.json", {"size": 16})
    return _described(folder, "Dinov2Model", ())


def detector(folder):
    """Of its two boxes, the first is surely of class 1 and the second holds no object."""
    graph = f"""{_PIXELS} => (float[N, 2, 3] logits, float[N, 2, 4] pred_boxes) {{ {_COLOURS}
        hint = Unsqueeze(colours, one)  logits = Add(hint, sure)
        raw = MatMul(logits, w)  pred_boxes = Sigmoid(raw) }}"""
    sure = np.float32([[0, 9, 0], [0, 0, 9]])
    models.from_text(folder / "model.onnx", graph, sides=[2, 3], one=[1], sure=sure, w=TABLE[:3, :4] / 9)
    return _described(folder, "DetrForObjectDetection", ("cat", "dog"))
