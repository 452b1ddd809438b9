"""Chooses between this process, a private Ray and an existing cluster."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from distinfer.backends import devices
from distinfer.errors import Refused
from distinfer.fleet.candidates import GPU_EXTRA
from distinfer.fleet.launcher import InProcess, Launcher
from distinfer.fleet.placement import Demand, Node
from distinfer.fleet.reach import Storage
from distinfer.job.schema import Job
from distinfer.program.topology import Topology


def named_address(job: Job) -> str | None:
    address = os.environ.get("RAY_ADDRESS") if job.cluster == "auto" else job.cluster
    return None if address in ("", "local") else address


def uses_a_cluster(job: Job) -> bool:
    return bool(named_address(job)) or (job.cluster == "auto" and _is_connected())


@contextmanager
def open_launcher(job: Job, topology: Topology, storage: Storage, notes: list[str]) -> Iterator[Launcher]:
    """A job without a staging folder is only planned. To plan for this machine takes neither Ray nor a GPU."""
    if uses_a_cluster(job):
        from distinfer.fleet import ray_session

        with ray_session.joined_ray(address := named_address(job)):
            yield _on_cluster(job, topology, storage, f"on the Ray cluster{f' at {address}' if address else ''}")
        return

    plan_only = storage.staging is None
    here = Node("here", devices.count_cores(), usable_gpus(job, topology, notes, plan_only))
    demand = Demand(topology, here.gpus > 0, job.parallel.replicas, job.parallel.share_gpu)
    demand.require_fit([here])
    slots = demand.slots([here])
    if len(slots) * topology.ranks == 1 and job.cluster == "auto":
        yield InProcess(slots, here.cpus, demand.on_gpu, "in this process")
    elif plan_only:
        yield InProcess(slots, here.cpus, demand.on_gpu, "on a local Ray")
    else:
        from distinfer.fleet import ray_launcher, ray_session

        with ray_session.local_ray(num_gpus=here.gpus):
            yield ray_launcher.RayLauncher(demand, "on a local Ray")


def _on_cluster(job: Job, topology: Topology, storage: Storage, description: str) -> Launcher:
    from distinfer.fleet import ray_launcher

    nodes, growth = ray_launcher.live_nodes(), ray_launcher.growth()
    has_gpus = any(node.gpus for node in nodes) or bool(growth.get("GPU"))
    on_gpu = job.wanted_device == "gpu" or (job.wanted_device == "auto" and has_gpus)
    demand = Demand(topology, on_gpu, job.parallel.replicas, job.parallel.share_gpu)
    # The sizes of nodes to come are not known, so they count as one.
    if growth.get("GPU" if on_gpu else "CPU"):
        demand.require_fit([Node("to come", int(growth.get("CPU", 0)), int(growth.get("GPU", 0)))])
    else:
        demand.require_fit(nodes)
    ray_launcher.require_reach(storage, [node for node in nodes if (node.gpus if on_gpu else node.cpus)])
    return ray_launcher.RayLauncher(demand, description)


def _is_connected() -> bool:
    if "ray" not in sys.modules:
        return False
    from distinfer.fleet import ray_session

    return ray_session.is_connected()


def usable_gpus(job: Job, topology: Topology, notes: list[str], plan_only: bool) -> int:
    gpus = 0 if job.wanted_device == "cpu" else devices.count_gpus()
    if job.wanted_device == "auto" and gpus and (missing := devices.missing_gpu_libraries()):
        notes.append(f"running on the CPU, since {' and '.join(missing)} cannot be found; to use the GPU, {GPU_EXTRA}")
        return 0
    if job.wanted_device == "gpu" and not gpus:
        if plan_only:
            notes.append("this machine has no GPU, so it can plan this job but not run it")
            return (job.parallel.replicas or 1) * (1 if job.parallel.share_gpu else topology.ranks)
        at = ("device",) if job.device == "gpu" else ("backend",)
        raise Refused("this machine has no NVIDIA GPU; use the CPU, or name a cluster that has one", at)
    return gpus
