"""Runs `init` and `submit` on models from the Hub, and compares the results with the models' own libraries.

`scripts/check-models [MODEL ...]` runs it. Fails if a number is off by more than 1e-3 or a label differs.
"""

import io
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import sentence_transformers
import torch
import transformers
from PIL import Image
from sklearn.datasets import load_sample_images

TOLERANCE = 1e-3
REVIEWS = (Path(__file__).parents[1] / "jobs/data/reviews.txt").read_text("utf-8").splitlines()
TEXTS = [
    *REVIEWS,
    "Angela Merkel met Tim Cook of Apple in São Paulo.",
    "  ÉCOLE   naïve 東京 🙂 don't\tstop\n",
    "Ok",
    " ".join(REVIEWS * 4),  # longer than any of the models takes
]
Columns = dict[str, list[Any]]


def texts() -> Columns:
    return {"text": TEXTS}


def pairs() -> Columns:
    return {"query": TEXTS[3:] + TEXTS[:3], "passage": TEXTS[:15] + TEXTS[18:] + TEXTS[15:18]}


def photos() -> Columns:
    """Crops of the two photos that come with scikit-learn."""
    random, files = np.random.default_rng(0), []
    for pixels in load_sample_images().images * 12:
        (top, left), (height, width) = random.integers(0, 150, 2), random.integers(120, 480, 2)
        Image.fromarray(pixels[top : top + height, left : left + width]).save(file := io.BytesIO(), "JPEG")
        files.append(file.getvalue())
    return {"photo": files}


def embeddings(name: str, rows: Columns) -> Columns:
    return {"embedding": list(sentence_transformers.SentenceTransformer(name).encode(rows["text"], batch_size=1))}


def relevance(name: str, rows: Columns) -> Columns:
    both = list(zip(rows["query"], rows["passage"], strict=True))
    return {"score": list(sentence_transformers.CrossEncoder(name).predict(both, batch_size=1))}


def _inputs(name: str, rows: Columns) -> list[Any]:
    if "text" in rows:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        return [tokenizer(text, truncation=True, return_tensors="pt") for text in rows["text"]]
    processor = transformers.AutoImageProcessor.from_pretrained(name, backend="pil")
    return [processor(Image.open(io.BytesIO(photo)), return_tensors="pt") for photo in rows["photo"]]


def _classified(kind: Any, name: str, rows: Columns) -> tuple[list[Any], list[Any]]:
    model = kind.from_pretrained(name)
    scores = [model(**inputs).logits[0].softmax(-1).numpy() for inputs in _inputs(name, rows)]
    names = np.array([model.config.id2label[number] for number in range(model.config.num_labels)])
    return [names[row.argmax(-1)].tolist() for row in scores], scores


def sentiment(name: str, rows: Columns) -> Columns:
    labels, scores = _classified(transformers.AutoModelForSequenceClassification, name, rows)
    return {"label": labels, "scores": scores}


def entities(name: str, rows: Columns) -> Columns:
    return {"label": _classified(transformers.AutoModelForTokenClassification, name, rows)[0]}


def image_classes(name: str, rows: Columns) -> Columns:
    labels, scores = _classified(transformers.AutoModelForImageClassification, name, rows)
    return {"label": labels, "top5.values": [np.sort(row)[:-6:-1] for row in scores]}


def image_embeddings(name: str, rows: Columns) -> Columns:
    model = transformers.AutoModel.from_pretrained(name)
    return {"embedding": [model(**inputs).pooler_output[0].numpy() for inputs in _inputs(name, rows)]}


def perplexity(name: str, rows: Columns) -> Columns:
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    return {"perplexity": [model(**row, labels=row["input_ids"]).loss.exp().item() for row in _inputs(name, rows)]}


MODELS = {
    "sentence-transformers/all-MiniLM-L6-v2": (texts, embeddings),
    "sentence-transformers/all-mpnet-base-v2": (texts, embeddings),
    "intfloat/e5-small-v2": (texts, embeddings),
    "cross-encoder/ms-marco-MiniLM-L6-v2": (pairs, relevance),
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": (texts, sentiment),
    "dslim/bert-base-NER": (texts, entities),
    "microsoft/resnet-50": (photos, image_classes),
    "google/vit-base-patch16-224": (photos, image_classes),
    "facebook/dinov2-small": (photos, image_embeddings),
    "distilbert/distilgpt2": (texts, perplexity),
}


def scored(name: str, rows: Columns) -> tuple[pa.Table, float]:
    with tempfile.TemporaryDirectory() as folder:
        pq.write_table(pa.table(rows), f"{folder}/rows.parquet")
        started, command = time.perf_counter(), [sys.executable, "-m", "distinfer"]
        with open(f"{folder}/job.yaml", "w") as job:
            init = ["init", f"hf://{name}", f"{folder}/rows.parquet", "--output", f"{folder}/out"]
            subprocess.run([*command, *init], stdout=job, check=True)
        subprocess.run([*command, "submit", job.name, "precision=fp32"], stdout=subprocess.DEVNULL, check=True)
        return pq.read_table(f"{folder}/out").flatten(), time.perf_counter() - started


def agrees(name: str) -> bool:
    make_rows, library = MODELS[name]
    table, seconds = scored(name, rows := make_rows())
    with torch.no_grad():
        expected = library(name, rows)
    findings, is_right = [], True
    for column, wanted in expected.items():
        got = table[column].to_pylist()
        if column == "label":
            wrong = sum(ours != theirs for ours, theirs in zip(got, wanted, strict=True))
            findings.append(f"{wrong} rows with another label")
            is_right &= not wrong
            continue
        scale = np.array(wanted) if column == "perplexity" else 1  # which runs into the thousands
        errors = np.abs(np.array(got) - wanted) / scale
        error = np.where(np.isnan(got) & np.isnan(wanted), 0, errors).max()
        findings.append(f"{column} off by {error:.1e}")
        is_right &= bool(error <= TOLERANCE)
    print(
        f"{'ok' if is_right else 'WRONG':6}{name}: {len(table)} rows, {seconds:.0f} s, {', '.join(findings)}",
        flush=True,
    )
    return is_right


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    verdicts = [agrees(name) for name in sys.argv[1:] or MODELS]
    sys.exit(not all(verdicts))
