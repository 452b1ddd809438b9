"""Gets replicas ready to score. The first of each kind drafts, builds and checks; the others get its artefacts."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

from distinfer.data.dataset import InputFile
from distinfer.errors import Lost, Refused, listing
from distinfer.fleet.candidates import Candidate, candidates
from distinfer.fleet.chooser import choose
from distinfer.fleet.depot import Depot, Item, Remote, carry
from distinfer.fleet.launcher import Replica, call_all
from distinfer.fleet.micro_batches import LEADER
from distinfer.fleet.order import Draft, Host, Kept, LoadReport, Prepared, Verdict, WorkOrder
from distinfer.runtime.variant import Variant


@dataclass
class _Known:
    prepared: Prepared
    builder: Replica | None  # until the driver has a copy of its artefacts


class Outfitter:
    """Several threads may outfit at once. `hosts` are those of a replica's ranks."""

    def __init__(
        self,
        order: WorkOrder,
        files: Sequence[InputFile],
        depot: Depot,
        status: Callable[[str], None],
        kept: Kept | None = None,
    ) -> None:
        self._order, self._files, self._depot, self._status = order, files, depot, status
        self._kept, self._extensions = kept, [step.files for step in order.extensions.values()]
        self._known: dict[tuple[Host, ...], _Known] = {}
        self._locks: dict[object, threading.Lock] = defaultdict(threading.Lock)

    def offer(self, replica: Replica, hosts: Sequence[Host]) -> list[Candidate]:
        """Also gives the leader the files that it needs to draft them."""
        self._send([self._order.model, *self._order.files], self._depot, replica, hosts, LEADER)
        return candidates(self._order.job, hosts[0], self._order.on_gpu, self._kept)

    def draft(self, replica: Replica, variant: Variant) -> Draft:
        self._status("sampling rows and analysing the model")
        draft: Draft = replica.call(LEADER, "draft", self._files, variant).result()
        return draft

    def outfit(self, replica: Replica, hosts: Sequence[Host]) -> Prepared:
        kinds = tuple(replace(host, node="") for host in hosts)
        with self._locks[kinds]:
            prepared = self._recall(kinds)
            if prepared is None:
                # Until a precision is chosen, other kinds wait for it.
                with self._locks[Kept] if self._order.job.precision != "fp32" else nullcontext():
                    prepared = self._prepare(replica, hosts)
                self._known[kinds] = _Known(prepared, replica)
                return prepared
        self._send(self._order.files, self._depot, replica, hosts, LEADER)
        for rank, report in enumerate(prepared.loaded):
            self._send([*report.artefacts, *self._extensions], self._depot, replica, hosts, rank)
        reports = call_all(replica, "load", prepared.draft).result()
        return replace(prepared, notes=(*prepared.notes, *(note for report in reports for note in report.notes)))

    def _send(self, items: Iterable[Item], source: Remote, replica: Replica, hosts: Sequence[Host], rank: int) -> None:
        with self._locks[hosts[rank].node]:  # the workers of a node share its cache
            carry(items, source, _depot_of(replica, rank))

    def _recall(self, kinds: tuple[Host, ...]) -> Prepared | None:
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
            draft = self.draft(replica, variant)
            self._status("building engines" if variant.on_gpu else "loading the model")
            for rank, plan in enumerate(draft.plan.ranks):
                self._send(self._extensions, self._depot, replica, hosts, rank)
                self._send(
                    [e for part in plan.partitions for e in part.entries],
                    _depot_of(replica, LEADER),
                    replica,
                    hosts,
                    rank,
                )
            reports: list[LoadReport] = call_all(replica, "load", draft).result()
            if not (blamed := sorted({node for report in reports for node in report.blamed_nodes})):
                return draft, reports
            notes.append(f"TensorRT cannot build {listing(blamed)}")
            variant = replace(variant, excluded_nodes=(*variant.excluded_nodes, *blamed))

    def _prepare(self, replica: Replica, hosts: Sequence[Host]) -> Prepared:
        job = self._order.job
        built: dict[str, tuple[Draft, list[LoadReport], list[str]]] = {}  # the one that the replica has loaded

        def load(variant: Variant) -> tuple[Draft, list[LoadReport], list[str]]:
            if str(variant) not in built:
                built.clear()
                notes: list[str] = []
                draft, reports = self._build(replica, hosts, variant, notes)
                notes += [*draft.plan.notes, *(note for report in reports for note in report.notes)]
                if variant.on_gpu and not any(report.plan.on_gpu for report in reports):
                    cause = "; ".join(notes[-2:]) or "all is excluded"
                    raise Refused(f"no part of the model runs on the GPU: {cause}", ("device",))
                built[str(variant)] = draft, reports, notes
            return built[str(variant)]

        def judge(variant: Variant) -> Verdict:
            verdict: Verdict | None = replica.call(LEADER, "recall", self._files, variant).result()
            if verdict is None:
                _, reports, _ = load(variant)
                self._status(f"checking {variant} against the plain model")
                verdict = replica.call(LEADER, "judge", variant, reports).result()
            assert verdict is not None
            return verdict

        choice = choose(job, sum(file.rows for file in self._files), self.offer(replica, hosts), judge)
        draft, reports, notes = load(choice.variant)
        if self._kept and self._kept.precision != choice.variant.precision:
            notes.append(f"the job began in {self._kept.precision}, which is not to be had here, and goes on in fp32")
        draft, schema, more = replica.call(LEADER, "settle", reports, choice.verdict).result()
        notes = [*choice.notes, *notes, *more]
        prepared = Prepared(draft, tuple(reports), choice.verdict.comparisons, schema, choice.tried, tuple(notes))
        self._kept = self._kept or prepared.kept
        return prepared


def _depot_of(replica: Replica, rank: int) -> Remote:
    def call(*arguments: Any) -> Any:
        return replica.call(rank, "depot", *arguments).result()

    return call
