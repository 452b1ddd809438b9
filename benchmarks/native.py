"""Times models alone on the native backend, beside `torch.compile` in fp16, in one run on one GPU.

It needs PyTorch and transformers, and no network: the weights are random. `--rehearse` runs tiny models on the CPU.
"""

import argparse
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import distinfer  # first, since it switches telemetry off

# isort: split
import numpy as np
import torch
import transformers

from distinfer.fleet.worker import Worker
from tests.support import data, models
from tests.support.jobs import Workspace

TOKENS, SIDE = 64, 224
MINILM = {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 12, "intermediate_size": 1536}
TINY = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "intermediate_size": 64}


class Embedder(torch.nn.Module):
    def __init__(self, **sizes):
        super().__init__()
        self.model = transformers.BertModel(transformers.BertConfig(**sizes), add_pooling_layer=False)

    def forward(self, input_ids, attention_mask):
        return self.model(input_ids=input_ids, attention_mask=attention_mask)[0]

    def whole(self, input_ids, attention_mask):
        """With the pooling that the job asks for."""
        tokens, weights = self(input_ids, attention_mask).float(), attention_mask.unsqueeze(-1)
        return torch.nn.functional.normalize((tokens * weights).sum(1) / weights.sum(1))


class Classifier(torch.nn.Module):
    def __init__(self, **sizes):
        super().__init__()
        self.model = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000, **sizes))
        for _ in range(20):  # so that batch norm keeps random weights from overflowing
            self(torch.rand(2, 3, 64, 64))

    def forward(self, pixel_values):
        return self.model(pixel_values=pixel_values)[0]

    def whole(self, pixel_values):
        """From bytes, as the job's graph takes them."""
        return self(pixel_values.permute(0, 3, 1, 2).to(self.model.dtype) / 255).float()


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


def job_for(model, folder: Path, rows: int) -> tuple[Workspace, dict]:
    """The job, and one full batch of its graph's inputs."""
    random, work = np.random.default_rng(0), Workspace(folder)
    if isinstance(model, Embedder):
        ids = random.integers(4, len(data.WORDS), (rows, TOKENS))
        batch = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
        example, axes = tuple(torch.tensor(array[:2]) for array in batch.values()), {0: "rows", 1: "tokens"}
        table = {"text": [" ".join(random.choice(data.WORDS, TOKENS - 2)) for _ in range(64)]}
        keys = {"feed": [{"text": "text"}], "fetch": {"y": {"apply": ["mean_pool", "normalize"]}}}
        models.write_tokenizer(folder, TOKENS)
    else:
        batch = {"pixel_values": random.integers(0, 256, (rows, SIDE, SIDE, 3), np.uint8)}
        example, axes = (torch.rand(2, 3, SIDE, SIDE),), {0: "rows"}
        table, keys = {"image": data.jpegs(16)}, {"feed": [{"image": "image"}]}
    names = {"input_names": list(batch), "dynamic_axes": dict.fromkeys(batch, axes)}
    torch.onnx.export(model.eval(), example, folder / "model.onnx", dynamo=False, opset_version=17, **names)
    return work.define("model.onnx", table, backend="native", batch={"rows": rows}, **keys), batch


def compare(title: str, model, rows: int, options) -> None:
    on_gpu, seconds = not options.rehearse, 0.1 if options.rehearse else 2.0
    with tempfile.TemporaryDirectory() as folder:
        work, batch = job_for(model, Path(folder), rows)
        tensors = {name: torch.tensor(array, device="cuda" if on_gpu else "cpu") for name, array in batch.items()}
        compiled = model.whole
        if on_gpu:
            model.half().cuda().to(memory_format=torch.channels_last)
            compiled = torch.compile(model.whole)

        def run_rival():
            with torch.inference_mode():
                return [compiled(**tensors) for _ in range(4)][-1].cpu()

        rival = rate(run_rival, 4 * rows, 1, seconds)
        print(f"{title}, torch.compile in fp16: {rival:,.0f} rows/s", flush=True)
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
    options = parser.parse_args()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as cache:
        os.environ["DISTINFER_CACHE"] = cache
        if options.rehearse:
            compare("a tiny BERT", Embedder(**TINY), 8, options)
            compare("a tiny ResNet", Classifier(embedding_size=8, hidden_sizes=[16], depths=[1]), 2, options)
        else:
            compare("MiniLM", Embedder(**MINILM), 512, options)
            compare("BERT-base", Embedder(), 512, options)
            compare("ResNet-50", Classifier(), 256, options)


if __name__ == "__main__":
    main()
