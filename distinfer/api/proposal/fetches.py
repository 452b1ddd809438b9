"""Chooses what to take from the model, by what the model is for."""

from typing import Any

from distinfer.api.proposal.draft import JobDraft
from distinfer.api.proposal.feeds import is_reranker, takes_text
from distinfer.errors import Refused
from distinfer.models.hugging_face import sentence
from distinfer.models.hugging_face.tasks import Task, task_of
from distinfer.models.locate import LocatedModel

Fetches = dict[str, Any]
_TOKENS = ("last_hidden_state", "token_embeddings")
_SENTENCE = "sentence_embedding"
_POOLING_STEPS = {("mean",): "mean_pool", ("cls",): "cls_pool"}
_FEW_CLASSES = 20
_USUAL_NAMES = {"output_label": "label", "output_probability": "probabilities"}  # scikit-learn's


class NeedsExport(Refused):
    """The model's own ONNX file lacks layers that its checkpoint has."""


def propose_fetches(draft: JobDraft, model: LocatedModel) -> None:
    outputs, task = model.signature.outputs, task_of(model.folder.settings("config.json"))
    scores = "logits" if "logits" in outputs else outputs[0] if len(outputs) == 1 else None
    has_labels = bool(model.folder.labels())
    if task in (Task.FEATURES, Task.MASKED_TOKENS) or sentence.modules(model.folder):
        found = _embedding(draft, model) or (_classes(draft, model, scores) if scores and has_labels else {})
    elif task is Task.CLASSES and scores:
        found = _classes(draft, model, scores)
    elif task is Task.TOKEN_CLASSES and scores:
        draft.explain(("fetch", "label"), "One for each token, special ones included.")
        found = {"label": {"tensor": scores, "apply": ["label" if has_labels else "argmax"]}}
        found |= {"token_ids": "input_ids"} if "input_ids" in model.signature.inputs else {}
    elif task is Task.OBJECTS and scores and has_labels:
        draft.explain(("fetch", "label"), "One for each candidate box, however unlikely; 'logits' has their scores.")
        found = {"label": {"tensor": scores, "apply": ["label"]}, **{name: name for name in outputs}}
    elif task is Task.NEXT_TOKEN and scores:
        found = {step: {"tensor": scores, "apply": [step]} for step in ("perplexity", "log_likelihood")}
    else:
        found = _embedding(draft, model)
    draft.values["fetch"] = found or {_USUAL_NAMES.get(name, name): name for name in outputs}


def _classes(draft: JobDraft, model: LocatedModel, tensor: str) -> Fetches:
    shape, labels = model.signature.tensors[tensor].row_shape, model.folder.labels()
    count, problem = (
        (shape and shape[-1]) or len(labels or ()),
        model.folder.settings("config.json").get("problem_type"),
    )
    if count == 1 and is_reranker(model) and sentence.squashes_score(model.folder):
        return {"score": {"tensor": tensor, "apply": ["sigmoid"]}}
    if count == 1 or problem == "regression":
        return {"score": tensor}
    naming, scaling = ["label"] if labels else [], "sigmoid" if problem == "multi_label_classification" else "softmax"
    found = {"label": {"tensor": tensor, "apply": naming or ["argmax"]}}
    if count > _FEW_CLASSES:
        return found | {"top5": {"tensor": tensor, "apply": [scaling, {"top_k": 5}, *naming]}}
    if labels:
        draft.explain(("fetch", "scores"), f"In the order {', '.join(labels)}.")
    return found | {"scores": {"tensor": tensor, "apply": [scaling]}}


def _embedding(draft: JobDraft, model: LocatedModel) -> Fetches:
    outputs, modules = model.signature.outputs, sentence.modules(model.folder)
    tokens = next((name for name in _TOKENS if name in outputs), None)
    if modules and isinstance(pooling := modules[0], sentence.Pooling):
        if not pooling.includes_prompt and sentence.prompts(model.folder)[0]:
            draft.doubt(("fetch", "embedding"), "the model's library leaves a prompt out of the pooling; this does not")
        if tokens and pooling.modes in _POOLING_STEPS and not any(isinstance(m, sentence.Dense) for m in modules):
            steps = [_POOLING_STEPS[pooling.modes], *["normalize"] * (len(modules) > 1)]
            return {"embedding": {"tensor": tokens, "apply": steps}}
        if _SENTENCE not in outputs:
            raise NeedsExport(f"the ONNX file lacks the layers in {sentence.MODULES_FILE}", ("model",))
    pooled = (_SENTENCE, "text_embeds", "image_embeds", *(() if takes_text(model) else ("pooler_output",)))
    if ready := next((name for name in pooled if name in outputs), None):
        return {"embedding": ready}
    if not tokens or len(model.signature.tensors[tokens].shape or (0,) * 3) != 3:
        return {}
    steps = ["mean_pool", "normalize"] if takes_text(model) else ["cls_pool"]
    draft.explain(("fetch", "embedding"), "The model's files name no pooling, so this is the usual one.")
    return {"embedding": {"tensor": tokens, "apply": steps}}
