"""Times each step of a job on a sample of its rows, one after another, and each partition and operator."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from distinfer.backends.base import OperatorTime
from distinfer.cache import Cache
from distinfer.data.codec import RowDecoder, RowEncoder
from distinfer.data.input_file import InputFile
from distinfer.data.output.writers import open_part
from distinfer.data.reader import Reader
from distinfer.data.shards import Segment
from distinfer.fleet.order import Draft, WorkOrder
from distinfer.program.schedule import Instruction
from distinfer.runtime.batch_scorer import BatchScorer
from distinfer.runtime.batching import cut_batches
from distinfer.runtime.predictor import Predictor
from distinfer.runtime.tally import Clock

_FIRST_ROWS = 64
_SECONDS = 2.0


@dataclass(frozen=True)
class Span:
    kind: str  # step or partition
    name: str
    start: float
    seconds: float


@dataclass
class Recording:
    rows: int = 0
    spans: list[Span] = field(default_factory=list)
    operators: dict[str, list[OperatorTime]] = field(default_factory=dict)  # on one batch, by partition

    @contextmanager
    def span(self, kind: str, name: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.spans.append(Span(kind, name, started, time.perf_counter() - started))


class _Watched:
    """A model that waits for the GPU after each instruction, so that the time falls where it is spent."""

    lanes, clock = 1, Clock()

    def __init__(self, predictor: Predictor, recording: Recording) -> None:
        self._predictor, self.recording, self.times_operators = predictor, recording, False

    def run(self, inputs: Any, outputs: tuple[str, ...] | None = None, plain: bool = False) -> dict[str, Any]:
        with self.recording.span("step", "rescore" if plain else "run"):
            return self._predictor.run(inputs, outputs, plain, watcher=self._watch)

    @contextmanager
    def _watch(self, instruction: Instruction, arrays: Sequence[Any], stream: Any) -> Iterator[None]:
        name = instruction.action
        if (number := instruction.step) is not None:
            name = f"{number} on {self._predictor.plan.partitions[number].backend}"  # type: ignore[assignment]
            if self.times_operators and (loaded := self._predictor.loaded[number]):
                self.recording.operators[name] = loaded.time_operators(arrays, stream)
        with self.recording.span("partition", name):
            yield
            if stream:
                stream.wait()


def record(
    order: WorkOrder,
    files: Sequence[InputFile],
    draft: Draft,
    schema: pa.Schema,
    predictor: Predictor,
    encode: RowEncoder,
    decode: RowDecoder,
) -> Recording:
    """A few rows warm everything up, and tell how many take about two seconds."""
    model = _Watched(predictor, Recording())
    score = BatchScorer(model, draft.rules, order.binding.edits, draft.layouts, draft.safeguards)

    def take(most_rows: int) -> Recording:
        recording = model.recording = Recording()
        segments = (Segment(file, 0, file.rows) for file in files if file.rows)
        windows = Reader(order.binding.schema).windows(segments, min(most_rows, draft.window_rows))
        with Cache().scratch() as folder:
            while recording.rows < most_rows:
                with recording.span("step", "read"):
                    window = next(windows, None)
                if window is None:
                    break
                with recording.span("step", "encode"):
                    rows = encode(window)
                    batches = list(cut_batches(rows, draft.rules))
                with recording.span("step", "batch"):
                    outcomes = [score(rows, index) for index in batches]
                with recording.span("step", "decode"):
                    table = decode(window, rows, outcomes, schema)
                with recording.span("step", "write"), open_part(folder / "part", order.job.output, schema) as write:
                    write(table)
                recording.rows += window.count
                typical[:] = [(rows, batches[len(batches) // 2])] if batches else typical
        return recording

    typical: list[Any] = []
    first = take(_FIRST_ROWS)
    seconds = sum(span.seconds for span in first.spans if span.name in ("encode", "batch"))
    recording = take(max(_FIRST_ROWS, int(first.rows * _SECONDS / seconds)))
    model.recording, model.times_operators = Recording(operators=recording.operators), True
    for rows, index in typical:
        score(rows, index)
    return recording
