"""What the files of sentence-transformers add to a model: pooling, further layers, prompts and a score's scale."""

from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from distinfer.errors import Refused, listing
from distinfer.models.folder import ModelFolder

MODULES_FILE, SETTINGS_FILE = "modules.json", "config_sentence_transformers.json"
_AT = ("model",)
# By their flags in older files, in the order in which their results are joined.
_POOLINGS = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}
_ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "SiLU", "Sigmoid")
_EMBEDDING = "sentence_embedding"


@dataclass(frozen=True)
class Pooling:
    modes: tuple[str, ...]
    includes_prompt: bool


@dataclass(frozen=True)
class Dense:
    folder: str
    activation: str  # a class of torch.nn
    has_residual: bool


@dataclass(frozen=True)
class Normalize:
    pass


Module = Pooling | Dense | Normalize


def module_folders(folder: ModelFolder) -> list[str]:
    return [path for _, path in _listed(folder) if path]


def modules(folder: ModelFolder) -> list[Module]:
    """Those that follow the transformer. The first is the pooling; there are none for other kinds of model."""
    listed = _listed(folder)
    if listed and listed[0] != ("Transformer", ""):
        raise Refused(f"{MODULES_FILE} does not start with a Transformer in the model's own folder", _AT)
    found = [_module(kind, path, folder.settings(f"{path}/config.json")) for kind, path in listed[1:]]
    if any(isinstance(module, Pooling) != (number == 0) for number, module in enumerate(found)):
        raise Refused(f"{MODULES_FILE} must have one Pooling, straight after the Transformer", _AT)
    return found


def prompts(folder: ModelFolder) -> tuple[dict[str, str], str | None]:
    """By name, and the name of the one that the library uses unasked."""
    settings = folder.settings(SETTINGS_FILE)
    known = {name: text for name, text in (settings.get("prompts") or {}).items() if text}
    return known, settings.get("default_prompt_name") if settings.get("default_prompt_name") in known else None


def squashes_score(folder: ModelFolder) -> bool:
    """Whether a cross-encoder's single score goes through a sigmoid, as it does unless the files say otherwise."""
    config = folder.settings("config.json")
    named = (
        folder.settings(SETTINGS_FILE).get("activation_fn")
        or (config.get("sentence_transformers") or {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
    )
    return not named or str(named).endswith("Sigmoid")


def _listed(folder: ModelFolder) -> list[tuple[str, str]]:
    """Each module's class and folder. A class from another package keeps its whole name, so it is never ours."""
    try:
        entries = [(str(entry["type"]), str(entry["path"])) for entry in folder.document(MODULES_FILE) or ()]
    except (TypeError, KeyError):
        raise Refused(f"{MODULES_FILE} is not a list of modules, each with a 'type' and a 'path'", _AT) from None
    for _, path in entries:
        if PurePosixPath(path).is_absolute() or ".." in PurePosixPath(path).parts:
            raise Refused(f"the module '{path}' in {MODULES_FILE} lies outside the model's folder", _AT)
    return [
        (kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else kind, at) for kind, at in entries
    ]


def _module(kind: str, path: str, settings: dict[str, Any]) -> Module:
    if kind not in ("Pooling", "Dense", "Normalize"):
        raise Refused(f"the model has the module '{kind}'; only Pooling, Dense and Normalize are read", _AT)
    if {settings.get("module_input_name"), settings.get("module_output_name")} - {None, _EMBEDDING}:
        raise Refused(f"the module '{path}' works on something other than the sentence's embedding", _AT)
    if kind == "Normalize":
        return Normalize()
    if not settings:
        raise Refused(f"the model lacks {path}/config.json", _AT)
    if kind == "Dense":
        package, _, activation = str(settings.get("activation_function", "torch.nn.Tanh")).rpartition(".")
        if not package.startswith("torch.nn") or activation not in _ACTIVATIONS:
            raise Refused(f"the activation of '{path}' is '{activation}', not one of {listing(_ACTIVATIONS)}", _AT)
        return Dense(path, activation, bool(settings.get("use_residual")))
    flagged = [mode for flag, mode in _POOLINGS.items() if settings.get(f"pooling_mode_{flag}")]
    modes = settings.get("pooling_mode") or flagged or "mean"
    modes = (modes,) if isinstance(modes, str) else tuple(modes)
    if unknown := set(modes) - set(_POOLINGS.values()):
        raise Refused(f"the pooling {listing(unknown)} in '{path}' is unknown", _AT)
    return Pooling(modes, settings.get("include_prompt", True))
