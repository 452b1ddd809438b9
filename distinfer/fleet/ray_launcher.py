"""Places each replica's ranks as Ray actors, in a placement group of its own."""

import asyncio
import math
import secrets
import threading
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from typing import Any

import ray
from ray.util.placement_group import placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from distinfer.comm.neighbours import Neighbours
from distinfer.comm.post import Post
from distinfer.errors import DistinferError, Lost, Refused, one_line
from distinfer.fleet.futures import OpenCalls, mapped
from distinfer.fleet.launcher import NodeLost, Replica
from distinfer.fleet.placement import Demand, Node, Slot
from distinfer.fleet.reach import Storage
from distinfer.fleet.worker import Worker

_REACH_SECONDS = 60


class _Rank:
    def __init__(self, rank: int, cores: int, secret: bytes) -> None:
        self._post, self._met = Post(rank, self._carry), threading.Event()
        self._neighbours = Neighbours(rank, secret, self._post.deliver)
        self._worker = Worker(cores, self._post)

    async def meet(self, peers: list[Any]) -> None:
        self._peers = peers
        self._met.set()

    def _carry(self, rank: int, key: Hashable, message: Any) -> None:
        if not self._neighbours.send(rank, key, message):
            self._met.wait()
            self._peers[rank].deliver.remote(key, message)

    async def deliver(self, key: Hashable, message: Any) -> None:
        self._post.deliver(key, message)

    async def serve(self, method: str, *arguments: Any) -> Any:
        try:
            return await asyncio.wrap_future(self._worker.serve(method, *arguments))
        except (DistinferError, Lost) as error:
            return error  # raised again by the driver, without Ray's traceback around it


def live_nodes() -> list[Node]:
    return [
        Node(node["NodeID"], int(node["Resources"].get("CPU", 0)), int(node["Resources"].get("GPU", 0)))
        for node in ray.nodes()  # type: ignore[no-untyped-call]
        if node["Alive"]
    ]


def growth() -> dict[str, int]:
    """The resources that an autoscaler may bring the cluster to; none for a cluster of fixed size."""
    return ray._private.state.state.get_max_resources_from_cluster_config() or {}


def require_reach(storage: Storage, nodes: Sequence[Node]) -> None:
    """A node that does not answer in time is asked again when it gets a rank."""
    ask = ray.remote(num_cpus=0)(Storage.refusal)
    answers = [
        ask.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node.id, soft=False)).remote(storage)
        for node in nodes
    ]
    for answer in ray.wait(answers, num_returns=len(answers), timeout=_REACH_SECONDS)[0] if answers else ():
        with suppress(Lost):
            mapped(answer.future(), _raised, _translated).result()


class RayLauncher:
    def __init__(self, demand: Demand, description: str) -> None:
        self._demand, self.on_gpu, self.description = demand, demand.on_gpu, description
        self._actors: Any = ray.remote(_Rank)
        self._unfit: set[str] = set()  # nodes on which a worker has refused the job

    def _nodes(self) -> list[Node]:
        return [node for node in live_nodes() if node.id not in self._unfit]

    def slots(self) -> Sequence[Slot]:
        return self._demand.slots(self._nodes())

    def shrunk(self, replica: Replica) -> Slot | None:
        assert isinstance(replica, _RayReplica)
        if placement_group_table(replica.group)["state"] != "PENDING":
            return None
        slot, free = replica.slot, ray._private.state.available_resources_per_node()  # type: ignore[no-untyped-call]
        usable = [node.id for node in self._nodes() if slot.node in (None, node.id) and node.id in free]
        nodes = [Node(node, int(free[node].get("CPU", 0)), int(free[node].get("GPU", 0))) for node in usable]
        cpus = self._demand.most_cpus(nodes, 1)
        return replace(slot, cpus=cpus) if cpus is not None and cpus < slot.cpus else None

    def launch(self, slot: Slot, ranks: int | None = None) -> Replica:
        demand = self._demand
        bundles = [bundle[:ranks] for bundle in demand.bundles[:ranks]]
        needs = [{"CPU": slot.cpus * len(bundle), "GPU": demand.gpus(len(bundle))} for bundle in bundles]
        node = slot.node or (f"!in({','.join(self._unfit)})" if self._unfit else None)
        group = placement_group(
            [{name: float(amount) for name, amount in need.items() if amount} for need in needs],
            strategy="PACK",
            bundle_label_selector=[{"ray.io/node-id": node}] * len(bundles) if node else None,
        )

        def on_refusal(rank: int) -> None:
            bundle = next(number for number, members in enumerate(bundles) if rank in members)
            self._unfit.add(placement_group_table(group)["bundles_to_node_id"][bundle])

        secret = secrets.token_bytes(32)
        actors = {
            rank: self._actors.options(
                num_cpus=slot.cpus,
                num_gpus=math.floor(1000 * demand.gpus(len(bundle)) / len(bundle)) / 1000,
                scheduling_strategy=PlacementGroupSchedulingStrategy(group, number),
            ).remote(rank, max(1, int(slot.cpus)), secret)
            for number, bundle in enumerate(bundles)
            for rank in bundle
        }
        return _RayReplica([actors[rank] for rank in sorted(actors)], group, slot, on_refusal)


class _RayReplica:
    def __init__(self, actors: list[Any], group: Any, slot: Slot, on_refusal: Callable[[int], None]) -> None:
        self._actors, self.group, self.slot, self.ranks = actors, group, slot, len(actors)
        self._on_refusal = on_refusal
        self._refused_by: int | None = None
        self._open_calls = OpenCalls()
        self._killed = False
        for actor in actors if len(actors) > 1 else ():
            actor.meet.remote(actors)

    def call(self, rank: int, method: str, *arguments: Any) -> Future[Any]:
        if self._killed:
            raise Lost("the replica was ended")

        def noted(error: BaseException) -> BaseException:
            if isinstance(error := _translated(error), Refused):
                self._refused_by = rank
            return error

        return self._open_calls.add(
            mapped(self._actors[rank].serve.remote(method, *arguments).future(), _raised, noted)
        )

    def kill(self) -> None:
        """Ray kills the processes, since a rank inside a collective may never return."""
        self._killed = True
        if self._refused_by is not None:
            self._on_refusal(self._refused_by)
        for actor in self._actors:
            ray.kill(actor)
        remove_placement_group(self.group)
        self._open_calls.fail(Lost("the replica was ended"))  # a node that is cut off does not confirm the kill


def _raised(answer: Any) -> Any:
    if isinstance(answer, DistinferError | Lost):
        raise answer
    return answer


def _translated(error: BaseException) -> BaseException:
    if "No module named 'distinfer'" in str(error):
        return Refused("distinfer is not installed on a node of the cluster; install it on all of them", ("cluster",))
    if isinstance(error, ray.exceptions.RayError) and not isinstance(error, ray.exceptions.RayTaskError):
        if getattr(error, "preempted", False) or "its node has died" in str(error):
            return NodeLost("its node has died")
        if "its worker process has died" in str(error):
            return Lost("its process died")
        return Lost(one_line(str(error).partition("\n")[0], 200))
    return error
