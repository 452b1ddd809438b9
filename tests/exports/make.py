"""Makes the graphs in this folder: tiny models from both of PyTorch's exporters, without their weights.

Run it where PyTorch, transformers and onnxscript are installed. Arguments name the graphs to make; the default is all.
"""

import lzma
import sys
import tempfile
from pathlib import Path

import onnx
import torch
import transformers

SIZES = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 6, "intermediate_size": 96}
CONFIGS = {
    "bert": transformers.BertConfig(vocab_size=1001, max_position_embeddings=64, **SIZES),
    "roberta": transformers.RobertaConfig(vocab_size=1001, max_position_embeddings=66, **SIZES),
    "distilbert": transformers.DistilBertConfig(
        vocab_size=1001, max_position_embeddings=64, dim=48, n_layers=2, n_heads=6, hidden_dim=96
    ),
    "gpt2": transformers.GPT2Config(vocab_size=1001, n_positions=64, n_embd=48, n_layer=2, n_head=6, use_cache=False),
    "vit": transformers.ViTConfig(image_size=16, patch_size=4, **SIZES),
    "resnet": transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[2, 1]),
}
# The model, its attention, the exporter and the opset.
NAMES = [
    *(f"{model}-{way}" for model in list(CONFIGS)[:5] for way in ("eager-script-17", "sdpa-dynamo-20")),
    *("bert-sdpa-script-14", "bert-eager-dynamo-20", "bert-sdpa-dynamo-23", "gpt2-sdpa-dynamo-23"),
    *("gpt2-sdpa-script-17", "vit-sdpa-script-17", "resnet-eager-script-13", "resnet-eager-dynamo-20"),
]


class FirstOutput(torch.nn.Module):
    def __init__(self, model, names):
        super().__init__()
        self.m, self.names = model, names

    def forward(self, *inputs):
        return self.m(**dict(zip(self.names, inputs, strict=True)))[0]


def export(name, path):
    family, attention, exporter, opset = name.split("-")
    auto = {"gpt2": transformers.AutoModelForCausalLM, "resnet": transformers.AutoModelForImageClassification}
    model = auto.get(family, transformers.AutoModel).from_config(CONFIGS[family], attn_implementation=attention)
    for parameter in model.parameters():  # an exporter drops biases of zero, and merges equal weights
        parameter.data += torch.randn_like(parameter) * 0.1
    if family in ("vit", "resnet"):
        inputs, axes = {"pixel_values": torch.randn(3, 3, 16, 16)}, {0: "b"}
    else:
        mask = (torch.arange(7) < torch.tensor([[5], [7], [7]])).long()
        inputs, axes = {"input_ids": torch.randint(5, 1000, (3, 7)), "attention_mask": mask}, {0: "b", 1: "s"}
    free = {"dynamic_axes": dict.fromkeys(inputs, axes)}
    if exporter == "dynamo":
        shapes = tuple(dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for _ in inputs)
        free = {"dynamic_shapes": (shapes,), "external_data": False}
    names = {"input_names": list(inputs), "output_names": ["out"]}
    options = {"dynamo": exporter == "dynamo", "opset_version": int(opset), **names, **free}
    torch.onnx.export(FirstOutput(model, list(inputs)).eval(), tuple(inputs.values()), path, **options)


def store(name, path):
    """Tests fill the weights in. Notes are dropped, since they hold the paths of the exporting machine."""
    model = onnx.load(path)
    for weight in model.graph.initializer:
        if weight.data_type == onnx.TensorProto.FLOAT and len(set(onnx.numpy_helper.to_array(weight).ravel())) > 1:
            weight.ClearField("raw_data")
    graph = model.graph
    for part in (model, graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        part.ClearField("metadata_props")
        part.ClearField("doc_string")
    Path(__file__).with_name(f"{name}.xz").write_bytes(lzma.compress(model.SerializeToString()))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for name in sys.argv[1:] or NAMES:
            torch.manual_seed(0)
            export(name, f"{folder}/model.onnx")
            store(name, f"{folder}/model.onnx")
