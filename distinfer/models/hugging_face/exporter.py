"""The process that exports the checkpoint in one folder to another, and checks the result against PyTorch."""

import sys
from pathlib import Path
from typing import Any

import onnxruntime
import torch
from onnx_ir.passes import common

from distinfer.errors import Refused, one_line
from distinfer.models.hugging_face.export import REFUSAL_FILE
from distinfer.models.hugging_face.network import Network
from distinfer.models.hugging_face.preparation import Example, image_examples, text_examples
from distinfer.program.graph import save

_OPSET = 18
_TOLERANCE = 1e-3  # of the relative L2 error


def export_folder(source: Path, target: Path) -> None:
    network = Network(source)
    kinds = network.takes & {"input_ids", "pixel_values"}
    if len(kinds) != 1:
        raise Refused(f"{type(network.model).__name__} takes neither text alone nor images alone; export it yourself")
    if "input_ids" in kinds:
        examples = text_examples(source, target, network.takes, network.model.config)
    else:
        examples = image_examples(source, target)
    expected = [network(example) for example in examples]
    program = torch.onnx.export(
        network,
        kwargs={"inputs": examples[0]},
        input_names=list(examples[0]),
        output_names=list(expected[0]),
        dynamic_shapes={"inputs": {name: _free_axes(name, examples) for name in examples[0]}},
        opset_version=_OPSET,
        verbose=False,
    ).model
    # Its notes hold stack traces with this machine's paths, so no two exports would be alike.
    common.ClearMetadataAndDocStringPass()(program)
    require_agreement(save(program, target), examples, expected)


def _free_axes(name: str, examples: list[Example]) -> dict[int, str]:
    shapes = [example[name].shape for example in examples]
    axes = ("rows", "channels", "height", "width") if name == "pixel_values" else ("rows", "tokens")
    return {axis: label for axis, label in enumerate(axes) if len({shape[axis] for shape in shapes}) > 1}


def require_agreement(graph: Path, examples: list[Example], expected: list[dict[str, Any]]) -> None:
    """Only the first example was traced, so the others show a size or a branch that got fixed in the graph."""
    session = onnxruntime.InferenceSession(graph, providers=["CPUExecutionProvider"])
    for example, outputs in zip(examples, expected, strict=True):
        results = session.run(list(outputs), {name: tensor.numpy() for name, tensor in example.items()})
        for (name, wanted), got in zip(outputs.items(), map(torch.from_numpy, results), strict=True):
            error = float((got - wanted).norm() / wanted.norm().clamp(min=1e-30)) if got.shape == wanted.shape else 1
            if not error <= _TOLERANCE:
                raise Refused(f"the export to ONNX differs from the PyTorch model: '{name}' is off by {error:.2g}")


def main(source: Path, target: Path) -> None:
    try:
        with torch.no_grad():
            export_folder(source, target)
    except Refused as refusal:
        (target / REFUSAL_FILE).write_text(str(refusal), "utf-8")
    except Exception as error:  # the libraries raise many kinds, and wrap them in pages of advice
        first: BaseException = error
        while first.__cause__:
            first = first.__cause__
        cause = one_line(f"{type(first).__name__}: {first}", 250)
        (target / REFUSAL_FILE).write_text(f"the export to ONNX failed: {cause}", "utf-8")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
