"""The output folder: its lease, its state, and the commit of a part."""

import fcntl
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from distinfer.data.output.state import State, StoredShard
from distinfer.data.output.writers import sync
from distinfer.errors import Refused, TryLater, listing
from distinfer.runtime.batch_scorer import Tally

STATE_FOLDER = "_distinfer"
_PREFIX = "part-"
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


class OutputFolder:
    """Anyone may read one. Only the holder of `lease()` changes it.

    A part's presence is its commit, so a crash at any point leaves each shard either done or not.
    """

    def __init__(self, path: str) -> None:
        self.path = Path(path)
        self._own = self.path / STATE_FOLDER
        self._success = self.path / "_SUCCESS"
        # Each run stages in a folder of its own, so an older run's workers have nowhere to write.
        self.staging = self._own / "staging" / secrets.token_hex(8)
        self.state: State | None = None
        self.failed: dict[str, int] = {}  # by the key of each published part

    def read(self) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise Refused(f"{self.path} is a file; the output is a folder of parts", _AT)
        names = _names_in(self.path)
        if not (self._own / "job.json").exists():
            if others := sorted(n for n in names - {STATE_FOLDER, "lost+found"} if not n.startswith(".")):
                raise Refused(f"{self.path} holds files of others ({listing(others, 3)}); use an empty folder", _AT)
            return
        state = State.read(self._own / "job.json")
        if self._success.name in names:
            state = replace(state, shards=[StoredShard(s.key, s.ranges, accepted=True) for s in state.shards])
        marks = (name.partition("-") for name in _names_in(self._own / "failed"))
        counts = {key: int(count) for key, _, count in marks if count.isdecimal()}
        self.state = state
        self.failed = {s.key: counts.get(s.key, 0) for s in state.shards if f"{_PREFIX}{s.key}{state.suffix}" in names}

    @contextmanager
    def lease(self) -> Iterator[None]:
        """A lock that the system drops when its process ends, however it ends."""
        self.read()  # refuses another's folder before anything is put in it
        existed = self.path.exists()
        try:
            (self._own / "failed").mkdir(parents=True, exist_ok=True)
            lock = open(self._own / "lease", "w")  # noqa: SIM115
        except OSError as error:
            raise Refused(f"cannot write in {self.path}: {error.strerror}", _AT) from None
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                # A refused run removes the file, and a lock on a removed file excludes no one.
                taken = os.path.samestat(os.fstat(lock.fileno()), os.stat(lock.name))
            except (BlockingIOError, FileNotFoundError):
                taken = False
            if not taken:
                raise TryLater(f"another distinfer is writing to {self.path}; try again when it has ended")
            self.read()
            shutil.rmtree(self.staging.parent, ignore_errors=True)
            self.staging.mkdir(parents=True)
            try:
                yield
            finally:
                shutil.rmtree(self.staging.parent if self.state else self._own, ignore_errors=True)
                if not existed and not self.state:
                    with suppress(OSError):
                        self.path.rmdir()

    def begin(self, state: State, standing: set[str]) -> None:
        """Removes the parts that are not `standing`, then stores the state. Their keys may be used again."""
        stale = self.failed.keys() - standing
        if stale or len(standing) < len(state.shards):
            self._success.unlink(missing_ok=True)
            sync(self.path)
        for key in stale:
            self._part(key).unlink()
            del self.failed[key]
        for name in _names_in(self._own / "failed"):
            if name.partition("-")[0] not in standing:
                (self._own / "failed" / name).unlink()
        sync(self._own / "failed")
        sync(self.path)
        (draft := self.staging / "state").write_bytes(state.encode())
        sync(draft)
        draft.rename(self._own / "job.json")
        sync(self._own)
        self.state = state

    def publish(self, part: StagedPart) -> bool:
        """False for a late twin of a part that is in already."""
        if part.key in self.failed:
            (self.staging / part.name).unlink(missing_ok=True)
            return False
        if part.failed:
            (self._own / "failed" / f"{part.key}-{part.failed}").touch()
            sync(self._own / "failed")
        (self.staging / part.name).rename(self._part(part.key))
        self.failed[part.key] = part.failed
        return True

    def finish(self) -> None:
        sync(self.path)  # every part is durable before the mark that vouches for them
        self._success.touch()
        sync(self.path)

    def _part(self, key: str) -> Path:
        assert self.state is not None
        return self.path / f"{_PREFIX}{key}{self.state.suffix}"


def _names_in(folder: Path) -> set[str]:
    try:
        return set(os.listdir(folder))
    except FileNotFoundError:
        return set()
    except OSError as error:
        raise Refused(f"cannot list {folder}: {error.strerror}", _AT) from None
