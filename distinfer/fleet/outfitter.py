"""Gets replicas ready to score. The first of each kind drafts, builds and checks; the others get its artefacts."""

import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from distinfer.data.dataset import InputFile
from distinfer.errors import Refused, listing
from distinfer.fleet.depot import Depot, Item, Remote, carry
from distinfer.fleet.launcher import Lost, Replica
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
    holder: Remote  # the depot that has its artefacts


class Outfitter:
    """Several threads may outfit at once."""

    def __init__(
        self, order: WorkOrder, files: Sequence[InputFile], depot: Depot, status: Callable[[str], None]
    ) -> None:
        self._order, self._files, self._depot, self._status = order, files, depot, status
        self._known: dict[str, _Known] = {}
        self._locks: dict[tuple[str, str], threading.Lock] = defaultdict(threading.Lock)

    def draft(self, replica: Replica, host: Host, variant: Variant) -> Draft:
        self._status("sampling rows and analysing the model")
        self._send([self._order.model, *self._order.binding.files], replica, host)
        draft: Draft = replica.call("draft", self._files, variant).result()
        return draft

    def outfit(self, replica: Replica, host: Host) -> Prepared:
        with self._locks["kind", host.kind]:
            prepared = self._recall(host.kind)
            if prepared is None:
                prepared = self._prepare(replica, host)
                self._known[host.kind] = _Known(prepared, _depot_of(replica))
                return prepared
        self._send([*self._order.binding.files, *_artefacts(prepared)], replica, host)
        replica.call("load", prepared.draft).result()
        return prepared

    def _send(self, items: list[Item], replica: Replica, host: Host) -> None:
        with self._locks["node", host.node]:  # the workers of a node share its cache
            carry(items, self._depot, _depot_of(replica))

    def _recall(self, kind: str) -> Prepared | None:
        """Artefacts come to the driver only once a second replica needs them."""
        if known := self._known.get(kind):
            try:
                carry(_artefacts(known.prepared), known.holder, self._depot)
            except Lost:
                return None
            known.holder = self._depot
            return known.prepared
        return None

    def _build(self, replica: Replica, host: Host, variant: Variant, notes: list[str]) -> tuple[Draft, LoadReport]:
        """Some operators pass TensorRT's parser and fail in its builder. Then the model is partitioned again."""
        while True:
            draft = self.draft(replica, host, variant)
            self._status("building engines" if variant.on_gpu else "loading the model")
            report: LoadReport = replica.call("load", draft).result()
            if not report.blamed_nodes:
                return draft, report
            notes.append(f"TensorRT cannot build {listing(report.blamed_nodes)}")
            variant = replace(variant, excluded_nodes=variant.excluded_nodes + report.blamed_nodes)

    def _prepare(self, replica: Replica, host: Host) -> Prepared:
        job, notes = self._order.job, list[str]()
        for variant in variants(job, self._order.on_gpu):
            draft, report = self._build(replica, host, variant, notes)
            reasons = [*draft.plan.notes, *report.notes]
            if variant.on_gpu and not report.plan.on_gpu:
                if job.wanted_device == "gpu":
                    raise Refused(
                        f"no part of the model runs on the GPU: {'; '.join(reasons[-2:]) or 'all is excluded'}",
                        ("device",),
                    )
                notes.append("no part of the model runs on the GPU")
            self._status("checking against the plain model")
            comparisons = replica.call("check", [report]).result()
            if not (missed := [str(comparison) for comparison in comparisons if not comparison.passed]):
                return Prepared(draft, (report,), comparisons, replica.call("trial").result(), (*notes, *reasons))
            notes.append(f"{job.precision} on {variant} failed the check: {'; '.join(missed)}")
        advice = "raise 'tolerance' if that error will do" + ("" if job.precision == "fp32" else ", or use fp32")
        raise Refused(f"{notes[-1]}; {advice}", ("precision",))


def _artefacts(prepared: Prepared) -> list[Item]:
    return [key for report in prepared.loaded for key in report.artefacts]


def _depot_of(replica: Replica) -> Remote:
    def call(*arguments: Any) -> Any:
        return replica.call("depot", *arguments).result()

    return call
