"""Starts a job that outlives this machine."""

import shutil
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from distinfer.api.events import Observer
from distinfer.data.steps import Step
from distinfer.errors import Refused
from distinfer.fleet.cluster import named_address
from distinfer.fleet.extensions import find_extensions
from distinfer.job import yaml_file
from distinfer.job.address import Address
from distinfer.job.feed import PythonStep, TextFeed
from distinfer.job.schema import Job
from distinfer.job.source import JobLike, JobSource
from distinfer.models.folder import SIDE_FILES, ModelFolder
from distinfer.models.locate import locate_model
from distinfer.models.options import OPERATORS_FILE
from distinfer.models.search import find_tokenizer

_MOST_UPLOAD_BYTES = 90 << 20  # the job API takes 100 MiB in all
_OWN = "distinfer-files"  # no module can have this name, so it hides none of the user's


@dataclass(frozen=True)
class Detached:
    id: str
    address: str


def detach(
    job: JobLike,
    overrides: Sequence[str] = (),
    *,
    overwrite: bool = False,
    retry_failed: bool = False,
    observer: Observer | None = None,
) -> Detached:
    """Sends the job, and the files that define it, to the cluster's job API. Input and output stay where they are."""
    from distinfer.fleet import ray_jobs

    source, observer = JobSource(job, overrides), observer or Observer()
    with source.located(), tempfile.TemporaryDirectory() as folder:
        if (address := named_address(source.job)) is None:
            raise Refused("--detach needs a cluster's address, here or in RAY_ADDRESS", ("cluster",))
        _refuse_credentials(source.job)
        observer.status("sending the job")
        _pack(source, Path(folder), observer)
        address = ray_jobs.job_api_address(address)
        options = " --overwrite" * overwrite + " --retry-failed" * retry_failed
        return Detached(
            ray_jobs.start_job(address, f"python -m distinfer submit job.yaml{options}", Path(folder)), address
        )


def _refuse_credentials(job: Job) -> None:
    """Ray keeps what is uploaded, and shows it to all who may use the cluster."""
    for key, locations in (("input", (*job.input.path, *job.input.buckets)), ("output", (job.output.path,))):
        if any(address.has_credentials for address in filter(None, map(Address.parse, locations))):
            raise Refused(
                "--detach sends no credentials; take them out of the address, and give them to the nodes", (key,)
            )


def _pack(source: JobSource, folder: Path, observer: Observer) -> None:
    """Writes the job as the head will run it: with the paths of its copies, and absolute ones for the data."""
    job, values = source.job, dict(source.values)
    values |= {"input": job.input.model_dump(exclude_unset=True), "output": job.output.model_dump(), "cluster": "auto"}
    values["model"] = _pack_model(job, folder, observer)
    if job.parallel.rings:
        rings = f"{_copy({'rings.csv': job.parallel.rings}, folder, _OWN)}/rings.csv"
        values["parallel"] = {**values["parallel"], "rings": rings}
    values["feed"] = [entry.model_dump(exclude_unset=True, exclude_none=True) for entry in job.feed]
    for number, entry in enumerate(job.feed):
        if isinstance(entry, TextFeed) and entry.tokenizer and Path(entry.tokenizer).exists():
            path, beside = find_tokenizer(entry.tokenizer, ("feed", number, "tokenizer"))
            files = _side_files(beside) | ({"tokenizer.json": path} if path else {})
            values["feed"][number]["tokenizer"] = _copy(files, folder, f"{_OWN}/tokenizer_{number}")
    for key, entries in (("feed", dict(enumerate(job.feed))), ("fetch", job.fetch or {})):
        for name, step in entries.items():
            if isinstance(step, PythonStep):
                _copy(Step.find(step, source.folder, (key, name)).files.paths, folder, "")
    for extension in find_extensions(job, source.folder).values():
        _copy(extension.files.paths, folder, "")
    if isinstance(job.shapes, str):
        values["shapes"] = f"{_copy({'shapes.pbtxt': job.shapes}, folder, _OWN)}/shapes.pbtxt"
    (folder / "job.yaml").write_text(yaml_file.dump(values), "utf-8")


def _pack_model(job: Job, folder: Path, observer: Observer) -> dict[str, Any]:
    if Path(job.model.path).exists():
        located = locate_model(job.model, job.parallel.rings)
        files = _side_files(located.folder) | {name: Path(path) for name, path in located.files.paths.items()}
        if sum(path.stat().st_size for path in files.values()) <= _MOST_UPLOAD_BYTES:
            copy = _copy(files, folder, f"{_OWN}/model")
            options = job.model.model_dump(include={"shapes", "uint8_folds"}, exclude_defaults=True, mode="json")
            return {
                "path": copy,
                **options,
                **({"operators": f"{copy}/{OPERATORS_FILE}"} if job.model.operators else {}),
            }
        observer.note(f"the model is too large to send along, so the head must have it at {job.model.path}")
    return job.model.model_dump()


def _side_files(folder: ModelFolder) -> dict[str, Path]:
    return {name: path for name in SIDE_FILES if (path := folder.find(name))}


def _copy(files: Mapping[str, str | Path], folder: Path, target: str) -> str:
    for name, path in files.items():
        (folder / target / name).parent.mkdir(parents=True, exist_ok=True)
        try:
            shutil.copyfile(path, folder / target / name)
        except OSError as error:
            raise Refused(f"cannot send {path} along: {error.strerror}") from None
    return target
