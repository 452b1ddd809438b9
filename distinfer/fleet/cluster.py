"""Chooses between this process, a private Ray and an existing cluster."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from distinfer.backends import devices
from distinfer.errors import Refused
from distinfer.fleet.launcher import InProcess, Launcher
from distinfer.fleet.placement import Node, requested_slots
from distinfer.fleet.worker import GPU_EXTRA
from distinfer.job.schema import Job


@contextmanager
def open_launcher(job: Job, notes: list[str], plan_only: bool = False) -> Iterator[Launcher]:
    """To plan for this machine takes neither Ray nor a GPU."""
    address = (
        os.environ.get("RAY_ADDRESS") if job.cluster == "auto" else None if job.cluster == "local" else job.cluster
    )
    if address not in (None, "", "local") or (job.cluster == "auto" and _is_connected()):
        from distinfer.fleet import ray_launcher, ray_session

        with ray_session.joined_ray(address):
            yield ray_launcher.RayLauncher(
                job, job.wanted_device, f"on the Ray cluster{f' at {address}' if address else ''}"
            )
        return

    cores, gpus = devices.count_cores(), _usable_gpus(job, notes, plan_only)
    replicas = job.parallel.replicas or max(gpus, 1)
    slots = requested_slots([Node("here", cores, gpus)], gpus > 0, replicas, may_grow=False)
    if replicas == 1 and job.cluster == "auto":
        yield InProcess(cores, gpus > 0)
    elif plan_only:
        yield InProcess(max(slots[0].cpus, 1), gpus > 0, replicas, "on a local Ray")
    else:
        from distinfer.fleet import ray_launcher, ray_session

        with ray_session.local_ray(num_gpus=gpus):
            yield ray_launcher.RayLauncher(job, "gpu" if gpus else "cpu", "on a local Ray")


def _is_connected() -> bool:
    if "ray" not in sys.modules:
        return False
    from distinfer.fleet import ray_session

    return ray_session.is_connected()


def _usable_gpus(job: Job, notes: list[str], plan_only: bool) -> int:
    gpus = 0 if job.wanted_device == "cpu" else devices.count_gpus()
    if job.wanted_device == "auto" and gpus and (missing := devices.missing_gpu_libraries()):
        notes.append(f"running on the CPU, since {' and '.join(missing)} cannot be found; to use the GPU, {GPU_EXTRA}")
        return 0
    if job.wanted_device == "gpu" and not gpus:
        if plan_only:
            notes.append("this machine has no GPU, so it can plan this job but not run it")
            return job.parallel.replicas or 1
        at = ("device",) if job.device == "gpu" else ("backend",)
        raise Refused("this machine has no NVIDIA GPU; use the CPU, or name a cluster that has one", at)
    return gpus
