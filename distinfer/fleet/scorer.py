"""A replica's flow of rows: read and encode, run, then order and write, all at the same time."""

import queue
import secrets
import threading
from collections.abc import Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from distinfer.data.codec import RowDecoder, RowEncoder
from distinfer.data.output.folder import StagedPart
from distinfer.data.output.writers import open_part
from distinfer.data.reader import Reader, Window
from distinfer.data.shards import Shard
from distinfer.fleet.order import Draft, WorkOrder
from distinfer.runtime.batch_scorer import BatchScorer
from distinfer.runtime.batching import cut_batches
from distinfer.runtime.predictor import Model
from distinfer.runtime.rows import Array, Index, RowSet
from distinfer.runtime.scoring import Outcome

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
        self._feeding, self._writing = ThreadPoolExecutor(1, "feed"), ThreadPoolExecutor(1, "write")
        self._lanes = ThreadPoolExecutor(model.lanes, "run")
        self._room = threading.Semaphore(_WINDOWS_IN_FLIGHT)
        self._lock = threading.Lock()
        self._closed = False
        self.rows_run = 0

    def submit(self, shard: Shard) -> Future[StagedPart]:
        channel: _Channel = queue.SimpleQueue()
        with self._lock:
            self._feeding.submit(self._feed, shard, channel)
            return self._writing.submit(self._write, shard, channel)

    def close(self) -> None:
        self._closed = True
        self._room.release(_WINDOWS_IN_FLIGHT)
        self._lanes.shutdown(cancel_futures=True)
        self._feeding.shutdown()
        self._writing.shutdown()

    def _feed(self, shard: Shard, channel: _Channel) -> None:
        try:
            for window in self._reader.windows(shard.segments, self._draft.window_rows):
                if not self._closed:
                    self._room.acquire()
                if self._closed:
                    raise CancelledError
                rows = self._encode(window)
                self._count(len(rows.errors))
                batches = [
                    self._lanes.submit(self._score, rows, index) for index in cut_batches(rows, self._draft.rules)
                ]
                channel.put(_Running(window, rows, batches))
            channel.put(None)
        except BaseException as error:
            channel.put(error)

    def _score(self, rows: RowSet, index: Index) -> Outcome[dict[str, Array]]:
        outcome = self._run(rows, index)
        self._count(len(index))
        return outcome

    def _count(self, rows: int) -> None:
        with self._lock:
            self.rows_run += rows

    def _write(self, shard: Shard, channel: _Channel) -> StagedPart:
        assert self._order.storage.staging is not None
        name = f"{shard.key}-{secrets.token_hex(4)}.tmp"
        written = failed = truncated = 0
        reason = None
        with open_part(Path(self._order.storage.staging, name), self._order.job.output, self._schema) as write:
            for running in _received(channel):
                rows, outcomes = running.rows, [batch.result() for batch in running.batches]
                table = self._decode(running.window, rows, outcomes, self._schema)
                write(table)
                self._room.release()
                written, failed, truncated = written + len(table), failed + len(rows.errors), truncated + rows.truncated
                reason = reason or (rows.errors[min(rows.errors)] if rows.errors else None)
        return StagedPart(shard.key, name, written, failed, truncated, reason, self._run.take_tally())


def _received(channel: _Channel) -> Iterator[_Running]:
    while (item := channel.get()) is not None:
        if isinstance(item, BaseException):
            raise item
        yield item
