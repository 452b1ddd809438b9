"""Keeps a replica in each slot, hands out shards, and gives those of a lost replica out again."""

import math
import queue
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import pyarrow as pa

from distinfer.data.output.folder import StagedPart
from distinfer.data.shards import Shard
from distinfer.errors import JobFailed, Lost, Refused, TryLater
from distinfer.fleet.docket import MOST_LOSSES, Docket
from distinfer.fleet.futures import in_thread
from distinfer.fleet.launcher import Launcher, NodeLost, Replica, call_all
from distinfer.fleet.micro_batches import LEADER
from distinfer.fleet.order import Host, Prepared, WorkOrder
from distinfer.fleet.outfitter import Outfitter
from distinfer.fleet.placement import Slot
from distinfer.fleet.wary import MOST_SETBACKS
from distinfer.fleet.watch import Deadlines, Watch

_SHARDS_AHEAD = 2  # so that a replica never drains between shards
_TICK_SECONDS = 0.5
_PULSES_A_SECOND = 200
_SLOTS_SECONDS = 2.0
_SHRINK_SECONDS = 3.0
_PLACING_SECONDS = 15.0
_OUTFITTING_AT_ONCE = 32
_PUBLISHING_AT_ONCE = 64


class Ledger(Protocol):
    """Where results go. The driver calls all but `publish` from one thread."""

    may_fail: int  # how many more rows, at most

    def begin(self, prepared: Prepared) -> pa.Schema:
        """Called for each replica that is ready, before it scores. Returns the schema to write."""

    def publish(self, part: StagedPart) -> bool:
        """False for a late twin of a part that is in already."""

    def count(self, part: StagedPart) -> None:
        """Called once it is published."""

    def progress(self, ahead: int) -> None:
        """`ahead` rows have been run and are not yet counted."""

    def note(self, *texts: str) -> None: ...


@dataclass(eq=False)
class _Member:
    slot: Slot
    replica: Replica
    launched: float
    watch: Watch | None = None  # None until it is placed
    shards: dict[str, Shard] = field(default_factory=dict)
    publishing: int = 0
    rows_settled: int = 0  # of those that it has run: counted, or only tried
    rehearsing: Shard | None = None  # rows that it has read, so that only they can take it down now

    @property
    def ready(self) -> bool:
        return self.watch is not None and self.watch.ready


_Handler = Callable[[_Member, Any], None]


class Driver:
    def __init__(self, launcher: Launcher, order: WorkOrder, outfitter: Outfitter, ledger: Ledger) -> None:
        self._launcher, self._order, self._outfitter, self._ledger = launcher, order, outfitter, ledger
        self._deadlines = Deadlines(order.job.parallel.deadline)
        self._events: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._members: dict[Slot, _Member] = {}
        self._outfitting = threading.Semaphore(_OUTFITTING_AT_ONCE)
        self._publishers = ThreadPoolExecutor(_PUBLISHING_AT_ONCE, "publish")
        self._false_starts: Counter[Slot] = Counter()
        self._unfinished = self._setbacks = 0
        self._begun = False
        self.most_replicas = self.restarts = 0

    def run(self, shards: Sequence[Shard]) -> None:
        """Returns when every shard is committed."""
        self._docket = Docket(shards, self._deadlines, self._ledger.may_fail)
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
            self._publishers.shutdown(cancel_futures=True)

    def _when(self, future: Future[Any], member: _Member, handler: _Handler) -> None:
        future.add_done_callback(lambda done: self._events.put(partial(self._on_answer, member, handler, done)))

    def _handle_event(self, timeout: float) -> None:
        try:
            event = self._events.get(timeout=timeout)
        except queue.Empty:
            return
        event()

    def _on_answer(self, member: _Member, handler: _Handler, future: Future[Any]) -> None:
        if self._members.get(member.slot) is not member:  # a late word from one that was given up
            return
        if isinstance(error := future.exception(), Lost):
            self._give_up(member, str(error), may_be_a_row=not isinstance(error, NodeLost))
        elif isinstance(error, Refused) and self._begun:  # one unsuitable node need not end a running job
            self._ledger.note(f"a replica is left out: {error}")
            self._count_false_start(member.slot, str(error))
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
        self._when(call_all(member.replica, "open", self._order, self._setbacks), member, self._on_placed)

    def _on_placed(self, member: _Member, hosts: list[Host]) -> None:
        def outfit() -> Prepared:
            with self._outfitting:
                return self._outfitter.outfit(member.replica, hosts)

        member.watch = Watch(self._deadlines, time.monotonic())
        self._when(in_thread(outfit), member, self._on_outfitted)

    def _on_outfitted(self, member: _Member, prepared: Prepared) -> None:
        schema, self._begun = self._ledger.begin(prepared), True
        self._when(member.replica.call(LEADER, "start", schema), member, self._on_started)

    def _on_started(self, member: _Member, longest_step: float) -> None:
        assert member.watch is not None
        self._deadlines.allow_for(longest_step)  # or a slow step would look stuck before its first rows are through
        member.watch.ready = True
        self._false_starts.pop(member.slot, None)
        self._hand_out(member)

    def _hand_out(self, member: _Member) -> None:
        while self._docket.waiting and self._has_room(member):
            self._assign(member, self._docket.waiting.popleft())

    def _has_room(self, member: _Member) -> bool:
        if not (held := len(member.shards) + member.publishing):
            return True
        # A shard that was there when a worker died goes alone, so that another death tells whose fault it is.
        suspects = any(map(self._docket.is_suspect, (*member.shards, self._docket.waiting[0].key)))
        # Near the end, a shard in one replica's queue would leave another idle.
        return held < _SHARDS_AHEAD and len(self._docket.waiting) >= len(self._members) and not suspects

    def _assign(self, member: _Member, shard: Shard) -> None:
        member.shards[shard.key] = shard
        if trial := self._docket.trial(shard.key):
            self._when(member.replica.call(LEADER, "read_ahead", trial), member, partial(self._on_read, trial))
        else:
            self._when(member.replica.call(LEADER, "score", shard), member, self._on_scored)

    def _on_read(self, trial: Shard, member: _Member, _: None) -> None:
        member.rehearsing = trial
        self._when(member.replica.call(LEADER, "rehearse"), member, self._on_rehearsed)

    def _on_rehearsed(self, member: _Member, _: None) -> None:
        assert member.rehearsing is not None
        member.rows_settled += member.rehearsing.rows
        member.rehearsing, (shard,) = None, member.shards.values()
        self._assign(member, self._docket.tried(shard, None))

    def _on_scored(self, member: _Member, part: StagedPart) -> None:
        shard = member.shards.pop(part.key)
        if part.rows != shard.rows:
            raise JobFailed(f"a part has {part.rows} rows where its shard has {shard.rows}; it was not committed")
        self._docket.passed(shard)
        member.publishing += 1
        if self._order.storage.output.is_remote:  # where a copy can take seconds
            publishing = self._publishers.submit(self._ledger.publish, part)
            publishing.add_done_callback(lambda done: self._events.put(partial(self._count, member, part, done.result)))
        else:
            self._count(member, part, partial(self._ledger.publish, part))

    def _count(self, member: _Member, part: StagedPart, is_new: Callable[[], bool]) -> None:
        if is_new():
            self._ledger.count(part)
        self._unfinished -= 1
        member.publishing -= 1
        member.rows_settled += part.scored
        if self._members.get(member.slot) is member:
            self._hand_out(member)

    def _tick(self, now: float) -> None:
        watched = [(member, member.watch) for member in self._members.values() if member.watch]
        self._ledger.progress(sum(max(0, watch.rows_run - member.rows_settled) for member, watch in watched))
        self._last_placed = now if watched else self._last_placed
        if now - self._last_placed > (wait := self._order.job.parallel.wait):
            raise TryLater(f"the cluster had no room for a replica in {wait:g} s")
        for member, watch in watched:
            if self._members.get(member.slot) is not member:  # it went with another
                continue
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

    def _give_up(self, member: _Member, cause: str, may_be_a_row: bool = True) -> None:
        self.restarts += 1
        for key, shard in member.shards.items():
            if member.rehearsing and may_be_a_row:
                member.shards[key] = self._docket.tried(shard, cause)
            else:
                self._docket.lost(shard, cause, may_be_a_row)
        self._remove(member)
        if may_be_a_row and not self._begun:
            self._count_setback(cause)
        elif not member.ready:
            self._count_false_start(member.slot, cause)
        self._ledger.note(f"a replica was lost, and its work is given out again: {cause}")
        self._fill_slots()

    def _remove(self, member: _Member) -> None:
        del self._members[member.slot]
        member.replica.kill()
        self._docket.waiting.extendleft(reversed(member.shards.values()))

    def _count_setback(self, cause: str) -> None:
        """A row of the sample may be to blame, so the next workers draw it from fewer rows."""
        self._setbacks += 1
        if self._setbacks >= MOST_SETBACKS:
            raise JobFailed(f"a worker was lost {MOST_SETBACKS} times while starting; last: {cause}")
        for waiting in list(self._members.values()) if self._setbacks > 1 else ():  # each would meet the same row
            self._remove(waiting)

    def _count_false_start(self, slot: Slot, cause: str) -> None:
        self._false_starts[slot] += 1
        if self._false_starts[slot] >= MOST_LOSSES:
            raise JobFailed(f"a worker was lost {MOST_LOSSES} times while starting; last: {cause}")
