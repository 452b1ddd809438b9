"""Keeps a replica in each slot, hands out shards, and gives those of a lost replica out again."""

import queue
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import pyarrow as pa

from distinfer.data.output.folder import StagedPart
from distinfer.data.shards import Shard
from distinfer.errors import JobFailed, TryLater
from distinfer.fleet.futures import in_thread
from distinfer.fleet.launcher import Launcher, Lost, Replica
from distinfer.fleet.order import Host, Prepared, WorkOrder
from distinfer.fleet.outfitter import Outfitter

_SHARDS_AHEAD = 2  # so that a replica reads the next while it scores one
_MOST_ATTEMPTS = 4
_TICK_SECONDS = 0.5
_SLOTS_SECONDS = 5.0
_OUTFITTING_AT_ONCE = 32
NODE_WAIT_SECONDS = 600.0


class Ledger(Protocol):
    """Where results go. The driver calls it from one thread."""

    def begin(self, prepared: Prepared) -> pa.Schema:
        """Called for each replica that is ready, before it scores. Returns the schema to write."""

    def commit(self, part: StagedPart) -> None: ...

    def progress(self, rows: int) -> None: ...


@dataclass(eq=False)
class _Member:
    slot: Hashable
    replica: Replica
    placed: bool = False
    ready: bool = False
    shards: dict[str, Shard] = field(default_factory=dict)
    rows_committed: int = 0
    rows_run: int = 0
    pulsing: bool = False


class Driver:
    def __init__(self, launcher: Launcher, order: WorkOrder, outfitter: Outfitter, ledger: Ledger) -> None:
        self._launcher, self._order, self._outfitter, self._ledger = launcher, order, outfitter, ledger
        self._events: queue.SimpleQueue[tuple[_Member, Callable[[Any], None], Future[Any]]] = queue.SimpleQueue()
        self._members: dict[Hashable, _Member] = {}
        self._outfitting = threading.Semaphore(_OUTFITTING_AT_ONCE)
        self._waiting: deque[Shard] = deque()
        self._attempts: Counter[Hashable] = Counter()  # by shard, and by slot for replicas that never got ready
        self._rows_committed = 0
        self.most_replicas = 0
        self.restarts = 0

    def run(self, shards: Sequence[Shard]) -> None:
        """Returns when every shard is committed."""
        self._waiting.extend(shards)
        self._unfinished = len(shards)
        next_tick = next_slots = last_placed = time.monotonic()
        try:
            while self._unfinished:
                if (now := time.monotonic()) >= next_slots:
                    self._fill_slots()
                    next_slots = now + _SLOTS_SECONDS
                if now >= next_tick:
                    self._tick()
                    next_tick = now + max(_TICK_SECONDS, len(self._members) / 200)
                    if any(member.placed for member in self._members.values()):
                        last_placed = now
                    elif now - last_placed > NODE_WAIT_SECONDS:
                        raise TryLater(f"the cluster had no room for a replica in {NODE_WAIT_SECONDS:.0f} s")
                self._handle_event(max(0.0, next_tick - now))
        finally:
            for member in self._members.values():
                member.replica.kill()

    def _handle_event(self, timeout: float) -> None:
        try:
            member, handler, future = self._events.get(timeout=timeout)
        except queue.Empty:
            return
        if self._members.get(member.slot) is member:  # else a late word from one that was given up
            try:
                handler(future.result())
            except Lost as lost:
                self._give_up(member, str(lost))

    def _when(self, future: Future[Any], member: _Member, handler: Callable[[_Member, Any], None]) -> None:
        future.add_done_callback(lambda done: self._events.put((member, partial(handler, member), done)))

    def _fill_slots(self) -> None:
        for slot in self._launcher.slots():
            needed = self._order.job.parallel.replicas or self._unfinished
            if slot not in self._members and len(self._members) < needed:
                member = self._members[slot] = _Member(slot, self._launcher.launch(slot))
                self._when(member.replica.call("open", self._order), member, self._on_placed)
        self.most_replicas = max(self.most_replicas, len(self._members))

    def _on_placed(self, member: _Member, host: Host) -> None:
        def outfit() -> Prepared:
            with self._outfitting:
                return self._outfitter.outfit(member.replica, host)

        member.placed = True
        self._when(in_thread(outfit), member, self._on_outfitted)

    def _on_outfitted(self, member: _Member, prepared: Prepared) -> None:
        self._when(member.replica.call("start", self._ledger.begin(prepared)), member, self._on_started)

    def _on_started(self, member: _Member, _: None) -> None:
        member.ready = True
        self._attempts.pop(member.slot, None)
        self._hand_out(member)

    def _hand_out(self, member: _Member) -> None:
        while self._waiting and (not member.shards or self._may_queue(member)):
            shard = self._waiting.popleft()
            member.shards[shard.key] = shard
            self._when(member.replica.call("score", shard), member, self._on_scored)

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
        self._unfinished -= 1
        self._rows_committed += part.rows
        member.rows_committed += part.rows
        self._hand_out(member)

    def _tick(self) -> None:
        ahead = sum(max(0, member.rows_run - member.rows_committed) for member in self._members.values())
        self._ledger.progress(self._rows_committed + ahead)
        for member in self._members.values():
            if member.ready and not member.pulsing:
                member.pulsing = True
                self._when(member.replica.call("pulse"), member, self._on_pulse)

    def _on_pulse(self, member: _Member, rows_run: int) -> None:
        member.pulsing, member.rows_run = False, rows_run

    def _give_up(self, member: _Member, cause: str) -> None:
        del self._members[member.slot]
        member.replica.kill()
        self.restarts += 1
        for shard in reversed(member.shards.values()):
            self._waiting.appendleft(shard)
            self._count_attempt(shard.key, f"on {_described(shard)}", cause)
        if not member.ready:
            self._count_attempt(member.slot, "while starting", cause)
        self._fill_slots()
        for other in self._members.values():
            if other.ready:
                self._hand_out(other)

    def _count_attempt(self, key: Hashable, when: str, cause: str) -> None:
        self._attempts[key] += 1
        if self._attempts[key] >= _MOST_ATTEMPTS:
            raise JobFailed(f"a worker was lost {_MOST_ATTEMPTS} times {when}; last: {cause}")


def _described(shard: Shard) -> str:
    first = shard.segments[0]
    return f"the {shard.rows:,} rows from row {first.start:,} of {first.file.stamp.path}"
