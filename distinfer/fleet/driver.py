"""Keeps a replica in each slot, hands out shards, and gives those of a lost replica out again."""

import math
import queue
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Protocol

import pyarrow as pa

from distinfer.data.output.folder import StagedPart
from distinfer.data.shards import Shard
from distinfer.errors import JobFailed, Lost, Refused, TryLater
from distinfer.fleet.futures import in_thread
from distinfer.fleet.launcher import Launcher, Replica, call_all
from distinfer.fleet.micro_batches import LEADER
from distinfer.fleet.order import Host, Prepared, WorkOrder
from distinfer.fleet.outfitter import Outfitter
from distinfer.fleet.placement import Slot
from distinfer.fleet.watch import Deadlines, Watch

_SHARDS_AHEAD = 2  # so that a replica never drains between shards
_MOST_ATTEMPTS = 4
_TICK_SECONDS = 0.5
_PULSES_A_SECOND = 200
_SLOTS_SECONDS = 2.0
_SHRINK_SECONDS = 3.0
_PLACING_SECONDS = 15.0
_OUTFITTING_AT_ONCE = 32


class Ledger(Protocol):
    """Where results go. The driver calls it from one thread."""

    def begin(self, prepared: Prepared) -> pa.Schema:
        """Called for each replica that is ready, before it scores. Returns the schema to write."""

    def commit(self, part: StagedPart) -> None: ...

    def progress(self, rows: int) -> None: ...

    def note(self, *texts: str) -> None: ...


@dataclass(eq=False)
class _Member:
    slot: Slot
    replica: Replica
    launched: float
    watch: Watch | None = None  # None until it is placed
    shards: dict[str, Shard] = field(default_factory=dict)
    rows_committed: int = 0

    @property
    def ready(self) -> bool:
        return self.watch is not None and self.watch.ready


_Handler = Callable[[_Member, Any], None]


class Driver:
    def __init__(self, launcher: Launcher, order: WorkOrder, outfitter: Outfitter, ledger: Ledger) -> None:
        self._launcher, self._order, self._outfitter, self._ledger = launcher, order, outfitter, ledger
        self._deadlines = Deadlines(order.job.parallel.deadline if launcher.can_kill else math.inf)
        self._events: queue.SimpleQueue[tuple[_Member, _Handler, Future[Any]]] = queue.SimpleQueue()
        self._members: dict[Slot, _Member] = {}
        self._outfitting = threading.Semaphore(_OUTFITTING_AT_ONCE)
        self._waiting: deque[Shard] = deque()
        self._attempts: Counter[str | Slot] = Counter()  # by shard, and by slot for replicas that never got ready
        self._unfinished = self._rows_committed = 0
        self._begun = False
        self.most_replicas = self.restarts = 0

    def run(self, shards: Sequence[Shard]) -> None:
        """Returns when every shard is committed."""
        self._waiting.extend(shards)
        self._unfinished = len(shards)
        next_tick = next_slots = self._last_placed = time.monotonic()
        try:
            while self._unfinished:
                if (now := time.monotonic()) >= next_slots:
                    self._fill_slots()
                    next_slots = now + max(_SLOTS_SECONDS, len(self._members) / 100)
                if now >= next_tick:
                    self._tick(now)
                    ranks = len(self._members) * self._order.topology.ranks
                    next_tick = now + max(_TICK_SECONDS, ranks / _PULSES_A_SECOND)
                self._handle_event(max(0.0, next_tick - now))
        finally:
            for member in self._members.values():
                member.replica.kill()

    def _when(self, future: Future[Any], member: _Member, handler: _Handler) -> None:
        future.add_done_callback(lambda done: self._events.put((member, handler, done)))

    def _handle_event(self, timeout: float) -> None:
        try:
            member, handler, future = self._events.get(timeout=timeout)
        except queue.Empty:
            return
        if self._members.get(member.slot) is not member:  # a late word from one that was given up
            return
        if isinstance(error := future.exception(), Lost):
            self._give_up(member, str(error))
        elif isinstance(error, Refused) and self._begun:  # one unsuitable node need not end a running job
            self._ledger.note(f"a replica is left out: {error}")
            self._count_attempt(member.slot, "while starting", str(error))
            self._remove(member)
        else:
            handler(member, future.result())

    def _fill_slots(self) -> None:
        slots, now = {slot: slot for slot in self._launcher.slots()}, time.monotonic()
        for member in [member for member in self._members.values() if member.watch is None]:
            if member.slot not in slots or slots[member.slot].cpus != member.slot.cpus:  # the nodes have changed
                self._remove(member)
            elif now - member.launched > _SHRINK_SECONDS and (smaller := self._launcher.shrunk(member.replica)):
                self._remove(member)
                self._launch(member.slot, smaller, member.launched)
        # One that waits long for a busy node must not keep the last shards from an idle one.
        coming = sum(m.watch is not None or now - m.launched < _PLACING_SECONDS for m in self._members.values())
        for slot in slots:
            wanted = self._order.job.parallel.replicas or self._unfinished
            if slot not in self._members and coming < wanted:
                self._launch(slot, slot, now)
                coming += 1
        self.most_replicas = max(self.most_replicas, coming)

    def _launch(self, slot: Slot, asked: Slot, now: float) -> None:
        member = self._members[slot] = _Member(slot, self._launcher.launch(asked), now)
        self._when(call_all(member.replica, "open", self._order), member, self._on_placed)

    def _on_placed(self, member: _Member, hosts: list[Host]) -> None:
        def outfit() -> Prepared:
            with self._outfitting:
                return self._outfitter.outfit(member.replica, hosts)

        member.watch = Watch(self._deadlines, time.monotonic())
        self._when(in_thread(outfit), member, self._on_outfitted)

    def _on_outfitted(self, member: _Member, prepared: Prepared) -> None:
        schema, self._begun = self._ledger.begin(prepared), True
        self._when(member.replica.call(LEADER, "start", schema), member, self._on_started)

    def _on_started(self, member: _Member, _: None) -> None:
        assert member.watch is not None
        member.watch.ready = True
        self._attempts.pop(member.slot, None)
        self._hand_out(member)

    def _hand_out(self, member: _Member) -> None:
        while self._waiting and (not member.shards or self._may_queue(member)):
            shard = self._waiting.popleft()
            member.shards[shard.key] = shard
            self._when(member.replica.call(LEADER, "score", shard), member, self._on_scored)

    def _may_queue(self, member: _Member) -> bool:
        # A shard that was there when a worker died goes alone, so that another death tells whose fault it is.
        suspects = any(key in self._attempts for key in (*member.shards, self._waiting[0].key))
        # Near the end, a shard in one replica's queue would leave another idle.
        return len(member.shards) < _SHARDS_AHEAD and len(self._waiting) >= len(self._members) and not suspects

    def _on_scored(self, member: _Member, part: StagedPart) -> None:
        shard = member.shards.pop(part.key)
        if part.rows != shard.rows:
            raise JobFailed(f"a part has {part.rows} rows where its shard has {shard.rows}; it was not committed")
        self._ledger.commit(part)
        if part.key in self._attempts:
            self._deadlines.tighten()
        self._unfinished -= 1
        self._rows_committed += part.rows
        member.rows_committed += part.rows
        self._hand_out(member)

    def _tick(self, now: float) -> None:
        watched = [(member, member.watch) for member in self._members.values() if member.watch]
        ahead = sum(max(0, watch.rows_run - member.rows_committed) for member, watch in watched)
        self._ledger.progress(self._rows_committed + ahead)
        self._last_placed = now if watched else self._last_placed
        if now - self._last_placed > (wait := self._order.job.parallel.wait):
            raise TryLater(f"the cluster had no room for a replica in {wait:g} s")
        for member, watch in watched:
            if cause := watch.overdue(now):
                self._give_up(member, cause)
            elif watch.asked == math.inf:
                watch.asked = now
                self._when(call_all(member.replica, "pulse"), member, self._on_pulse)

    def _on_pulse(self, member: _Member, rows_run: list[int]) -> None:
        assert member.watch is not None
        if cause := member.watch.answered(rows_run[LEADER], bool(member.shards), time.monotonic()):
            self._give_up(member, cause)
        elif member.ready:
            # A lost replica's shards wait for this sign of life, since its neighbours may be lost too.
            self._hand_out(member)

    def _give_up(self, member: _Member, cause: str) -> None:
        self.restarts += 1
        for shard in member.shards.values():
            self._count_attempt(shard.key, f"on {_described(shard)}", cause)
        if not member.ready:
            self._count_attempt(member.slot, "while starting", cause)
        self._ledger.note(f"a replica was lost, and its work is given out again: {cause}")
        self._remove(member)
        self._fill_slots()

    def _remove(self, member: _Member) -> None:
        del self._members[member.slot]
        member.replica.kill()
        self._waiting.extendleft(reversed(member.shards.values()))

    def _count_attempt(self, key: str | Slot, when: str, cause: str) -> None:
        self._attempts[key] += 1
        if self._attempts[key] >= _MOST_ATTEMPTS:
            raise JobFailed(f"a worker was lost {_MOST_ATTEMPTS} times {when}; last: {cause}")


def _described(shard: Shard) -> str:
    first = shard.segments[0]
    return f"the {shard.rows:,} rows from row {first.start:,} of {first.file.stamp.path}"
