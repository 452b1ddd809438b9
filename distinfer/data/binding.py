"""Checks a job against its model and its dataset, and settles all that the job leaves to defaults."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import onnx.defs
import pyarrow as pa

from distinfer.cache import FileSet
from distinfer.data.dataset import Dataset
from distinfer.data.feeds.base import Feed
from distinfer.data.feeds.binding import BoundFeeds, require_columns
from distinfer.data.feeds.python import PythonRows
from distinfer.data.fetches import Fetch, PythonColumn, TensorColumn
from distinfer.data.steps import Step
from distinfer.errors import KeyPath, Refused, listing, suggest
from distinfer.job.fetch import FetchEntry, PythonFetch, TensorFetch
from distinfer.job.schema import Job
from distinfer.models.locate import LocatedModel
from distinfer.program.edits import Edits, Tail
from distinfer.program.signature import Signature, TensorSpec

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
    pools = any(isinstance(entry, TensorFetch) and entry.applies("mean_pool") for entry in entries.values())
    feeds = BoundFeeds(job.feed, model, dataset, folder, pools)

    keep = tuple(dict.fromkeys(dataset.columns if job.keep is None else job.keep))
    require_columns(keep, dataset, ("keep",))
    if ERROR_COLUMN in keep:
        raise Refused(f"the output has its own '{ERROR_COLUMN}'; list the other columns in 'keep'", ("keep",))
    fetches: list[Fetch] = []
    for name, entry in entries.items():
        at = ("fetch", name)
        if name in (*keep, ERROR_COLUMN):
            raise Refused(f"'{name}' is also a kept column; fetch it under another name, or leave it out of 'keep'", at)
        if isinstance(entry, PythonFetch):
            require_columns(entry.columns, dataset, (*at, "columns"))
            specs = [_tensor(tensor, signature, (*at, "tensors")) for tensor in entry.tensors or signature.outputs]
            tails = tuple(Tail(f"{name}:{spec.name}", spec.name) for spec in dict.fromkeys(specs))
            fetches.append(PythonColumn(name, tails, entry.columns, Step.find(entry, folder, at)))
        else:
            fetches.append(_tensor_column(name, entry, model, feeds.masks, job.low_precision.io))
    _check_exclusions(job, signature)

    parts: list[Feed | Fetch] = [*feeds.feeds, *fetches]
    tails = tuple(tail for fetch in fetches for tail in fetch.tails)
    return Binding(
        feeds=tuple(feeds.feeds),
        fetches=tuple(fetches),
        keep=keep,
        schema=dataset.schema(list(dict.fromkeys([*keep, *(column for part in parts for column in part.columns)]))),
        edits=Edits(tails, feeds.constants, feeds.pixels, tuple(halved)),
        fixed_rows=feeds.fixed_rows,
        longest_text=feeds.longest_text,
        masks=tuple(feeds.masks),
        table_rows={name: size for name, size in signature.table_rows.items() if name not in feeds.constants},
        tolerances={t.name: entries[fetch.name].tolerance or job.tolerance for fetch in fetches for t in fetch.tails},
    )


def _tensor(name: str | None, signature: Signature, at: KeyPath) -> TensorSpec:
    if name is None and len(signature.outputs) > 1:
        raise Refused(f"say with 'tensor' which output is meant: {listing(signature.outputs)}", at)
    name = name or signature.outputs[0]
    if name not in signature.tensors:
        raise Refused(f"the model has no tensor '{name}'; {suggest(name, signature.tensors)}", at)
    if not signature.tensors[name].is_tensor:
        raise Refused(
            f"'{name}' is a ZipMap or a sequence, which is not yet supported; fetch the tensor that goes into it", at
        )
    return signature.tensors[name]


def _tensor_column(name: str, entry: TensorFetch, model: LocatedModel, masks: list[str], halves: bool) -> TensorColumn:
    at = ("fetch", name)
    spec = _tensor(entry.tensor, model.signature, (*at, "tensor") if entry.tensor else at)
    _check_steps(entry, spec, (*at, "apply"))
    if entry.mask and entry.mask not in (*model.signature.inputs, *masks):
        raise Refused(
            f"the model has no input '{entry.mask}'; {suggest(entry.mask, model.signature.inputs)}", (*at, "mask")
        )
    if entry.applies("mean_pool") and not entry.mask and len(masks) > 1:
        raise Refused(f"say with 'mask' which tokens to pool over: {listing(masks)}", at)
    labels = entry.labels or (model.folder.labels() if entry.applies("label") else None)
    if entry.applies("label") and not labels:
        raise Refused("the model has no config.json with 'id2label'; list the class names in 'labels'", (*at, "apply"))
    # Naming is no step of the graph, which only chooses the class.
    steps = tuple(
        ("argmax" if step.name == "label" else step.name, step.top_k or step.cast)
        for step in entry.apply
        if step.name != "label" or not entry.applies("top_k")
    )
    if halves and spec.dtype == "float32" and not any(step in ("argmax", "cast") for step, _ in steps):
        steps += (("cast", "float16"),)
    mask = (entry.mask or next(iter(masks), None)) if entry.applies("mean_pool") else None
    return TensorColumn(name, (Tail(name, spec.name, steps, mask),), (), labels)


def _check_steps(entry: TensorFetch, spec: TensorSpec, at: KeyPath) -> None:
    if entry.apply and spec.dtype == "object":
        raise Refused(f"'{spec.name}' holds strings, which no step takes", at)
    shape = spec.shape
    for step in entry.apply:
        if shape is None:
            return
        pools = step.name in ("mean_pool", "cls_pool")
        if (pools and len(shape) != 3) or (len(shape) < 2 and step.name not in ("sigmoid", "cast")):
            need = "[rows, tokens, features]" if pools else "an axis besides the rows"
            raise Refused(f"'{step.name}' needs {need}, but gets {len(shape)} axes from '{spec.name}' ({spec})", at)
        if step.name in ("softmax", "argmax", "label", "normalize") and shape[-1] == 1:
            raise Refused(
                f"'{step.name}' of the single score in '{spec.name}' ({spec}) tells nothing; try 'sigmoid'", at
            )
        if step.top_k and step.top_k > (shape[-1] or math.inf):
            raise Refused(f"top_k asks for {step.top_k} of only {shape[-1]} scores", at)
        shape = (shape[0], shape[2]) if pools else shape[:-1] if step.name == "argmax" else shape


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
            if name not in signature.operators and not onnx.defs.has(name):
                raise Refused(f"no operator '{name}'; {suggest(name, sorted(signature.operators))}", at)
