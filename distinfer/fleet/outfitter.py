"""Gets replicas ready to score. The first of each kind drafts, builds and checks; the others get its artefacts."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from distinfer.data.dataset import InputFile
from distinfer.errors import Lost, Refused, listing
from distinfer.fleet.depot import Depot, Item, Remote, carry
from distinfer.fleet.launcher import Replica, call_all
from distinfer.fleet.micro_batches import LEADER
from distinfer.fleet.order import Draft, Host, LoadReport, Prepared, Variant, WorkOrder
from distinfer.job.schema import Job


def variants(job: Job, on_gpu: bool) -> list[Variant]:
    """Fastest first."""
    exact = job.tensorrt.model_copy(update={"tf32": False})
    if not on_gpu:
        return [Variant(False, exact)]
    found = [Variant(True, job.tensorrt)] if job.tensorrt.tf32 else []
    # A precision that fails on the GPU is the user's to change. Passing on the CPU would only hide that.
    may_leave_gpu = job.wanted_device == "auto" and job.precision == "fp32"
    return [*found, Variant(True, exact), *([Variant(False, exact)] if may_leave_gpu else [])]


@dataclass
class _Known:
    prepared: Prepared
    builder: Replica | None  # until the driver has a copy of its artefacts


class Outfitter:
    """Several threads may outfit at once. `hosts` are those of a replica's ranks."""

    def __init__(
        self, order: WorkOrder, files: Sequence[InputFile], depot: Depot, status: Callable[[str], None]
    ) -> None:
        self._order, self._files, self._depot, self._status = order, files, depot, status
        self._known: dict[tuple[str, ...], _Known] = {}
        self._locks: dict[object, threading.Lock] = defaultdict(threading.Lock)

    def draft(self, replica: Replica, hosts: Sequence[Host], variant: Variant) -> Draft:
        self._status("sampling rows and analysing the model")
        self._send([self._order.model, *self._order.binding.files], self._depot, replica, hosts, LEADER)
        draft: Draft = replica.call(LEADER, "draft", self._files, variant).result()
        return draft

    def outfit(self, replica: Replica, hosts: Sequence[Host]) -> Prepared:
        kinds = tuple(host.kind for host in hosts)
        with self._locks[kinds]:
            prepared = self._recall(kinds)
            if prepared is None:
                prepared = self._prepare(replica, hosts)
                self._known[kinds] = _Known(prepared, replica)
                return prepared
        self._send(self._order.binding.files, self._depot, replica, hosts, LEADER)
        for rank, report in enumerate(prepared.loaded):
            self._send(report.artefacts, self._depot, replica, hosts, rank)
        reports = call_all(replica, "load", prepared.draft).result()
        return replace(prepared, notes=(*prepared.notes, *(note for report in reports for note in report.notes)))

    def _send(self, items: Iterable[Item], source: Remote, replica: Replica, hosts: Sequence[Host], rank: int) -> None:
        with self._locks[hosts[rank].node]:  # the workers of a node share its cache
            carry(items, source, _depot_of(replica, rank))

    def _recall(self, kinds: tuple[str, ...]) -> Prepared | None:
        """Artefacts come to the driver only once a second replica needs them."""
        known = self._known.get(kinds)
        if known and known.builder:
            try:
                for rank, report in enumerate(known.prepared.loaded):
                    with self._locks[self._depot]:  # kinds share partitions
                        carry(report.artefacts, _depot_of(known.builder, rank), self._depot)
            except Lost:
                return None
            known.builder = None
        return known.prepared if known else None

    def _build(
        self, replica: Replica, hosts: Sequence[Host], variant: Variant, notes: list[str]
    ) -> tuple[Draft, list[LoadReport]]:
        """Some operators pass TensorRT's parser and fail in its builder. Then the model is partitioned again."""
        while True:
            draft = self.draft(replica, hosts, variant)
            self._status("building engines" if variant.on_gpu else "loading the model")
            for rank, plan in enumerate(draft.plan.ranks):
                self._send([part.graph for part in plan.partitions], _depot_of(replica, LEADER), replica, hosts, rank)
            reports: list[LoadReport] = call_all(replica, "load", draft).result()
            if not (blamed := sorted({node for report in reports for node in report.blamed_nodes})):
                return draft, reports
            notes.append(f"TensorRT cannot build {listing(blamed)}")
            variant = replace(variant, excluded_nodes=(*variant.excluded_nodes, *blamed))

    def _prepare(self, replica: Replica, hosts: Sequence[Host]) -> Prepared:
        job, notes = self._order.job, list[str]()
        for variant in variants(job, self._order.on_gpu):
            draft, reports = self._build(replica, hosts, variant, notes)
            reasons = [*draft.plan.notes, *(note for report in reports for note in report.notes)]
            if variant.on_gpu and not any(report.plan.on_gpu for report in reports):
                if job.wanted_device == "gpu":
                    cause = "; ".join(reasons[-2:]) or "all is excluded"
                    raise Refused(f"no part of the model runs on the GPU: {cause}", ("device",))
                notes.append("no part of the model runs on the GPU")
            self._status("checking against the plain model")
            comparisons = replica.call(LEADER, "check", reports).result()
            if not (missed := [str(comparison) for comparison in comparisons if not comparison.passed]):
                schema = replica.call(LEADER, "trial").result()
                return Prepared(draft, tuple(reports), comparisons, schema, (*notes, *reasons))
            notes.append(f"{job.precision} on {variant} failed the check: {'; '.join(missed)}")
        advice = "raise 'tolerance' if that error will do" + ("" if job.precision == "fp32" else ", or use fp32")
        raise Refused(f"{notes[-1]}; {advice}", ("precision",))


def _depot_of(replica: Replica, rank: int) -> Remote:
    def call(*arguments: Any) -> Any:
        return replica.call(rank, "depot", *arguments).result()

    return call
