"""Turns a job into a trial on its first rows, which leaves the job's output alone."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from distinfer.backends import devices
from distinfer.errors import Refused
from distinfer.fleet.cluster import open_launcher, usable_gpus
from distinfer.fleet.launcher import InProcess, Launcher
from distinfer.fleet.placement import Demand, Node
from distinfer.fleet.reach import Storage
from distinfer.job.schema import Job, MaxFailed
from distinfer.job.storage import Output
from distinfer.program.topology import Topology


def require_limit(limit: object) -> None:
    if not isinstance(limit, int) or limit < 1:
        raise Refused(f"the limit is a number of rows from 1, not {limit!r}")


def as_trial(job: Job, folder: Path) -> Job:
    """It runs on this machine, since a cluster does not see `folder`. Failed rows are part of what it shows."""
    changes = {
        "output": Output(path=str(folder / "out"), format=job.output.format),
        "cluster": "local",
        "parallel": job.parallel.model_copy(update={"replicas": 1}),
        "max_failed": MaxFailed(share=1),
    }
    return job.model_copy(update=changes)


@contextmanager
def open_trial_launcher(job: Job, topology: Topology, storage: Storage, notes: list[str]) -> Iterator[Launcher]:
    """One rank runs in this process: a private Ray takes seconds to start, and cannot in a program that has one."""
    if topology.ranks > 1:
        with open_launcher(job, topology, storage, notes) as launcher:
            yield launcher
        return
    here = Node("here", devices.count_cores(), usable_gpus(job, topology, notes, plan_only=False))
    demand = Demand(topology, here.gpus > 0, 1, job.parallel.share_gpu)
    yield InProcess(demand.slots([here]), here.cpus, demand.on_gpu, "in this process")
