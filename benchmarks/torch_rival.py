"""The PyTorch side of the GPU benchmarks: exports a model with random weights as `model.onnx`.

With the model's name and a folder that holds `batch.npz`, it prints rows a second under `torch.compile`.
With a device after those, it leaves `model.pt2` for Ray Data and Daft instead.
"""

import sys
import time
from pathlib import Path

import numpy as np
import torch
import transformers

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


MODELS = {
    "MiniLM": lambda: Embedder(**MINILM),
    "BERT-base": Embedder,
    "ResNet-50": Classifier,
    "tiny BERT": lambda: Embedder(**TINY),
    "tiny ResNet": lambda: Classifier(embedding_size=8, hidden_sizes=[16], depths=[1]),
}


class Whole(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, *tensors):
        return self.model.whole(*tensors)


def exported(name: str, folder: Path, device: str) -> tuple[Whole, tuple]:
    """Leaves the model in fp32 as ONNX. Gives it as it runs on the device, with a small batch."""
    torch.manual_seed(0)
    model = MODELS[name]().eval()
    if isinstance(model, Classifier):
        batch, axes = {"pixel_values": torch.zeros(2, 224, 224, 3, dtype=torch.uint8)}, {0: "rows"}
        example = (batch["pixel_values"].permute(0, 3, 1, 2) / 255,)
    else:
        mask = torch.ones(2, 8, dtype=torch.int64).tril(6)
        batch, axes = {"input_ids": mask.clone(), "attention_mask": mask}, {0: "rows", 1: "tokens"}
        example = tuple(batch.values())
    names = {"input_names": list(batch), "dynamic_axes": dict.fromkeys(batch, axes)}
    torch.onnx.export(model, example, folder / "model.onnx", dynamo=False, opset_version=17, **names)
    if device == "cuda":
        model.half().cuda().to(memory_format=torch.channels_last)
    return Whole(model).eval(), tuple(tensor.to(device) for tensor in batch.values())


def save_for_peers(name: str, folder: Path, device: str) -> None:
    """As a program that needs PyTorch alone, since transformers would hold their tokenizer back."""
    model, example = exported(name, folder, device)
    axes = dict.fromkeys(range(len(example)), torch.export.Dim.AUTO)  # the rows, and a text's tokens
    program = torch.export.export(model, example, dynamic_shapes=((axes,) * len(example),))
    torch.export.save(program, folder / "model.pt2")


def time_compiled(name: str, folder: Path) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    run, turns = exported(name, folder, device)[0], 2
    batch = [torch.tensor(array, device=device) for array in np.load(folder / "batch.npz").values()]
    if device == "cuda":
        run, turns = torch.compile(run), 200
    with torch.inference_mode():
        for _ in range(2):  # the first compiles
            started = time.perf_counter()
            for _ in range(turns):
                result = run(*batch)
            result.cpu()
    print(turns * len(result) / (time.perf_counter() - started))


if __name__ == "__main__":
    (save_for_peers if sys.argv[3:] else time_compiled)(sys.argv[1], Path(sys.argv[2]), *sys.argv[3:])
