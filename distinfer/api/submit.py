"""Runs or resumes a job."""

import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from distinfer.api.events import Observer
from distinfer.api.given_table import opened_job, require_same_rows
from distinfer.api.ledger import RunLedger
from distinfer.api.report.page import page
from distinfer.api.resolve import Resolved, resolve
from distinfer.api.results import read_output, read_table
from distinfer.api.summary import Candidate, Check, FetchError, Summary
from distinfer.api.trial import as_trial, open_trial_launcher, require_limit
from distinfer.api.usage import advice, shares
from distinfer.cache import Cache
from distinfer.data.dataset import Dataset
from distinfer.data.output.empty import add_part_if_empty
from distinfer.data.output.folder import OutputFolder
from distinfer.errors import DistinferError, JobFailed, one_line
from distinfer.fleet import supervisor
from distinfer.fleet.cluster import open_launcher
from distinfer.fleet.depot import Depot
from distinfer.fleet.driver import Driver
from distinfer.fleet.launcher import InProcess
from distinfer.fleet.outfitter import Outfitter
from distinfer.job.address import without_credentials
from distinfer.job.schema import Job
from distinfer.job.source import JobLike, JobSource


def submit(
    job: JobLike,
    overrides: Sequence[str] = (),
    *,
    overwrite: bool = False,
    retry_failed: bool = False,
    limit: int | None = None,
    observer: Observer | None = None,
) -> Summary:
    """Scores what the job's output still lacks.

    `job` is a job file's path, or a mapping with the same keys, whose `input` may be a pyarrow table or dataset.
    `overrides` are strings like "batch.rows=64". `retry_failed` also scores the rows that have failed before.
    `limit` tries the job on that many rows instead; the summary holds their results.
    Raises Refused before any work, TryLater where the output is leased or no node came, and JobFailed after that.
    """
    started, observer = time.perf_counter(), observer or Observer()
    if limit is not None:
        require_limit(limit)
    with opened_job(job, overrides, limit) as source, ExitStack() as scratch:
        own_output = source.job.output.path
        if limit is not None:
            source.job = as_trial(source.job, Path(scratch.enter_context(tempfile.TemporaryDirectory())))
        try:
            observer.status("listing the input")
            dataset = Dataset(source.job.input, own_output, limit)
            run = _Run(source, observer, started, is_trial=limit is not None)
            summary = run.complete(dataset, overwrite and not supervisor.has_begun(), retry_failed)
        except OSError as error:
            raise JobFailed(one_line(error)) from error
        if limit is None:
            return replace(summary, opener=partial(read_output, source.job.output))
        return replace(summary, output="", opener=partial(read_table, read_output(source.job.output)))


class _Run:
    def __init__(self, source: JobSource, observer: Observer, started: float, is_trial: bool) -> None:
        self._source, self._observer, self._started, self._is_trial = source, observer, started, is_trial
        self._output = OutputFolder(source.job.output.path, source.job.output)

    def complete(self, dataset: Dataset, overwrite: bool, retry_failed: bool) -> Summary:
        job, output, observer = self._source.job, self._output, self._observer
        with output.lease(observer.status):
            if not overwrite:
                require_same_rows(job, dataset, output)
            resolved = resolve(self._source, dataset, output, overwrite, observer, retry_failed)
            if resolved.backlog.rows:
                ledger, driver = resolved.split_as_needed(self._score)
            else:
                ledger, driver = RunLedger(resolved, resolved.backlog.kept, output, observer), None
                ledger.note(*resolved.notes)
                ledger.store()
                add_part_if_empty(output, job.output, resolved.binding)
            output.finish()
            return self._reported(ledger, driver)

    def _score(self, resolved: Resolved) -> tuple[RunLedger, Driver | None]:
        output, observer = self._output, self._observer
        observer.status("finding workers")
        notes, storage = list(resolved.notes), resolved.storage(output)
        opened = open_trial_launcher if self._is_trial else open_launcher
        with opened(resolved.job, resolved.topology, storage, notes) as launcher, ExitStack() as resources:
            if isinstance(launcher, InProcess):
                launcher.keeps_apart = output.follows_a_crash  # a row may have caused it
            shards, waiting = resolved.backlog.cut(resolved.shard_rows(launcher.on_gpu))
            ledger, order = RunLedger(resolved, shards, output, observer), resolved.order(launcher.on_gpu, storage)
            ledger.note(*notes)
            depot = Depot(Cache(), resources)
            outfitter = Outfitter(order, resolved.dataset.files, depot, observer.status, resolved.kept)
            driver = Driver(launcher, order, outfitter, ledger)
            try:
                driver.run(waiting)
            except JobFailed as failure:
                self._reported(ledger, driver, without_credentials(str(failure)))
                raise
            ledger.progress(0)
            return ledger, driver

    def _reported(self, ledger: RunLedger, driver: Driver | None, error: str | None = None) -> Summary:
        job = self._source.job
        summary = _summary(job, self._output, ledger, driver, time.perf_counter() - self._started)
        if self._is_trial or not ledger.prepared:
            return summary
        content = page(summary, job.model.path, ledger.prepared, ledger.tally, ledger.history, error)
        try:
            return replace(summary, report=self._output.leave_report(content))
        except DistinferError as failure:  # which must hide neither the result nor the run's own error
            ledger.note(f"no report was left: {without_credentials(str(failure))}")
            return summary


def _summary(job: Job, output: OutputFolder, ledger: RunLedger, driver: Driver | None, seconds: float) -> Summary:
    summary = Summary(
        output=output.path,
        rows=ledger.rows,
        failed_rows=sum(output.failed.values()),
        scored_rows=ledger.scored,
        truncated_rows=ledger.truncated,
        first_failure=ledger.first_failure,
        seconds=seconds,
        scoring_seconds=time.perf_counter() - ledger.began if ledger.began else 0.0,
        precision=ledger.prepared.kept.precision if ledger.prepared else (ledger.kept or job).precision,
        rescored_rows=ledger.tally.rescored,
        notes=ledger.notes,
    )
    if not (driver and (prepared := ledger.prepared)):
        return summary
    partitions = [partition for report in prepared.loaded for partition in report.plan.partitions]
    rules, busy = prepared.draft.rules, shares(ledger.tally.seconds.values())
    on_gpu = any(partition.on_gpu for partition in partitions)
    return replace(
        summary,
        replicas=driver.most_replicas,
        ranks=driver.most_replicas * len(prepared.loaded),
        restarts=driver.restarts,
        device="gpu" if on_gpu else "cpu",
        busy=busy,
        advice=advice(job, busy, on_gpu, seconds, summary.scoring_seconds),
        backends=list(dict.fromkeys(partition.backend for partition in partitions)),
        check=Check(
            prepared.draft.sample_rows,
            str(prepared.draft.rules.mode),
            [FetchError(**asdict(comparison)) for comparison in prepared.comparisons],
            ledger.tally.spot_checks,
            ledger.tally.worst_spot_error,
        ),
        candidates=[Candidate(**asdict(tried)) for tried in prepared.tried],
        batch={"tokens": rules.tokens} if rules.tokens else {"rows": rules.most_rows},
    )
