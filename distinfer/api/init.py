"""Proposes a job for a model and a dataset."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass

from distinfer.api.events import Observer
from distinfer.api.proposal.columns import Columns
from distinfer.api.proposal.draft import JobDraft
from distinfer.api.proposal.feeds import fed_columns, propose_feeds
from distinfer.api.proposal.fetches import NeedsExport, propose_fetches
from distinfer.data.binding import ERROR_COLUMN, bind
from distinfer.data.dataset import Dataset
from distinfer.data.feeds.binding import require_columns
from distinfer.errors import Refused, listing
from distinfer.job.address import without_credentials
from distinfer.job.schema import Job
from distinfer.job.source import JobSource
from distinfer.models.folder import SIDE_FILES
from distinfer.models.hugging_face import sentence
from distinfer.models.hugging_face.checkpoint import WEIGHTS_FILE
from distinfer.models.locate import LocatedModel, locate_model


@dataclass(frozen=True)
class Proposal:
    text: str  # of the job file
    notes: list[str]  # the choices to look at, which the text marks too


def init(
    model: str | os.PathLike[str],
    input: str | os.PathLike[str],
    *,
    output: str | os.PathLike[str] | None = None,
    columns: Sequence[str] = (),
    observer: Observer | None = None,
) -> Proposal:
    """`columns` are those to feed, where the choice is not left to distinfer. Writes nothing but the cache."""
    observer = observer or Observer()
    try:
        job = JobSource({"model": model, "input": input, "output": output or _output_for(os.fspath(model))}).job
        # Whole paths, so that the job runs wherever it is saved.
        draft = JobDraft({"model": job.model.path, "input": job.input.path[0], "output": job.output.path})
        _propose(draft, job, columns, observer)
    except Refused as refusal:
        advice = "; name another folder with --output" if refusal.at == ("output",) else ""
        raise Refused(without_credentials(f"{refusal}{advice}")) from None
    for doubt in draft.doubts:
        observer.note(doubt)
    return Proposal(draft.text(), draft.doubts)


def _output_for(model: str) -> str:
    name = os.path.basename(model.partition("@")[0].rstrip("/")).removesuffix(".onnx")
    return f"scored-{re.sub(r'[^A-Za-z0-9.]+', '-', name).strip('.-') or 'model'}"


def _propose(draft: JobDraft, job: Job, named: Sequence[str], observer: Observer) -> None:
    observer.status("listing the input")
    if not (dataset := Dataset(job.input, job.output.path)).rows:
        raise Refused("the input has no row to look at")
    require_columns(named, dataset, ())
    observer.status("loading the model")
    model, columns = _with_sentence_files(job), Columns(dataset)
    propose_feeds(draft, model, columns, named)
    try:
        propose_fetches(draft, model)
    except NeedsExport as cause:
        draft.values["model"] = {"path": job.model.path, "file": WEIGHTS_FILE}
        draft.explain(("model",), f"From the checkpoint, since {cause}.")
        try:
            model = locate_model(job.model.model_copy(update={"file": WEIGHTS_FILE}), None)
        except Refused as refusal:
            raise Refused(f"{cause}, and its checkpoint cannot take its place: {refusal}") from None
        propose_fetches(draft, model)
    _propose_keep(draft, columns)
    draft.values["precision"] = "auto"
    draft.explain(("precision",), "The fastest that passes the check against fp32.")
    source = JobSource(draft.values)
    bind(source.job, source.folder, model, dataset)


def _with_sentence_files(job: Job) -> LocatedModel:
    """A job says all that they do, so only `init` has a use for them."""
    model = locate_model(job.model, None)
    if model.revision:
        from distinfer.models.hub import Repository

        repository = Repository(job.model.path, model.revision, ("model",))
        repository.download([*SIDE_FILES, sentence.MODULES_FILE, sentence.SETTINGS_FILE, "*/config.json"])
    return model


def _propose_keep(draft: JobDraft, columns: Columns) -> None:
    clashing = [name for name in columns.names if name in (*draft.values["fetch"], ERROR_COLUMN)]
    fed = [name for entry in draft.values["feed"] if "image" in entry for name in fed_columns(entry)]
    bulky = [name for name in fed if name not in columns.texts() and len(columns.names) > 1]
    if clashing:
        draft.doubt(("keep",), f"the input's own {listing(clashing)} is left out, since a new column has that name")
    if bulky:
        draft.explain(("keep",), "The images are not copied.")
    if clashing or bulky:
        draft.values["keep"] = [name for name in columns.names if name not in (*clashing, *bulky)]
