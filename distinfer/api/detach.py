"""Starts a job that outlives this machine."""

import json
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
from distinfer.job.feed import PythonStep, TextFeed
from distinfer.job.source import JobLike, JobSource
from distinfer.models.folder import SIDE_FILES
from distinfer.models.locate import locate_model

_MOST_UPLOAD_BYTES = 450 << 20  # Ray takes 500 MiB
_OWN = "distinfer-files"  # no module can have this name, so it hides none of the user's


@dataclass(frozen=True)
class Detached:
    id: str
    address: str


def detach(
    job: JobLike, overrides: Sequence[str] = (), *, overwrite: bool = False, observer: Observer | None = None
) -> Detached:
    """Sends the job, and the files that define it, to the cluster's job API. Input and output stay where they are."""
    from distinfer.fleet import ray_jobs

    source, observer = JobSource(job, overrides), observer or Observer()
    with source.located(), tempfile.TemporaryDirectory() as folder:
        if (address := named_address(source.job)) is None:
            raise Refused("--detach needs a cluster's address, here or in RAY_ADDRESS", ("cluster",))
        observer.status("sending the job")
        _pack(source, Path(folder), observer)
        address, options = ray_jobs.job_api_address(address), " --overwrite" * overwrite
        return Detached(
            ray_jobs.start_job(address, f"python -m distinfer submit job.yaml{options}", Path(folder)), address
        )


def _pack(source: JobSource, folder: Path, observer: Observer) -> None:
    job, values = source.job, dict(source.values)

    def copy(files: Mapping[str, str | Path], target: str = "") -> str:
        for name, path in files.items():
            (folder / target / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, folder / target / name)
        return target

    model = job.model.model_dump(exclude_none=True)
    if Path(job.model.path).exists():
        located = locate_model(job.model, job.parallel.rings)
        files = {name: str(side) for name in SIDE_FILES if (side := located.folder.find(name))} | located.files.paths
        if sum(Path(path).stat().st_size for path in files.values()) <= _MOST_UPLOAD_BYTES:
            model = {"path": copy(files, f"{_OWN}/model")}
        else:
            observer.note(f"the model is too large to send along, so the head must have it at {job.model.path}")
    values |= {"model": model, "input": job.input.model_dump(), "output": job.output.model_dump(), "cluster": "auto"}
    if job.parallel.rings:
        rings = (
            f"{copy({'rings.csv': job.parallel.rings}, _OWN)}/rings.csv"
            if Path(job.parallel.rings).exists()
            else job.parallel.rings
        )
        values["parallel"] = {**values["parallel"], "rings": rings}

    feeds: list[Any] = [entry.model_dump(exclude_unset=True, exclude_none=True) for entry in job.feed]
    for number, entry in enumerate(job.feed):
        if isinstance(entry, TextFeed) and entry.tokenizer and (path := Path(entry.tokenizer)).exists():
            beside = path if path.is_dir() else path.parent
            found = {name: beside / name for name in SIDE_FILES if (beside / name).is_file()}
            feeds[number]["tokenizer"] = copy(
                found | ({} if path.is_dir() else {"tokenizer.json": path}), f"{_OWN}/tokenizer_{number}"
            )
    steps = [(("feed", n), entry) for n, entry in enumerate(job.feed)] + [
        (("fetch", n), e) for n, e in (job.fetch or {}).items()
    ]
    for at, step in steps:
        if isinstance(step, PythonStep):
            copy(Step.find(step, source.folder, at).files.paths)
    (folder / "job.yaml").write_text(json.dumps(values | {"feed": feeds}, indent=1, ensure_ascii=False), "utf-8")
