"""The files that define a model with safetensors weights. None of them is code or a pickle."""

from collections.abc import Callable, Sequence
from pathlib import Path, PurePosixPath

from distinfer.errors import Refused
from distinfer.models.folder import SIDE_FILES, ModelFolder
from distinfer.models.hugging_face import sentence
from distinfer.models.hugging_face.tasks import Task, architecture, task_of

WEIGHTS_FILE, _INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
VOCABULARIES = ("tokenizer.json", "vocab.txt", "vocab.json", "spiece.model", "sentencepiece.bpe.model", "spm.model")
_OTHER_TOKENIZER_FILES = ("tokenizer.model", "merges.txt", "added_tokens.json", "special_tokens_map.json")
_AT = ("model",)
Download = Callable[[list[str]], object]


def checkpoint_among(names: Sequence[str]) -> str | None:
    """Refuses a model whose PyTorch weights are in no form that is read."""
    if found := next((name for name in (WEIGHTS_FILE, _INDEX_FILE) if name in names), None):
        return found
    if any(name.endswith(".safetensors") for name in names):
        raise Refused(f"the weights must be {WEIGHTS_FILE} or its shards, as save_pretrained() writes them", _AT)
    if any(PurePosixPath(name).match(end) for name in names for end in ("pytorch_model*.bin", "*.pt", "*.pth")):
        raise Refused(
            "the weights are a pickle, which can run code and is never loaded; "
            "save the model as safetensors with save_pretrained(), or export it to ONNX",
            _AT,
        )
    return None


def is_checkpoint(path: Path) -> bool:
    return path.name in (WEIGHTS_FILE, _INDEX_FILE)


def checkpoint_files(path: Path, download: Download | None) -> dict[str, Path]:
    """By name. The weights are downloaded last, once nothing else speaks against the model."""
    root, fetch = path.parent, download or (lambda names: None)
    folder = ModelFolder([root])
    optional = [*SIDE_FILES, *VOCABULARIES, *_OTHER_TOKENIZER_FILES, sentence.MODULES_FILE]
    fetch([*optional, *([_INDEX_FILE] if path.name == _INDEX_FILE else [])])
    optional += (settings := [f"{inner}/config.json" for inner in sentence.module_folders(folder)])
    if settings:
        fetch(settings)
    modules = sentence.modules(folder)
    _require_exportable(folder, bool(modules))
    weights = [path.name, *(_shards(folder) if path.name == _INDEX_FILE else ())]
    weights += [f"{module.folder}/{WEIGHTS_FILE}" for module in modules if isinstance(module, sentence.Dense)]
    fetch(weights)
    if missing := [name for name in weights if not (root / name).is_file()]:
        raise Refused(f"the model lacks {missing[0]}; weights in other formats are not loaded", _AT)
    return {name: root / name for name in (*weights, *optional) if (root / name).is_file()}


def _require_exportable(folder: ModelFolder, is_encoder: bool) -> None:
    config = folder.settings("config.json")
    if "model_type" not in config:
        raise Refused("the model has no config.json with a 'model_type', so transformers cannot build it", _AT)
    if "auto_map" in config and architecture(config) in str(config["auto_map"]):
        raise Refused("the model needs code of its own, which is never run; export it to ONNX yourself", _AT)
    if "quantization_config" in config:
        raise Refused("the weights are quantised for PyTorch; name the plain model, and set 'precision'", _AT)
    if task_of(config) is Task.GENERATION and not is_encoder:
        raise Refused(f"{architecture(config)} generates in a loop outside its graph, which no job can run", _AT)


def _shards(folder: ModelFolder) -> list[str]:
    places = folder.settings(_INDEX_FILE).get("weight_map")
    names = sorted(set(map(str, places.values()))) if isinstance(places, dict) else []
    if not names or any("/" in name or not name.endswith(".safetensors") for name in names):
        raise Refused(f"{_INDEX_FILE} must list .safetensors files that lie beside it", _AT)
    return names
