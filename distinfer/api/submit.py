"""Runs or resumes a job."""

import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace

from distinfer.api.events import Observer
from distinfer.api.ledger import RunLedger
from distinfer.api.resolve import Resolved, resolve
from distinfer.api.summary import Candidate, Check, FetchError, Summary
from distinfer.cache import Cache
from distinfer.data.dataset import Dataset
from distinfer.data.output.empty import add_part_if_empty
from distinfer.data.output.folder import OutputFolder
from distinfer.errors import JobFailed, one_line
from distinfer.fleet import supervisor
from distinfer.fleet.cluster import open_launcher
from distinfer.fleet.depot import Depot
from distinfer.fleet.driver import Driver
from distinfer.fleet.launcher import InProcess
from distinfer.fleet.outfitter import Outfitter
from distinfer.job.source import JobLike, JobSource


def submit(
    job: JobLike,
    overrides: Sequence[str] = (),
    *,
    overwrite: bool = False,
    retry_failed: bool = False,
    observer: Observer | None = None,
) -> Summary:
    """Scores what the job's output still lacks.

    `job` is a job file's path, or a mapping with the same keys. `overrides` are strings like "batch.rows=64".
    `retry_failed` also scores the rows that have failed before.
    Raises Refused before any work, TryLater where the output is leased or no node came, and JobFailed after that.
    """
    started, source = time.perf_counter(), JobSource(job, overrides)
    with source.located():
        try:
            summary = _run(source, overwrite and not supervisor.has_begun(), retry_failed, observer or Observer())
        except OSError as error:
            raise JobFailed(one_line(error)) from error
    return replace(summary, seconds=time.perf_counter() - started)


def _run(source: JobSource, overwrite: bool, retry_failed: bool, observer: Observer) -> Summary:
    job, output = source.job, OutputFolder(source.job.output.path, source.job.output)
    observer.status("listing the input")
    dataset = Dataset(job.input, job.output.path)
    with output.lease(observer.status):
        resolved = resolve(source, dataset, output, overwrite, observer, retry_failed)
        if resolved.backlog.rows:
            ledger, driver = resolved.split_as_needed(lambda laid_out: _score(laid_out, output, observer))
        else:
            ledger, driver = RunLedger(resolved, resolved.backlog.kept, output, observer), None
            ledger.note(*resolved.notes)
            ledger.store()
            add_part_if_empty(output, job.output, resolved.binding)
        output.finish()
        return _summary(source, output, ledger, driver)


def _score(resolved: Resolved, output: OutputFolder, observer: Observer) -> tuple[RunLedger, Driver | None]:
    observer.status("finding workers")
    notes, storage = list(resolved.notes), resolved.storage(output)
    with open_launcher(resolved.job, resolved.topology, storage, notes) as launcher, ExitStack() as resources:
        if isinstance(launcher, InProcess):
            launcher.keeps_apart = output.follows_a_crash  # a row may have caused it
        shards, waiting = resolved.backlog.cut(resolved.shard_rows(launcher.on_gpu))
        ledger, order = RunLedger(resolved, shards, output, observer), resolved.order(launcher.on_gpu, storage)
        ledger.note(*notes)
        outfitter = Outfitter(order, resolved.dataset.files, Depot(Cache(), resources), observer.status, resolved.kept)
        driver = Driver(launcher, order, outfitter, ledger)
        driver.run(waiting)
        ledger.progress(0)
        return ledger, driver


def _summary(source: JobSource, output: OutputFolder, ledger: RunLedger, driver: Driver | None) -> Summary:
    summary = Summary(
        output=output.path,
        rows=ledger.rows,
        failed_rows=sum(output.failed.values()),
        scored_rows=ledger.scored,
        truncated_rows=ledger.truncated,
        first_failure=ledger.first_failure,
        seconds=0.0,
        scoring_seconds=time.perf_counter() - ledger.began if ledger.began else 0.0,
        precision=ledger.prepared.kept.precision if ledger.prepared else (ledger.kept or source.job).precision,
        rescored_rows=ledger.tally.rescored,
        notes=ledger.notes,
    )
    if not (driver and (prepared := ledger.prepared)):
        return summary
    partitions = [partition for report in prepared.loaded for partition in report.plan.partitions]
    rules = prepared.draft.rules
    return replace(
        summary,
        replicas=driver.most_replicas,
        ranks=driver.most_replicas * len(prepared.loaded),
        restarts=driver.restarts,
        device="gpu" if any(partition.on_gpu for partition in partitions) else "cpu",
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
