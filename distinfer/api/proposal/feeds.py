"""Chooses the columns that go into the model."""

import math
import re
from collections.abc import Sequence
from typing import Any

from distinfer.api.proposal.columns import Columns, is_key_or_target
from distinfer.api.proposal.draft import JobDraft
from distinfer.data.feeds.routing import TEXT_ROLES
from distinfer.errors import Refused, listing
from distinfer.models.hugging_face import sentence
from distinfer.models.hugging_face.tasks import Task, task_of
from distinfer.models.locate import LocatedModel
from distinfer.program.signature import TensorSpec

Entry = dict[str, Any]
_FIRST = ("feed", 0)
_ASKING = re.compile(r"(?i)query|question|premise")  # what comes first in a pair


def takes_text(model: LocatedModel) -> bool:
    return any(name.partition(":")[0] in TEXT_ROLES["ids"] for name in model.signature.inputs)


def propose_feeds(draft: JobDraft, model: LocatedModel, columns: Columns, named: Sequence[str]) -> None:
    """`named` are the columns that the user has chosen."""
    inputs = list(model.signature.inputs.values())
    pictures = [spec for spec in inputs if len(spec.shape or ()) == 4]
    if takes_text(model) and (named or not all(spec.name in columns.names for spec in inputs)):
        draft.values["feed"] = [_text(draft, model, columns, named)]
    elif len(pictures) == 1 and (found := [name for name in named or columns.images() if name not in columns.lists()]):
        if len(named) > 1:
            raise Refused(f"the model takes one column of images, but --column names {len(named)}")
        _say_if_ambiguous(draft, found[:1], found, "images")
        draft.values["feed"] = [{"image": found[0]}]
    else:
        draft.values["feed"] = _plain(draft, model, columns, named)
    unfilled = [name for entry in draft.values["feed"] if "fill" not in entry for name in fed_columns(entry)]
    if share := columns.null_share([name for name in unfilled if name in columns.names]):
        draft.values["max_failed"] = min(1, math.ceil(200 * share) / 100)
        amount = f"about {share:.0%}" if share >= 0.01 else "under 1%"
        draft.doubt(("max_failed",), f"{amount} of the rows lack a value; they fail, and '_error' says so")


def fed_columns(entry: Entry) -> list[str]:
    names = next(iter(entry.values()))
    return names if isinstance(names, list) else [names]


def _say_if_ambiguous(draft: JobDraft, chosen: Sequence[str], found: Sequence[str], what: str) -> None:
    if others := [name for name in found if name not in chosen]:
        cause = f"the column is ambiguous: took {listing(chosen)}, but {listing(others)} may hold the {what} too"
        draft.doubt(_FIRST, f"{cause}; --column chooses")


def _text(draft: JobDraft, model: LocatedModel, columns: Columns, named: Sequence[str]) -> Entry:
    count, found = 2 if _takes_pairs(model) else 1, columns.texts()
    if len(named) > 2:
        raise Refused(f"the model takes a text or a pair, but --column names {len(named)}")
    if not named and len(found) < count:
        need = "a pair of text columns" if count == 2 else "a column of text"
        raise Refused(f"the model needs {need}, but the input has {columns.described()}; --column names one")
    chosen = list(named) or sorted(
        found[:count], key=lambda name: (not _ASKING.search(name), columns.names.index(name))
    )
    if not named:
        _say_if_ambiguous(draft, chosen, found, "text")
    if not named and count == 2 and not _ASKING.search(chosen[0]):
        draft.doubt(_FIRST, "the order of the pair is ambiguous; the query, question or premise goes first")
    entry: Entry = {"text": chosen if len(chosen) > 1 else chosen[0]}
    prompts, usual = sentence.prompts(model.folder)
    if prompts:
        shown = ", ".join(f"{name} {text!r}" for name, text in prompts.items())
        draft.explain(_FIRST, f"The model's prompts, for 'prefix': {shown}.")
    if longest := min(filter(None, (model.folder.max_length(), model.folder.position_limit())), default=None):
        draft.explain(_FIRST, f"Texts are cut at {longest} tokens; 'overflow: chunk' scores all of a longer one.")
    return entry | ({"prefix": prompts[usual]} if usual else {})


def _takes_pairs(model: LocatedModel) -> bool:
    task, labels = task_of(model.folder.settings("config.json")), model.folder.labels() or ()
    judges_pairs = is_reranker(model) or any(label.lower() == "entailment" for label in labels)
    return task is Task.ANSWERS or (task is Task.CLASSES and judges_pairs)


def is_reranker(model: LocatedModel) -> bool:
    """A single score for a text is taken as relevance, unless the model was trained for regression."""
    config = model.folder.settings("config.json")
    is_marked = "sentence_transformers" in config or "sbert_ce_default_activation_function" in config
    is_marked |= model.folder.settings(sentence.SETTINGS_FILE).get("model_type") == "CrossEncoder"
    has_one_score = len(model.folder.labels() or ()) == 1 and config.get("problem_type") != "regression"
    return takes_text(model) and (is_marked or has_one_score)


def _plain(draft: JobDraft, model: LocatedModel, columns: Columns, named: Sequence[str]) -> list[Entry]:
    """Exporters replace the odd characters in a column's name."""
    alike = {_simplified(name): name for name in columns.names}
    inputs = model.signature.inputs
    sources = {name: name if name in columns.names else alike.get(_simplified(name)) for name in inputs}
    rest = list(inputs) if named and len(inputs) == 1 else [name for name, column in sources.items() if not column]
    if len(rest) > 1:
        wanted = ", ".join(f"'{name}' ({inputs[name]})" for name in rest[:4])
        raise Refused(f"no columns are named like the inputs {wanted}; rename them, or write 'feed' by hand")
    entries: list[Entry] = []
    for name in sorted(inputs, key=lambda name: name not in rest):
        entry = _for_one_input(draft, inputs[name], columns, named) if name in rest else {"column": sources[name]}
        entries.append(entry | ({} if entry.get("column") == name else {"to": name}))
        fill, fed = _missing_value(inputs[name], model), [n for n in fed_columns(entry) if n in columns.names]
        if fill is not None and columns.null_share(fed):
            entries[-1]["fill"] = fill
            draft.explain(("feed",), "With 'fill', the model treats a missing value as it was trained to.")
    return entries


def _simplified(name: str) -> str:
    return re.sub(r"[\W_]+", "", name).lower()


def _missing_value(spec: TensorSpec, model: LocatedModel) -> str | float | None:
    if spec.dtype == "object":
        return "" if model.signature.operators & {"OneHotEncoder", "LabelEncoder"} else None
    return math.nan if "float" in (spec.dtype or "") and "Imputer" in model.signature.operators else None


def _for_one_input(draft: JobDraft, spec: TensorSpec, columns: Columns, named: Sequence[str]) -> Entry:
    if named:
        return {"columns": list(named)} if len(named) > 1 else {"column": named[0]}
    shape = spec.row_shape
    width = math.prod(size or 0 for size in shape) if shape is not None else 0
    lengths = {width, *filter(None, (shape or ())[:1])} if width else set()  # flat, or nested
    if found := columns.texts() if spec.dtype == "object" else columns.lists(lengths):
        _say_if_ambiguous(draft, found[:1], found, "values")
        return {"column": found[0]}
    if spec.dtype == "object" or not (numbers := columns.numbers(width)) or width not in (0, len(numbers)):
        raise Refused(
            f"cannot tell what feeds the model's input '{spec.name}' ({spec}) from {columns.described()}; "
            "name the columns with --column"
        )
    if suspects := [name for name in numbers if is_key_or_target(name)]:
        draft.doubt(
            _FIRST, f"took {listing(suspects)} to make up the model's inputs, despite the name; --column chooses"
        )
    if len(numbers) == 1:
        return {"column": numbers[0]}
    draft.explain(_FIRST, "These must stand in the order that the model was trained with.")
    return {"columns": numbers}
