"""Turns a job into a trial on its first rows, which leaves the job's output alone."""

from pathlib import Path

from distinfer.errors import Refused
from distinfer.job.schema import Job, MaxFailed
from distinfer.job.storage import Output


def as_trial(job: Job, limit: int, folder: Path) -> Job:
    """It runs on this machine, since a cluster does not see `folder`. Failed rows are part of what it shows."""
    if limit < 1:
        raise Refused(f"the limit is a number of rows from 1, not {limit}")
    changes = {
        "output": Output(path=str(folder / "out")),
        "cluster": "local",
        "parallel": job.parallel.model_copy(update={"replicas": 1}),
        "max_failed": MaxFailed(share=1),
    }
    return job.model_copy(update=changes)
