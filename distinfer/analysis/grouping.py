"""Merges nodes into the largest groups, each for one backend, that leave no cycle."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from distinfer.program.graph import reads


@dataclass(frozen=True)
class Group:
    backend: int
    nodes: tuple[ir.Node, ...]


def group_nodes(candidates: dict[ir.Node, list[int]], min_nodes: int) -> list[Group]:
    """Groups in an order in which they can run.

    `candidates` holds every node, in topological order, with the backends that accept it, best first.
    A group under `min_nodes` is not worth its copies, so its nodes go to their next backend.
    """
    remaining = {node: list(backends) for node, backends in candidates.items()}
    while True:
        owners = {node: backends[0] for node, backends in remaining.items()}
        groups = min((_sweep(owners, first) for first in sorted(set(owners.values()))), key=len, default=[])
        small = [
            group
            for group in groups
            if len(group.nodes) < min(min_nodes, len(owners)) and any(len(remaining[node]) > 1 for node in group.nodes)
        ]
        if not small:
            return groups
        # One at a time: the groups on either side of it may now merge.
        for node in min(small, key=lambda group: len(group.nodes)).nodes:
            remaining[node] = remaining[node][1:] or remaining[node]


def _sweep(owners: dict[ir.Node, int], backend: int) -> list[Group]:
    """Takes every node that one backend can run by now, then turns to the best backend that has work.

    A group depends only on earlier groups, so there is no cycle.
    """
    nodes: Sequence[ir.Node] = list(owners)
    waits_for = [
        {producer for value in reads(node) if (producer := value.producer()) is not None and producer in owners}
        for node in nodes
    ]
    users: dict[ir.Node, list[int]] = {node: [] for node in nodes}
    ready: dict[int, list[int]] = {owner: [] for owner in sorted(set(owners.values()))}
    for position, node in enumerate(nodes):
        for producer in waits_for[position]:
            users[producer].append(position)
        if not waits_for[position]:
            ready[owners[node]].append(position)

    groups = []
    while any(ready.values()):
        if not ready[backend]:
            backend = next(owner for owner, positions in ready.items() if positions)
        taken = []
        while ready[backend]:
            taken.append(node := nodes[heapq.heappop(ready[backend])])
            for user in users[node]:
                waits_for[user].remove(node)
                if not waits_for[user]:
                    heapq.heappush(ready[owners[nodes[user]]], user)
        groups.append(Group(backend, tuple(taken)))
    return groups
