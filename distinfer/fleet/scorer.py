"""A replica's flow of rows: read and encode, run, then order and write, all at the same time."""

import os
import queue
import secrets
import socket
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError, Future
from dataclasses import dataclass, replace
from functools import partial

import pyarrow as pa

from distinfer.data.codec import RowDecoder, RowEncoder
from distinfer.data.output.folder import StagedPart, storage_faults
from distinfer.data.output.parts import failed_rows, merge, runs
from distinfer.data.output.writers import open_part
from distinfer.data.reader import Reader, Window
from distinfer.data.screening import encode_screened
from distinfer.data.shards import Shard
from distinfer.fleet.futures import Threads
from distinfer.fleet.order import Draft, WorkOrder
from distinfer.fleet.reach import fetch_images
from distinfer.runtime.batch_scorer import BatchScorer
from distinfer.runtime.batching import cut_batches
from distinfer.runtime.predictor import Model
from distinfer.runtime.rows import Array, Index, RowSet
from distinfer.runtime.scoring import Outcome
from distinfer.runtime.tally import Tally

_WINDOWS_IN_FLIGHT = 3  # one for each step


@dataclass(frozen=True)
class _Running:
    window: Window
    rows: RowSet
    batches: list[Future[Outcome[dict[str, Array]]]]


_Channel = queue.SimpleQueue[_Running | BaseException | None]


class Scorer:
    """Shards pass through in the order in which they are submitted. After an error it takes no more."""

    def __init__(
        self,
        order: WorkOrder,
        draft: Draft,
        schema: pa.Schema,
        model: Model,
        encode: RowEncoder,
        decode: RowDecoder,
    ) -> None:
        self._order, self._draft, self._schema = order, draft, schema
        self._encode, self._decode = encode, decode
        self._run = BatchScorer(model, draft.rules, order.binding.edits, draft.layouts, draft.safeguards, True)
        self._reader = Reader(order.binding.schema)
        self._feeding, self._writing = Threads(1, "feed"), Threads(1, "write")
        self._lanes = Threads(model.lanes, "run")
        self._room = threading.Semaphore(_WINDOWS_IN_FLIGHT)
        self._lock = threading.Lock()
        self._closed = False
        self._store = order.storage.output
        self._clock, self._lane_count = model.clock, model.lanes
        self._name = f"{socket.gethostname()}, process {os.getpid()}"
        self._clock.take()  # what came before is the start
        self.rows_run = 0

    def submit(self, shard: Shard) -> Future[StagedPart]:
        channel: _Channel = queue.SimpleQueue()
        with self._lock:
            retried = self._feeding.submit(self._failed_rows, shard)
            self._feeding.submit(self._feed, shard, retried, channel)
            return self._writing.submit(self._stage, shard, retried, channel)

    def read_ahead(self, shard: Shard) -> None:
        """Does all reading for `rehearse`, so that a storage that hangs is not taken for a row that does."""
        self._rehearsal = shard, list(self._reader.windows(shard.segments, self._draft.window_rows))
        for window in self._rehearsal[1]:
            fetch_images(self._order.job, window)

    def rehearse(self) -> None:
        """Scores those rows and writes nothing. No shard may be under way."""
        shard, windows = self._rehearsal
        for running in (self._launch(shard, window) for window in windows):
            self._decoded(running)

    def close(self) -> None:
        self._closed = True
        self._room.release(_WINDOWS_IN_FLIGHT)
        for threads in (steps := (self._writing, self._lanes)):
            threads.close()
        # Last, since a part that is being written ends only on its word.
        self._feeding.submit(self._feeding.close)
        for threads in (*steps, self._feeding):
            threads.join()

    def _failed_rows(self, shard: Shard) -> list[int] | None:
        if shard.earlier is None:
            return None
        with storage_faults(self._store, f"read {shard.earlier}"):
            return failed_rows(self._store, shard.earlier)

    def _feed(self, shard: Shard, retried: Future[list[int] | None], channel: _Channel) -> None:
        try:
            segments = shard.segments if (places := retried.result()) is None else shard.within(runs(places))
            for window in iter(partial(self._read, self._reader.windows(segments, self._draft.window_rows)), None):
                if not self._closed:
                    self._room.acquire()
                if self._closed:
                    raise CancelledError
                channel.put(self._launch(shard, window))
            channel.put(None)
        except BaseException as error:
            channel.put(error)

    def _read(self, windows: Iterator[Window]) -> Window | None:
        with self._clock("read"):
            return next(windows, None)

    def _launch(self, shard: Shard, window: Window) -> _Running:
        with self._clock("encode"):
            rows = encode_screened(self._encode, window, dict(shard.condemned).get if shard.condemned else None)
        self._count(sum(row < window.count for row in rows.errors))
        batches = [
            self._lanes.submit(self._score, rows, index, window.count) for index in cut_batches(rows, self._draft.rules)
        ]
        return _Running(window, rows, batches)

    def _score(self, rows: RowSet, index: Index, count: int) -> Outcome[dict[str, Array]]:
        with self._clock("run", self._lane_count):
            outcome = self._run(rows, index)
        self._count(int((index < count).sum()))  # further entries are chunks
        return outcome

    def _count(self, rows: int) -> None:
        with self._lock:
            self.rows_run += rows

    def _decoded(self, running: _Running) -> pa.Table:
        outcomes = [batch.result() for batch in running.batches]
        with self._clock("decode"):
            return self._decode(running.window, running.rows, outcomes, self._schema)

    def _stage(self, shard: Shard, retried: Future[list[int] | None], channel: _Channel) -> StagedPart:
        with storage_faults(self._store, f"write in {self._order.storage.staging} from {socket.gethostname()}"):
            part = self._write(shard, channel)
            return self._merged(part, shard.earlier, retried.result() or []) if shard.earlier else part

    def _merged(self, patch: StagedPart, earlier: str, places: Sequence[int]) -> StagedPart:
        name, output = f"merged-{patch.name}", self._order.job.output
        rows = merge(self._store, earlier, self._staged(patch.name), places, self._staged(name), output)
        self._store.remove(self._staged(patch.name))
        return replace(patch, name=name, rows=rows, retried=patch.rows)

    def _staged(self, name: str) -> str:
        return f"{self._order.storage.staging}/{name}"

    def _write(self, shard: Shard, channel: _Channel) -> StagedPart:
        name = f"{shard.key}-{secrets.token_hex(4)}.tmp"
        written = failed = truncated = 0
        reason, tally = None, Tally()
        with open_part(self._staged(name), self._order.job.output, self._schema, self._store) as write:
            for running in _received(channel):
                rows, table = running.rows, self._decoded(running)
                with self._clock("write"):
                    write(table)
                tally.add_failures(rows.errors[row] for row in sorted(rows.errors))
                self._room.release()
                written, failed, truncated = written + len(table), failed + len(rows.errors), truncated + rows.truncated
                reason = reason or (rows.errors[min(rows.errors)] if rows.errors else None)
            closing = time.perf_counter()
        self._clock.add("write", time.perf_counter() - closing)
        tally.seconds[self._name] = self._clock.take()
        tally.add(self._run.take_tally())
        return StagedPart(shard.key, name, written, failed, truncated, reason, tally)


def _received(channel: _Channel) -> Iterator[_Running]:
    while (item := channel.get()) is not None:
        if isinstance(item, BaseException):
            raise item
        yield item
