"""One run's dealings with the output: when it may begin, what it commits, and when too much has failed."""

import time
from dataclasses import asdict

import pyarrow as pa

from distinfer.api.events import Observer
from distinfer.api.resolve import Resolved
from distinfer.data.output.folder import OutputFolder, StagedPart
from distinfer.data.output.state import State, StoredShard
from distinfer.errors import JobFailed, Refused
from distinfer.fleet import supervisor
from distinfer.fleet.order import Prepared
from distinfer.runtime.tally import Tally

_MOST_HISTORY = 20_000


class RunLedger:
    """Nothing in the output changes before `begin`, so a job that is refused loses nothing."""

    def __init__(self, resolved: Resolved, shards: list[StoredShard], output: OutputFolder, observer: Observer) -> None:
        self._resolved, self._shards, self._output, self._observer = resolved, shards, output, observer
        self._standing = {shard.key for shard in resolved.backlog.done}
        self._stored_schema = output.state.schema if output.state and self._standing else None
        # Failures count until a run has succeeded, so submitting again does not wear the limit down.
        self._at_stake = sum(shard.rows for shard in shards if not shard.accepted)
        self._accepted = {shard.key for shard in shards if shard.accepted}
        self._failed = sum(
            output.failed[key] for key in self._standing - self._accepted - set(resolved.backlog.retried)
        )
        self._allowed = resolved.job.max_failed.allowed(self._at_stake)
        self.may_fail = self._allowed + sum(
            output.failed[key] for key in self._accepted & set(resolved.backlog.retried)
        )
        self.rows = sum(shard.rows for shard in shards)
        self.scored = self.truncated = 0
        self.first_failure: str | None = None
        self.prepared: Prepared | None = None
        self.kept, self.tally = resolved.kept, Tally()
        self.notes: list[str] = []
        self.history: list[tuple[float, int]] = []  # seconds since it began, and rows scored by then
        self.began: float | None = None
        self._require_few_failures()

    def note(self, *texts: str) -> None:
        for text in texts:
            if text not in self.notes:
                self.notes.append(text)
                self._observer.note(text)

    def begin(self, prepared: Prepared) -> pa.Schema:
        self.note(*prepared.notes)
        if self.prepared is None:
            self._schema = self._settled(prepared.schema)
            self.kept = self.kept or prepared.kept
            self.store(self._schema)
            self.prepared, self.began = prepared, time.perf_counter()
            self.progress(0)
        return self._schema

    def _settled(self, schema: pa.Schema) -> pa.Schema:
        """All parts have one schema, or the folder would not open as one table."""
        if (stored := self._stored_schema) is None:
            return schema
        fetched = {fetch.name for fetch in self._resolved.binding.fetches}
        for name in dict.fromkeys([*schema.names, *stored.names]):
            now, before = (str(s.field(name).type) if name in s.names else "absent" for s in (schema, stored))
            same = "absent" not in (now, before) and (
                name in fetched or schema.field(name).type == stored.field(name).type
            )
            if not same:
                raise Refused(
                    f"the column '{name}' is {now} now, but {before} in the parts that are written; "
                    "use another output, or --overwrite to start afresh",
                    ("input",),
                )
        return stored

    def store(self, schema: pa.Schema | None = None) -> None:
        resolved, job = self._resolved, self._resolved.job
        state = State(
            resolved.fingerprint,
            job.model.path,
            resolved.model.revision,
            self._output.path,
            job.output.suffix,
            self._stored_schema if schema is None else schema,
            self._shards,
            asdict(self.kept) if self.kept else {},
        )
        self._output.begin(state, self._standing)
        supervisor.note_begun()

    def publish(self, part: StagedPart) -> bool:
        return self._output.publish(part)

    def count(self, part: StagedPart) -> None:
        self.scored += part.scored
        self.truncated += part.truncated
        self._failed += 0 if part.key in self._accepted else part.failed
        self.tally.add(part.tally)
        self.note(*part.tally.notes)
        self.first_failure = self.first_failure or part.reason
        self._require_few_failures()

    def _require_few_failures(self) -> None:
        if self._failed > self._allowed:
            example = f", for example: {self.first_failure}" if self.first_failure else ""
            raise JobFailed(
                f"{self._failed:,} of {self._at_stake:,} rows failed, and max_failed allows {self._allowed:,}"
                f"{example}. Each has its reason in '_error'. Mend the input or raise max_failed, and submit again"
            )

    def progress(self, ahead: int) -> None:
        if self.prepared and self.began:
            self.history.append((time.perf_counter() - self.began, self.scored + ahead))
            if len(self.history) > _MOST_HISTORY:
                del self.history[-2::-2]
            self._observer.progress(self.rows - self._resolved.backlog.rows + self.scored + ahead, self.rows)
