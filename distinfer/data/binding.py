"""Checks a job against its model and its dataset, and settles all that the job leaves to defaults."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import pyarrow as pa

from distinfer.cache import FileSet
from distinfer.data.dataset import Dataset
from distinfer.data.feeds.base import Feed
from distinfer.data.feeds.binding import BoundFeeds, require_columns
from distinfer.data.feeds.python import PythonRows
from distinfer.data.feeds.routing import TEXT_ROLES
from distinfer.data.fetches import ChunkMean, Fetch, PythonColumn, TensorColumn
from distinfer.data.steps import Step
from distinfer.errors import KeyPath, Refused, listing, suggest
from distinfer.job.feed import TextFeed
from distinfer.job.fetch import FetchEntry, PythonFetch, TensorFetch
from distinfer.job.schema import Job
from distinfer.models.class_maps import ClassMap, class_maps
from distinfer.models.hugging_face.tasks import Task, task_of
from distinfer.models.locate import LocatedModel
from distinfer.program.edits import LIKELIHOOD_STEPS, MASKED_STEPS, POOLING_STEPS, Edits, Steps, Tail
from distinfer.program.signature import Signature, TensorSpec

if TYPE_CHECKING:
    from distinfer.data.feeds.text import Text

ERROR_COLUMN = "_error"
MOST_DEFAULT_ROW_BYTES = 1 << 20


@dataclass(frozen=True)
class Binding:
    """All that a worker needs to turn the input's rows into the output's."""

    feeds: tuple[Feed, ...]
    fetches: tuple[Fetch, ...]
    keep: tuple[str, ...]
    schema: pa.Schema  # of the columns that are read
    edits: Edits
    fixed_rows: int | None
    longest_text: int | None
    masks: tuple[str, ...]  # the inputs that mark padding
    table_rows: dict[str, int]
    tolerances: dict[str, float | None]  # by tail, where the job names one
    is_chunked: bool = False

    @property
    def has_python(self) -> bool:
        return any(isinstance(part, PythonRows | PythonColumn) for part in (*self.feeds, *self.fetches))

    @property
    def files(self) -> list[FileSet]:
        parts: tuple[Feed | Fetch, ...] = (*self.feeds, *self.fetches)
        return list({files.key: files for part in parts for files in part.files}.values())


def bind(job: Job, folder: Path, model: LocatedModel, dataset: Dataset) -> Binding:
    halved = [name for name, spec in model.signature.inputs.items() if job.low_precision.io and spec.dtype == "float32"]
    inputs = {n: replace(spec, dtype="float16") if n in halved else spec for n, spec in model.signature.inputs.items()}
    model = replace(model, signature=(signature := replace(model.signature, inputs=inputs)))
    entries: Mapping[str, FetchEntry] = job.fetch or {name: TensorFetch(tensor=name) for name in signature.outputs}
    pools = any(isinstance(entry, TensorFetch) and entry.applies(*MASKED_STEPS) for entry in entries.values())
    feeds = BoundFeeds(job.feed, model, dataset, folder, pools)
    in_order, is_chunked = _in_order_of_encoding(feeds.feeds, job)

    keep = tuple(dict.fromkeys(dataset.columns if job.keep is None else job.keep))
    require_columns(keep, dataset, ("keep",))
    if ERROR_COLUMN in keep:
        raise Refused(f"the output has its own '{ERROR_COLUMN}'; list the other columns in 'keep'", ("keep",))
    fetches, maps = list[Fetch](), class_maps(model)
    for name, entry in entries.items():
        at = ("fetch", name)
        if name in (*keep, ERROR_COLUMN):
            raise Refused(f"'{name}' is also a kept column; fetch it under another name, or leave it out of 'keep'", at)
        if isinstance(entry, PythonFetch):
            require_columns(entry.columns, dataset, (*at, "columns"))
            asked = entry.tensors or signature.outputs
            specs = {tensor: _tensor(tensor, signature, maps, (*at, "tensors")) for tensor in asked}
            tails = tuple(Tail(f"{name}:{tensor}", spec.name) for tensor, spec in specs.items())
            fetches.append(PythonColumn(name, tails, entry.columns, Step.find(entry, folder, at)))
        else:
            fetches.append(_tensor_column(name, entry, model, maps, feeds, job))
    _check_exclusions(job, signature)

    parts: list[Feed | Fetch] = [*feeds.feeds, *fetches]
    tails = tuple(tail for fetch in fetches for tail in fetch.tails)
    return Binding(
        feeds=in_order,
        fetches=tuple(fetches),
        keep=keep,
        schema=dataset.schema(list(dict.fromkeys([*keep, *(column for part in parts for column in part.columns)]))),
        edits=Edits(tails, feeds.constants, feeds.pixels, tuple(halved)),
        fixed_rows=feeds.fixed_rows,
        longest_text=feeds.longest_text,
        masks=tuple(feeds.masks),
        table_rows={name: size for name, size in signature.table_rows.items() if name not in feeds.constants},
        tolerances={t.name: entries[fetch.name].tolerance or job.tolerance for fetch in fetches for t in fetch.tails},
        is_chunked=is_chunked,
    )


def _in_order_of_encoding(feeds: Sequence[Feed], job: Job) -> tuple[tuple[Feed, ...], bool]:
    """And whether the last one cuts its text into chunks, for each of which it repeats what the others have fed."""
    cutting = [number for number, entry in enumerate(job.feed) if isinstance(entry, TextFeed) and entry.chunks]
    if len(cutting) > 1:
        raise Refused("only one feed may be cut into chunks", ("feed", cutting[1], "overflow"))
    last = [feed for feed in _texts(feeds, job) if feed.chunker]
    return (*(feed for feed in feeds if feed not in last), *last), bool(last)


def _texts(feeds: Sequence[Feed], job: Job) -> list[Text]:
    if not any(isinstance(entry, TextFeed) for entry in job.feed):
        return []
    from distinfer.data.feeds.text import Text  # which loads the tokenizers

    return [feed for feed in feeds if isinstance(feed, Text)]


def _tensor(name: str | None, signature: Signature, maps: Mapping[str, ClassMap], at: KeyPath) -> TensorSpec:
    """A ZipMap stands for its scores."""
    if name is None and len(signature.outputs) > 1:
        raise Refused(f"say with 'tensor' which output is meant: {listing(signature.outputs)}", at)
    name = name or signature.outputs[0]
    name = maps[name].scores if name in maps else name
    if name not in signature.tensors:
        raise Refused(f"the model has no tensor '{name}'; {suggest(name, signature.tensors)}", at)
    if not signature.tensors[name].is_tensor:
        raise Refused(f"'{name}' is a sequence of tensors, which makes no column; fetch one that goes into it", at)
    return signature.tensors[name]


def _tensor_column(
    name: str, entry: TensorFetch, model: LocatedModel, maps: Mapping[str, ClassMap], feeds: BoundFeeds, job: Job
) -> Fetch:
    at, masks = ("fetch", name), feeds.masks
    spec = _tensor(entry.tensor, model.signature, maps, (*at, "tensor") if entry.tensor else at)
    counts = _counts(entry, spec, model.signature, at)
    _check_steps(entry, spec, (*at, "apply"))
    if entry.mask and entry.mask not in (*model.signature.inputs, *masks):
        raise Refused(
            f"the model has no input '{entry.mask}'; {suggest(entry.mask, model.signature.inputs)}", (*at, "mask")
        )
    if entry.applies(*MASKED_STEPS) and not entry.mask and len(masks) > 1:
        raise Refused(f"say with 'mask' which tokens to pool over: {listing(masks)}", at)
    class_map = maps.get(entry.tensor or model.signature.outputs[0])
    classes = class_map.classes if class_map else None
    labels = entry.labels or ((classes or _labels(model, spec)) if entry.applies("label") else None)
    if entry.applies("label") and not labels:
        raise Refused("the model has no config.json with 'id2label'; list the class names in 'labels'", (*at, "apply"))
    keys = None if entry.applies("argmax", "label", "top_k") else classes
    steps = _graph_steps(entry, _fed_ids(model, feeds, job, at) if entry.applies(*LIKELIHOOD_STEPS) else None)
    if job.low_precision.io and spec.dtype == "float32" and not any(step in ("argmax", "cast") for step, _ in steps):
        steps += (("cast", "float16"),)
    mask = (entry.mask or next(iter(masks), None)) if entry.applies(*MASKED_STEPS) else None
    tail = Tail(name, spec.name, steps, mask, counts, bool(entry.split_by))
    if not entry.applies("mean_chunks"):
        return TensorColumn(name, (tail,), (), labels, keys)
    if not any(feed.chunker for feed in _texts(feeds.feeds, job)):
        raise Refused("'mean_chunks' needs a text feed with 'overflow: {chunk: {overlap: N}}'", (*at, "apply"))
    cut = steps.index(("mean_chunks", None))
    rest = TensorColumn(name, (Tail(name, "mean", steps[cut + 1 :]),), (), labels, keys)
    return ChunkMean(name, (replace(tail, steps=steps[:cut]),), (), rest)


def _labels(model: LocatedModel, scores: TensorSpec) -> tuple[str, ...] | None:
    """Detectors such as DETR have one score more than their config has classes."""
    labels, is_detector = model.folder.labels(), task_of(model.folder.settings("config.json")) is Task.OBJECTS
    has_spare = labels and is_detector and scores.shape and scores.shape[-1] == len(labels) + 1
    return (*labels, "no object") if labels and has_spare else labels


def _graph_steps(entry: TensorFetch, ids: str | None) -> Steps:
    """Naming is no step of the graph, which only chooses the class."""
    return tuple(
        (
            "argmax" if step.name == "label" else step.name,
            ids if step.name in LIKELIHOOD_STEPS else step.top_k or step.cast,
        )
        for step in entry.apply
        if step.name != "label" or not entry.applies("top_k")
    )


def _fed_ids(model: LocatedModel, feeds: BoundFeeds, job: Job, at: KeyPath) -> str:
    names = [feed.to["ids"].name for feed in _texts(feeds.feeds, job)]
    names = names or [name for name in model.signature.inputs if name in TEXT_ROLES["ids"]]
    if len(names) != 1:
        raise Refused("a likelihood is that of one text: it needs one 'text' feed, or the input 'input_ids'", at)
    return names[0]


def _counts(entry: TensorFetch, spec: TensorSpec, signature: Signature, at: KeyPath) -> str | None:
    if not (name := entry.split_by or entry.length):
        return None
    at = (*at, "split_by" if entry.split_by else "length")
    counts = _tensor(name, signature, {}, at)
    if "int" not in (counts.dtype or "int") or math.prod(size or 1 for size in counts.row_shape or ()) != 1:
        raise Refused(f"'{name}' is {counts}, not one whole number for each row", at)
    if spec.dtype == "object" and entry.split_by:
        raise Refused(f"'{spec.name}' holds strings, which are not split", at)
    if spec.shape is not None and len(spec.shape) < (1 if entry.split_by else 2):
        raise Refused(f"'{spec.name}' is {spec}, which has no axis of entries", at)
    return counts.name


def _check_steps(entry: TensorFetch, spec: TensorSpec, at: KeyPath) -> None:
    if entry.apply and spec.dtype == "object":
        raise Refused(f"'{spec.name}' holds strings, which no step takes", at)
    shape = (None, *spec.shape) if entry.split_by and spec.shape is not None else spec.shape
    is_mean = False
    for step in entry.apply:
        pools, is_pointwise = step.name in POOLING_STEPS, step.name in ("sigmoid", "cast")
        if (entry.split_by or entry.length) and not is_pointwise and (pools or len(shape or ()) < 3):
            raise Refused(f"'{step.name}' would take in the padding between entries; use a Python step", at)
        if is_mean and pools:
            raise Refused(f"'{step.name}' must come before 'mean_chunks'", at)
        is_mean |= step.name == "mean_chunks"
        if shape is None or step.name == "mean_chunks":
            continue
        if (pools and len(shape) != 3) or (len(shape) < 2 and not is_pointwise):
            need = "[rows, tokens, features]" if pools else "an axis besides the rows"
            raise Refused(f"'{step.name}' needs {need}, but gets {len(shape)} axes from '{spec.name}' ({spec})", at)
        if step.name in ("softmax", "argmax", "label", "normalize") and shape[-1] == 1:
            raise Refused(
                f"'{step.name}' of the single score in '{spec.name}' ({spec}) tells nothing; try 'sigmoid'", at
            )
        if step.top_k and step.top_k > (shape[-1] or math.inf):
            raise Refused(f"top_k asks for {step.top_k} of only {shape[-1]} scores", at)
        if pools:
            shape = shape[:1] if step.name in LIKELIHOOD_STEPS else (shape[0], shape[2])
        shape = shape[:-1] if step.name == "argmax" else shape


def _check_exclusions(job: Job, signature: Signature) -> None:
    for name in job.partition.exclude_tensors:
        if name not in signature.tensors:
            raise Refused(
                f"the model has no tensor '{name}'; {suggest(name, signature.tensors)}",
                ("partition", "exclude_tensors"),
            )
    lists = {("partition", "exclude_ops"): job.partition.exclude_ops}
    lists |= {("low_precision", key): getattr(job.low_precision, key) for key in ("allow", "deny")}
    for at, names in lists.items():
        for name in names:
            if name not in signature.operators and not _is_operator(name):
                raise Refused(f"no operator '{name}'; {suggest(name, sorted(signature.operators))}", at)


def _is_operator(name: str) -> bool:
    import onnx.defs

    return onnx.defs.has(name)
