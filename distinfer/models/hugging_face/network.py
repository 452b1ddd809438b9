"""A checkpoint as one PyTorch module with named outputs. Only the exporter's process imports this."""

import inspect
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import transformers

from distinfer.errors import Refused, listing
from distinfer.models.folder import ModelFolder
from distinfer.models.hugging_face import sentence
from distinfer.models.hugging_face.checkpoint import WEIGHTS_FILE
from distinfer.models.hugging_face.tasks import Task, architecture, task_of

_TOKENS = "last_hidden_state"
_OUTPUTS = {Task.FEATURES: (_TOKENS, "pooler_output"), Task.OBJECTS: ("logits", "pred_boxes")}


class Network(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, source: Path) -> None:
        super().__init__()
        folder = ModelFolder([source])
        config, modules = folder.settings("config.json"), sentence.modules(folder)
        self._task = Task.FEATURES if modules else task_of(config)
        self.model, self._has_pooler = _load(source, config, self._task)
        self.takes = set(inspect.signature(self.model.forward).parameters)
        self._pooling = next((module for module in modules if isinstance(module, sentence.Pooling)), None)
        self.layers = torch.nn.Sequential(*(_Layer(module, source) for module in modules[1:]))
        self.eval()

    def forward(self, inputs: dict[str, Any]) -> dict[str, Any]:
        options = {"use_cache": False} if "use_cache" in self.takes else {}
        if self._task is Task.MASKED_TOKENS:  # most such models are used for their encoder
            result = self.model(**inputs, **options, output_hidden_states=True)
            return {"logits": result.logits, _TOKENS: result.hidden_states[-1]}
        result = self.model(**inputs, **options)
        found = {name: value for name, value in result.items() if isinstance(value, torch.Tensor)}
        found = {name: value for name, value in found.items() if name in _OUTPUTS.get(self._task, found)}
        # A text encoder's pooler is trained for next sentences, if at all.
        if (pooled := found.pop("pooler_output", None)) is not None and self._has_pooler and "input_ids" not in inputs:
            found["pooler_output"] = pooled.flatten(1)
        if self._pooling:
            pooled = [_pool(mode, found[_TOKENS], inputs["attention_mask"]) for mode in self._pooling.modes]
            found["sentence_embedding"] = self.layers(torch.cat(pooled, dim=1))
        return found


def _load(source: Path, config: dict[str, Any], task: Task) -> tuple[Any, bool]:
    """The model, and whether the checkpoint has the weights of its pooler."""
    name = architecture(config)
    if config["model_type"] not in transformers.CONFIG_MAPPING:
        version = transformers.__version__
        raise Refused(f"transformers {version} does not know '{config['model_type']}', and a model's code is never run")
    is_bare = task is Task.FEATURES and not (name.endswith("Model") and hasattr(transformers, name))
    kind: Any = transformers.AutoModel if is_bare else getattr(transformers, name, None)
    if not is_bare and transformers.PreTrainedModel not in getattr(kind, "__mro__", ()):
        raise Refused(f"transformers has no model '{name}', and a model's own code is never run")
    # Eager attention is the form whose graph the backends fuse.
    options = {"use_safetensors": True, "dtype": torch.float32, "attn_implementation": "eager"}
    model, report = kind.from_pretrained(source, trust_remote_code=False, output_loading_info=True, **options)
    missing = sorted(report["missing_keys"])
    if needed := [key for key in missing if not (task is Task.FEATURES and key.startswith("pooler."))]:
        raise Refused(f"the weights lack {listing(needed, 3)}, so {type(model).__name__} would score at random")
    return model, not missing


def _pool(mode: str, tokens: Any, mask: Any) -> Any:
    """Padding is on the right."""
    weights = mask.unsqueeze(2).to(tokens.dtype)
    if mode == "cls":
        return tokens[:, 0]
    if mode == "max":
        return tokens.masked_fill(weights == 0, -torch.inf).amax(1)
    if mode == "weightedmean":
        weights = weights * weights.cumsum(1)
    elif mode == "lasttoken":
        weights = weights * (weights.cumsum(1) == weights.sum(1, keepdim=True))
    count = weights.sum(1).clamp(min=1e-9)
    return (tokens * weights).sum(1) / (count.sqrt() if mode == "mean_sqrt_len_tokens" else count)


class _Layer(torch.nn.Module):  # type: ignore[misc]
    """One module after the pooling."""

    def __init__(self, module: sentence.Module, source: Path) -> None:
        super().__init__()
        self._dense = module if isinstance(module, sentence.Dense) else None
        if self._dense:
            stored = safetensors.torch.load_file(source / self._dense.folder / WEIGHTS_FILE)
            self.weights = torch.nn.ParameterDict({key.replace(".", "_"): stored[key].float() for key in stored})
            self.activation = getattr(torch.nn, self._dense.activation)()

    def forward(self, vectors: Any) -> Any:
        if not self._dense:
            return torch.nn.functional.normalize(vectors, dim=1)
        linear, weights = torch.nn.functional.linear, self.weights
        result = self.activation(linear(vectors, weights["linear_weight"], weights.get("linear_bias")))
        if not self._dense.has_residual:
            return result
        return result + (linear(vectors, weights["residual_weight"]) if "residual_weight" in weights else vectors)
