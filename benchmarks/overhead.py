"""Times whole `distinfer submit` processes beside bare ONNX Runtime, in turns, in one run."""

import argparse
import json
import os
import shutil
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from distinfer.backends.devices import count_cores  # first, since it switches telemetry off

# isort: split
import huggingface_hub
import numpy as np
import onnxruntime
import tokenizers

from tests.support import data, models
from tests.support.jobs import EMBED, FEATURES, Workspace

MAX_LENGTH = 256


def minilm() -> Path:
    files = ["*.json", "onnx/model.onnx"]
    return Path(huggingface_hub.snapshot_download("Xenova/all-MiniLM-L6-v2", allow_patterns=files))


def timed(work: Workspace, *overrides: str, cold: bool = False) -> tuple[float, dict]:
    if cold:
        shutil.rmtree(os.environ["DISTINFER_CACHE"], ignore_errors=True)
    started = time.perf_counter()
    result = work.run("--overwrite", "--json", *overrides)
    seconds = time.perf_counter() - started
    if result.returncode:
        raise SystemExit(result.stderr)
    return seconds, json.loads(result.stdout)


def sorted_batches(model: Path, texts: list[str], tokens: int) -> list[dict]:
    tokenizer = tokenizers.Tokenizer.from_file(model / "tokenizer.json").compile()
    encodings = tokenizer.encode_batch(texts, padding=None, truncation=tokenizers.Truncation(MAX_LENGTH))
    rows, batches = sorted((encoding.ids for encoding in encodings), key=len, reverse=True), []
    while rows:
        count = max(1, tokens // len(rows[0]))
        ids = np.array([row + [0] * (len(rows[0]) - len(row)) for row in rows[:count]])
        batches.append({"input_ids": ids, "attention_mask": (ids > 0).astype(np.int64), "token_type_ids": 0 * ids})
        rows = rows[count:]
    return batches


def bare_rate(model: Path, texts: list[str], tokens: int, threads: int) -> float:
    """Rows a second, with loading and tokenising done beforehand and the results dropped."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model / "onnx/model.onnx", options)
    batches = sorted_batches(model, texts, tokens)
    session.run(None, batches[0])
    started = time.perf_counter()
    with ThreadPoolExecutor(count_cores() // threads) as pool:
        list(pool.map(lambda batch: len(session.run(None, batch)), batches))
    return len(texts) / (time.perf_counter() - started)


def text_job(work: Workspace, rows: int) -> None:
    model, texts = minilm(), data.texts(rows, mean_words=57, most_words=400)
    # Cores may share each batch or take one each. The two are close, so both get the whole input.
    settings = [
        (max((512, 2048), key=lambda tokens: bare_rate(model, texts[:400], tokens, threads)), threads)
        for threads in sorted({1, count_cores()})
    ]
    feed = [{"text": "text", "max_length": MAX_LENGTH}]
    work.define(str(model), {"id": range(rows), "text": texts}, 4, feed=feed, fetch=EMBED["fetch"], keep=["id"])
    bare, best = max((bare_rate(model, texts, *setting), setting) for setting in settings)
    seconds, summary = timed(work, cold=True)
    print(f"text, {rows:,} rows: bare engine {bare:.1f} rows/s ({best[0]} tokens a batch, {best[1]} threads each)")
    for name, rate in (
        ("whole process, cold cache", rows / seconds),
        ("once running", rows / summary["scoring_seconds"]),
    ):
        print(f"  distinfer, {name}: {rate:.1f} rows/s, {rate / bare:.0%}")


def tabular_job(work: Workspace, rows: int, files: int, repeats: int) -> None:
    work.define(models.mlp(work / "mlp.onnx"), data.features(rows), files, feed=FEATURES, keep=["id"])
    cold, warm = (statistics.median(timed(work, cold=cold)[0] for _ in range(repeats)) for cold in (True, False))
    print(f"tabular, {rows:,} rows: {cold:.2f} s with a cold cache, {warm:.2f} s with a warm one")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--texts", type=int, default=10_000, help="rows of the text job; 0 leaves it out")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["DISTINFER_CACHE"] = f"{folder}/cache"
        print(f"{count_cores()} cores, ONNX Runtime {onnxruntime.__version__}")
        tabular_job(Workspace(f"{folder}/small"), 100, 1, 5)
        tabular_job(Workspace(f"{folder}/large"), 8_000_000, 8, 3)
        if options.texts:
            text_job(Workspace(f"{folder}/text"), options.texts)


if __name__ == "__main__":
    main()
