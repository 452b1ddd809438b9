"""Times models alone on the native backend, beside `torch.compile` in fp16, in one run on one GPU.

It needs no network: the weights are random. `--rehearse` runs tiny models on the CPU.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np

import distinfer
from distinfer.fleet.worker import Worker
from tests.support import data, models
from tests.support.jobs import EMBED, Workspace

TOKENS, SIDE = 64, 224
RIVAL = Path(__file__).with_name("torch_rival.py")


def rate(run, rows: int, threads: int, seconds: float) -> float:
    def keep_busy(seconds: float) -> float:
        started, done = time.perf_counter(), 0
        while done < 4 or time.perf_counter() - started < seconds:
            run()
            done += rows
        return done / (time.perf_counter() - started)

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(keep_busy, [0] * threads))
        return sum(pool.map(keep_busy, [seconds] * threads))


def job_for(title: str, folder: Path, rows: int) -> tuple[Workspace, dict]:
    """The job, and one full batch of its graph's inputs."""
    random = np.random.default_rng(0)
    if "ResNet" in title:
        batch = {"pixel_values": random.integers(0, 256, (rows, SIDE, SIDE, 3), np.uint8)}
        table, keys = {"image": data.jpegs(16)}, {"feed": [{"image": "image"}]}
    else:
        ids = random.integers(4, len(data.WORDS), (rows, TOKENS))
        batch, keys = {"input_ids": ids, "attention_mask": np.ones_like(ids)}, EMBED
        table = {"text": [" ".join(random.choice(data.WORDS, TOKENS - 2)) for _ in range(64)]}
        models.write_tokenizer(folder, TOKENS)
    np.savez(folder / "batch.npz", **batch)
    return Workspace(folder).define("model.onnx", table, backend="native", batch={"rows": rows}, **keys), batch


def compare(title: str, rows: int, options) -> None:
    on_gpu, seconds = not options.rehearse, 0.1 if options.rehearse else 2.0
    with tempfile.TemporaryDirectory() as folder:
        work, batch = job_for(title, Path(folder), rows)
        rival = float(subprocess.check_output([options.torch_python, "-W", "ignore", RIVAL, title, folder]).split()[-1])
        print(f"{title}, {'torch.compile in fp16' if on_gpu else 'eager PyTorch'}: {rival:,.0f} rows/s", flush=True)
        if on_gpu:
            import cupy

            batch = {name: cupy.asarray(array) for name, array in batch.items()}
        for precision in options.precisions:
            overrides, start, ours = (
                [f"precision={precision}", f"device={'gpu' if on_gpu else 'cpu'}"],
                Worker.start,
                [],
            )

            def start_and_time(worker, *given, batch=batch, start=start, ours=ours):
                ours.append(rate(lambda: worker._model.run(batch), rows, worker._model.lanes, seconds))
                return start(worker, *given)

            try:
                with mock.patch.object(Worker, "start", start_and_time):
                    work.submit(*overrides, overwrite=True)
            except distinfer.Refused as refusal:
                print(f"{title}, native in {precision}: refused: {refusal}", flush=True)
                continue
            started = time.perf_counter()
            work.run("--overwrite", *overrides).check_returncode()
            print(
                f"{title}, native in {precision}: {ours[0]:,.0f} rows/s, {ours[0] / rival:.2f}x, "
                f"error {work.summary.check.fetches[0].error:.1e}; "
                f"a whole short job with a warm cache takes {time.perf_counter() - started:.1f} s",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--precisions", nargs="+", default=["fp16", "int8", "fp8"])
    parser.add_argument("--torch-python", default=sys.executable, help="one with PyTorch and transformers")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as cache:
        os.environ["DISTINFER_CACHE"] = cache
        real, tiny = {"MiniLM": 512, "BERT-base": 512, "ResNet-50": 256}, {"tiny BERT": 8, "tiny ResNet": 2}
        for title, rows in (tiny if options.rehearse else real).items():
            compare(title, rows, options)


if __name__ == "__main__":
    main()
