"""Places workers as Ray actors."""

import asyncio
from collections.abc import Hashable, Sequence
from concurrent.futures import Future
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from distinfer.errors import DistinferError, Refused, one_line
from distinfer.fleet.futures import mapped
from distinfer.fleet.launcher import Lost, Replica
from distinfer.fleet.placement import Node, Slot, default_slots, requested_slots
from distinfer.fleet.worker import Worker
from distinfer.job.schema import Job


class _Actor:
    def __init__(self, cores: int) -> None:
        self._worker = Worker(cores)

    async def serve(self, method: str, *arguments: Any) -> Any:
        try:
            return await asyncio.wrap_future(self._worker.serve(method, *arguments))
        except DistinferError as error:
            return error  # raised again by the driver, without Ray's traceback around it


def _nodes() -> list[Node]:
    return [
        Node(node["NodeID"], int(node["Resources"].get("CPU", 0)), int(node["Resources"].get("GPU", 0)))
        for node in ray.nodes()  # type: ignore[no-untyped-call]
        if node["Alive"]
    ]


class RayLauncher:
    """`device` is `cpu`, `gpu` or `auto`."""

    def __init__(self, job: Job, device: str, description: str) -> None:
        self.description = description
        nodes = _nodes()
        # What an autoscaler may add; None for a cluster of fixed size.
        limits = ray._private.state.state.get_max_resources_from_cluster_config() or {}
        has_gpus = any(node.gpus for node in nodes)
        self.on_gpu = device == "gpu" or (device == "auto" and (has_gpus or bool(limits.get("GPU"))))
        may_grow = bool(limits.get("GPU" if self.on_gpu else "CPU"))
        replicas = job.parallel.replicas
        if not replicas and not default_slots(nodes, self.on_gpu) and not may_grow:
            raise Refused(f"the cluster has no {'GPU' if self.on_gpu else 'CPU'}", ("device",))
        self._requested = requested_slots(nodes, self.on_gpu, replicas, may_grow) if replicas else None
        self._actors = ray.remote(_Actor)

    def slots(self) -> Sequence[Hashable]:
        # With no node to hold one, a request for a single replica is what wakes an autoscaler.
        return self._requested or default_slots(_nodes(), self.on_gpu) or [Slot(0, 1, int(self.on_gpu))]

    def launch(self, slot: Hashable) -> Replica:
        assert isinstance(slot, Slot)
        actor = self._actors.options(
            num_cpus=slot.cpus,
            num_gpus=slot.gpus,
            scheduling_strategy=NodeAffinitySchedulingStrategy(slot.node, soft=False) if slot.node else "SPREAD",
        )
        return _RayReplica(actor.remote(max(slot.cpus, 1)))


class _RayReplica:
    def __init__(self, actor: Any) -> None:
        self._actor = actor

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        return mapped(self._actor.serve.remote(method, *arguments).future(), _raised, _translated)

    def kill(self) -> None:
        ray.kill(self._actor)


def _raised(answer: Any) -> Any:
    if isinstance(answer, DistinferError):
        raise answer
    return answer


def _translated(error: BaseException) -> BaseException:
    if "No module named 'distinfer'" in str(error):
        return Refused("distinfer is not installed on a node of the cluster; install it on all of them", ("cluster",))
    if isinstance(error, ray.exceptions.RayError) and not isinstance(error, ray.exceptions.RayTaskError):
        return Lost(one_line(error, 200))
    return error
