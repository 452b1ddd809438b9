"""The output folder, on a disk or in an object store: its state, and the commit of a part."""

import os
import secrets
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace

from distinfer.data.ahead import ahead
from distinfer.data.output.lease import FileLease, Lease, StoreLease
from distinfer.data.output.state import State, StoredShard
from distinfer.data.storage import Store, Stores
from distinfer.errors import DistinferError, JobFailed, Refused, listing
from distinfer.job.storage import StoreOptions
from distinfer.runtime.tally import Tally

STATE_FOLDER = "_distinfer"
_PREFIX = "part-"
_SUCCESS = "_SUCCESS"
_AT = ("output",)


@dataclass(frozen=True)
class StagedPart:
    """A whole part that a worker has left in the staging folder."""

    key: str
    name: str
    rows: int
    failed: int
    truncated: int
    reason: str | None  # of its first failed row
    tally: Tally = field(default_factory=Tally)
    retried: int | None = None  # where it replaces a part: how many failed rows that had

    @property
    def scored(self) -> int:
        return self.rows if self.retried is None else self.retried


@contextmanager
def storage_faults(store: Store, doing: str, kind: type[DistinferError] = JobFailed) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        advice = "; what is committed stays, so submit again once that is mended" if kind is JobFailed else ""
        raise kind(f"cannot {doing}: {store.explain(error)}{advice}", _AT if kind is Refused else ()) from None


class OutputFolder:
    """Anyone may read one. Only the holder of `lease()` changes it.

    A part's presence is its commit, so a crash at any point leaves each shard either done or not. Every file arrives
    by a move from this run's staging folder, which the next run removes: so a run that was taken over can add nothing.
    """

    def __init__(self, location: str, options: StoreOptions | None = None) -> None:
        self.path = Stores.path_of(location)
        self.store = Stores([location], options).holding(self.path)
        self._own = f"{self.path}/{STATE_FOLDER}"
        self._marks, self._state_file = f"{self._own}/failed", f"{self._own}/job.json"
        self.staging = f"{self._own}/staging/{secrets.token_hex(8)}"
        self.state: State | None = None
        self.failed: dict[str, int] = {}  # by the key of each published part
        self.succeeded = False  # as of `read`
        self.follows_a_crash = False

    def read(self) -> None:
        with storage_faults(self.store, f"read {self.path}", Refused):
            if not self._has_state():
                return
            names = self.store.names(self.path)
            with self.store.open(self._state_file) as file:
                state = State.decode(file.read(), self._state_file)
            self.succeeded = _SUCCESS in names
            if self.succeeded:
                state = replace(state, shards=[StoredShard(s.key, s.ranges, accepted=True) for s in state.shards])
            self.state, counts = state, defaultdict[str, list[int]](list)
            for key, _, count in (name.partition("-") for name in self.store.names(self._marks)):
                counts[key] += [int(count)] if count.isdecimal() else []
            keys = (shard.key for shard in state.shards if f"{_PREFIX}{shard.key}{state.suffix}" in names)
            self.failed = {key: self._failed_in(key, counts.get(key) or [0]) for key in keys}

    def _failed_in(self, key: str, marked: list[int]) -> int:
        """Two marks mean a crash while the part was replaced, and only the part knows which holds."""
        if len(marked) == 1:
            return marked[0]
        from distinfer.data.output.parts import failed_rows  # which loads the ONNX libraries

        return len(failed_rows(self.store, self.part(key)))

    def _has_state(self) -> bool:
        if self.store.exists(self._state_file):
            return True
        try:
            names = self.store.names(self.path) - {STATE_FOLDER, "lost+found"}
        except NotADirectoryError:
            raise Refused(f"{self.path} is a file; the output is a folder of parts", _AT) from None
        if others := sorted(name for name in names if not name.startswith(".")):
            if self.store.exists(self._state_file):  # a running job has begun meanwhile
                return True
            raise Refused(f"{self.path} holds files of others ({listing(others, 3)}); use an empty folder", _AT)
        return False

    @contextmanager
    def lease(self, status: Callable[[str], None] = lambda _: None) -> Iterator[None]:
        with storage_faults(self.store, f"read {self.path}", Refused):
            self._has_state()  # refuses another's folder before anything is put in it
        is_new = not (self.store.is_remote or self.store.exists(self.path))
        places, is_read = (self.store, self._own, self.staging), False
        self._lease: Lease = StoreLease(*places, status) if self.store.is_remote else FileLease(*places)
        try:
            with storage_faults(self.store, f"write in {self.path}", Refused):
                self._lease.take()
                self.store.make_folder(self._marks)
            self.read()
            self.follows_a_crash, is_read = self._lease.crashed, True
            yield
        finally:
            self._lease.release(leave_nothing=is_read and not self.state)
            if is_new and not self.state:
                with suppress(OSError):
                    os.rmdir(self.path)

    def begin(self, state: State, standing: set[str]) -> None:
        """Removes the parts that are not `standing`, then stores the state. Their keys may be used again."""
        stale = self.failed.keys() - standing
        with self._changing():
            if stale or len(standing) < len(state.shards):
                self._remove(f"{self.path}/{_SUCCESS}")
                self.store.sync(self.path)
            self._remove(*map(self.part, stale))
            self.store.sync(self.path)  # or a part could outlive its mark
            self.failed = {key: count for key, count in self.failed.items() if key in standing}
            true_marks = {self._mark(key, count) for key, count in self.failed.items()}
            self._remove(*{f"{self._marks}/{name}" for name in self.store.names(self._marks)} - true_marks)
            self.store.sync(self._marks)
            self.state = state  # even if only the answer to the next step is lost
            self._place(self._state_file, state.encode())

    def publish(self, part: StagedPart) -> bool:
        """False for a late twin of a part that is in already. Several threads may publish different parts."""
        before, staged = self.failed.get(part.key), f"{self.staging}/{part.name}"
        with self._changing():
            if before is not None and part.retried is None:
                self.store.remove(staged)
                return False
            is_recounted = part.failed != (before or 0)
            if is_recounted:
                self._place(self._mark(part.key, part.failed))
            self._move(staged, self.part(part.key))
            self.failed[part.key] = part.failed
            if is_recounted and before:
                self.store.sync(self.path)
                self._remove(self._mark(part.key, before))
        return True

    def finish(self) -> None:
        assert self.state is not None
        with self._changing():
            self.store.sync(self.path)  # every part is durable before the mark that vouches for them
            names = self.store.names(self.path)
            if gone := [s.key for s in self.state.shards if f"{_PREFIX}{s.key}{self.state.suffix}" not in names]:
                self._remove(f"{self.path}/{_SUCCESS}")
                raise JobFailed(f"{self.part(gone[0])} was removed while the job ran; submit again to score it")
            if _SUCCESS not in names:
                self._place(f"{self.path}/{_SUCCESS}")

    def leave_report(self, content: bytes) -> str:
        with self._changing():
            self._place(path := f"{self._own}/report.html", content)
        return path

    def part(self, key: str) -> str:
        assert self.state is not None
        return f"{self.path}/{_PREFIX}{key}{self.state.suffix}"

    def _mark(self, key: str, failed: int) -> str:
        return f"{self._marks}/{key}-{failed}"

    @contextmanager
    def _changing(self) -> Iterator[None]:
        with storage_faults(self.store, f"write in {self.path}"):
            try:
                yield
            except OSError:
                with suppress(OSError):
                    self._lease.require()  # which may know a better reason
                raise

    def _place(self, path: str, content: bytes = b"") -> None:
        self.store.put(draft := f"{self.staging}/{os.path.basename(path)}.tmp", content)
        self._move(draft, path)
        self.store.sync(os.path.dirname(path))

    def _move(self, staged: str, path: str) -> None:
        self._lease.require()
        self.store.move(staged, path)

    def _remove(self, *paths: str) -> None:
        def remove(path: str) -> None:
            self._lease.require()
            self.store.remove(path)

        list(ahead(remove, paths, remote=True) if self.store.is_remote else map(remove, paths))
