"""The other side of benchmarks/native.py: exports a model with random weights, and times it under `torch.compile`.

Arguments: the model's name, and a folder that holds `batch.npz` and gets `model.onnx`. It prints rows a second.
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


def main(name: str, folder: Path) -> None:
    torch.manual_seed(0)
    model, batch = (
        MODELS[name]().eval(),
        {key: torch.tensor(array) for key, array in np.load(folder / "batch.npz").items()},
    )
    example, axes = tuple(tensor[:2] for tensor in batch.values()), {0: "rows", 1: "tokens"}
    if isinstance(model, Classifier):
        example, axes = (example[0].permute(0, 3, 1, 2) / 255,), {0: "rows"}
    names = {"input_names": list(batch), "dynamic_axes": dict.fromkeys(batch, axes)}
    torch.onnx.export(model, example, folder / "model.onnx", dynamo=False, opset_version=17, **names)
    run, turns = model.whole, 2
    if torch.cuda.is_available():
        model.half().cuda().to(memory_format=torch.channels_last)
        run, turns, batch = torch.compile(model.whole), 200, {key: tensor.cuda() for key, tensor in batch.items()}
    with torch.inference_mode():
        for _ in range(2):  # the first compiles
            started = time.perf_counter()
            for _ in range(turns):
                result = run(**batch)
            result.cpu()
    print(turns * len(result) / (time.perf_counter() - started))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
