"""The work that one worker does for all of its kind: sample the rows, draft a plan, and check it."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import TypeVar

import pyarrow as pa
from pydantic import TypeAdapter, ValidationError

from distinfer.analysis.job_steps import add_job_steps
from distinfer.analysis.passes import Analysis
from distinfer.analysis.simplify import remove_unused
from distinfer.cache import digest
from distinfer.data.binding import ERROR_COLUMN, MOST_DEFAULT_ROW_BYTES
from distinfer.data.codec import RowDecoder, RowEncoder
from distinfer.data.dataset import InputFile
from distinfer.data.output.writers import open_part
from distinfer.data.sampling import draw_sample
from distinfer.errors import Refused, RowFault, byte_size, one_line
from distinfer.fleet.order import Draft, LoadReport, Variant, WorkOrder
from distinfer.job.schema import FP32_TOLERANCE, LOW_PRECISION_TOLERANCE
from distinfer.models.locate import load_programs
from distinfer.program.graph import Program
from distinfer.runtime import sizing
from distinfer.runtime.batching import cut_batches
from distinfer.runtime.check import Comparison, compare
from distinfer.runtime.machine import Machine
from distinfer.runtime.reference import Reference, split_rows
from distinfer.runtime.rows import RowSet
from distinfer.runtime.scoring import Run, isolate, run_batch

T = TypeVar("T")
_USABLE_MEMORY = 0.9
_PYTHON_WINDOW_ROWS = 4096  # a step may be slow, and shows no progress inside a window
_TRIAL_ROWS = 4
_TRIAL_ROWS_FOR_PYTHON = 64  # the step's own results decide the column's type


class Examiner:
    """Drafts and verdicts are cached, so a job that has run before scores no reference."""

    def __init__(self, order: WorkOrder, machine: Machine, encode: RowEncoder, files: Sequence[InputFile]) -> None:
        self._order, self._machine, self._binding = order, machine, order.binding
        self._encode = encode
        may_fail = order.job.max_failed.allowed(sum(file.rows for file in files))
        self._drawn = draw_sample(order.binding, files, encode, may_fail)

    @functools.cached_property
    def _programs(self) -> tuple[Program, list[Program]]:
        return load_programs(self._order.model.require(self._machine.cache), self._order.topology)

    @property
    def _memory(self) -> float:
        """The limit for a rank. A model far below its GPU's size is not worth an estimate."""
        parallel, ranks = self._order.job.parallel, self._order.topology.ranks
        device = _USABLE_MEMORY * (self._machine.gpu_bytes or math.inf) / (ranks if parallel.share_gpu else 1)
        return parallel.memory or (device if self._order.weight_bytes > device / 4 else math.inf)

    @functools.cached_property
    def _reference(self) -> Reference:
        binding, plain = self._binding, self._programs[0].clone()
        sample, tails = self._drawn.sample, binding.edits.tails
        sources = [tail.source for tail in tails] if any(map(sample.is_fixed, sample.padding)) else []
        add_job_steps(plain, replace(binding.edits, tails=(*tails, *sources)))
        remove_unused(plain)
        run = self._machine.cpu_backend().evaluate(plain)
        # Rows may not affect each other by more than fp32 allows, whatever the precision.
        return Reference(run, sample, tails, self._tolerances(FP32_TOLERANCE), binding.fixed_rows)

    def _tolerances(self, default: float) -> dict[str, float]:
        return {name: tolerance or default for name, tolerance in self._binding.tolerances.items()}

    def _cached(self, key: str, kind: type[T], make: Callable[[], T], usable: Callable[[T], bool]) -> T:
        cache, adapter = self._machine.cache, TypeAdapter(kind)
        if folder := cache.get(key):
            try:
                if usable(found := adapter.validate_json((folder / "value.json").read_bytes())):
                    return found
            except ValidationError:
                pass
            cache.remove(key)
        made = make()
        if usable(made):
            cache.add(lambda folder: (folder / "value.json").write_bytes(adapter.dump_json(made)), key)
        return made

    def draft(self, variant: Variant) -> Draft:
        job, binding, cache = self._order.job, self._binding, self._machine.cache
        machine = replace(self._machine, for_gpu=variant.on_gpu)
        key = digest(
            "draft",
            [self._order.version, self._order.model.key, self._order.plan_only],
            [backend.identity for backend in machine.backends(variant.tensorrt)],
            job.model_dump(mode="json", include={"precision", "batch", "partition"}),
            [asdict(self._order.topology), job.parallel.cuts, self._memory, variant.excluded_nodes],
            [job.fetch is None, asdict(binding.edits), binding.tolerances, binding.longest_text, binding.has_python],
            [self._drawn.key, self._drawn.sequences, self._drawn.sample.varying, repr(self._drawn.sample.padding)],
        )
        return self._cached(
            key,
            Draft,
            lambda: self._draft(key, variant, machine),
            lambda draft: all(cache.get(partition.graph) for partition in draft.plan.partitions),
        )

    def _draft(self, key: str, variant: Variant, machine: Machine) -> Draft:
        job, reference = self._order.job, self._reference
        if job.fetch is None and (size := sizing.mean_bytes(reference.expected)) > MOST_DEFAULT_ROW_BYTES:
            raise Refused(f"the model's outputs take {byte_size(size)} a row; say what to fetch", ("fetch",))
        rules = sizing.batch_rules(
            job.batch,
            reference,
            self._drawn.sequences,
            self._order.weight_bytes,
            variant.on_gpu,
            self._order.topology.ranks,
        )
        analysis = Analysis(
            edits=self._binding.edits,
            backends=machine.backends(variant.tensorrt),
            workload=sizing.workload(reference, rules, self._binding.longest_text),
            evaluate=machine.cpu_backend().evaluate,
            cache=machine.cache,
            precision=job.precision,
            partitioning=job.partition,
            excluded_nodes=variant.excluded_nodes,
            topology=self._order.topology,
            cuts=job.parallel.cuts,
            memory=self._memory,
            measure=self._order.plan_only,
        )
        try:
            plan = analysis.plan(self._programs[1])
        except RowFault as fault:
            raise Refused(f"collecting the shapes of inner tensors failed: {fault}", ("model",)) from None
        window_rows = sizing.window_rows(reference, rules, variant.on_gpu)
        if self._binding.has_python:
            window_rows = min(window_rows, max(_PYTHON_WINDOW_ROWS, rules.most_rows))
        return Draft(key, variant, plan, rules, reference.layouts, window_rows, len(reference.sample.rows))

    def check(self, draft: Draft, loaded: Sequence[LoadReport], run: Run) -> tuple[Comparison, ...]:
        """Scores the sample as the job will, and compares. Only a pass is remembered."""
        key = digest("check", draft.key, [[part.backend for part in report.plan.partitions] for report in loaded])
        return self._cached(
            key, tuple[Comparison, ...], lambda: self._check(draft, run), lambda found: all(c.passed for c in found)
        )

    def _check(self, draft: Draft, run: Run) -> tuple[Comparison, ...]:
        reference, is_fp32 = self._reference, self._order.job.precision == "fp32"
        rows = RowSet.of(reference.sample.rows, self._drawn.sample.padding)
        try:
            pieces = [(index, run_batch(run, rows, index, draft.rules)) for index in cut_batches(rows, draft.rules)]
        except RowFault as fault:
            raise Refused(f"the optimised model fails on rows that the plain one scores: {fault}", ("model",)) from None
        tolerances = self._tolerances(FP32_TOLERANCE if is_fp32 else LOW_PRECISION_TOLERANCE)
        actual = split_rows(pieces, draft.layouts, rows)
        return tuple(compare(actual, reference.expected, self._binding.edits.tails, tolerances))

    def trial(self, draft: Draft, run: Run, decode: RowDecoder) -> pa.Schema:
        """Takes a few rows all the way into a scratch file, and returns the output's schema."""
        count = _TRIAL_ROWS_FOR_PYTHON if any(fetch.files for fetch in self._binding.fetches) else _TRIAL_ROWS
        turns = [(window, start) for window, rows in self._drawn.windows for start in rows.good()[::count].tolist()]
        reason = ""
        for whole, start in turns:
            rows = self._encode(window := whole.slice(start, count))
            pieces = []
            for index in list(cut_batches(rows, draft.rules)):
                outcome = isolate(functools.partial(run_batch, run, rows, rules=draft.rules), index)
                pieces += outcome.pieces
                rows.errors |= outcome.errors
            table = decode(window, rows, pieces, None)
            if table[ERROR_COLUMN].null_count:
                self._write(table)
                return table.schema
            reason = rows.errors[0]
        raise Refused(f"none of the sampled rows can be scored: {reason}", ("fetch",))

    def _write(self, table: pa.Table) -> None:
        output = self._order.job.output
        try:
            with self._machine.cache.scratch() as folder, open_part(folder / "part", output, table.schema) as write:
                write(table)
        except (pa.ArrowException, ValueError) as error:
            raise Refused(f"{output.format} cannot hold these columns: {one_line(error)}", ("output",)) from None
