"""Compares the shards that an output knows with the input as it is now, to find what is left to score."""

import bisect
import os
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import groupby

from distinfer.data.input_file import InputFile
from distinfer.data.output.state import State, StoredShard
from distinfer.data.shards import Segment, Shard, cut, keys_between
from distinfer.data.storage import Stamp
from distinfer.errors import Refused

_AT = ("input",)


class Backlog:
    """Changes nothing on the disk. `kept` shards still stand, though some have no part yet."""

    def __init__(
        self, stored: Sequence[StoredShard], published: Collection[str], files: Sequence[InputFile], missing: str
    ) -> None:
        self._files = {file.stamp.path: file for file in files}
        known = {stamp for shard in stored for stamp, _, _ in shard.ranges}
        fresh = [file.stamp.path for file in files if file.rows and file.stamp not in known]
        standing = [shard for shard in stored if self._stands(shard, shard.key in published, fresh, missing)]
        rows: Counter[Stamp] = Counter()
        for stamp, start, stop in (part for shard in standing for part in shard.ranges):
            rows[stamp] += stop - start
        # A file that was gone in mid-job and has come back has lost its unfinished shards.
        holed = {file.stamp for file in files if 0 < rows[file.stamp] < file.rows}
        self.kept = [shard for shard in standing if shard.ranges[0][0] not in holed]
        self.done = [shard for shard in self.kept if shard.key in published]
        self._published = {shard.key for shard in self.done}
        self.retried: dict[str, str] = {}
        covered = {stamp for shard in self.kept for stamp, _, _ in shard.ranges}
        self._uncovered = [file for file in files if file.rows and file.stamp not in covered]
        self.rows = sum(s.rows for s in self.kept if s.key not in published) + sum(f.rows for f in self._uncovered)

    def retry(self, parts: Mapping[str, tuple[str, int]]) -> None:
        """Adds the failed rows of done shards. `parts` gives, by key, a part's path and their number."""
        readable = (s.key for s in self.done if s.key in parts and all(f.path in self._files for f, _, _ in s.ranges))
        self.retried = {key: parts[key][0] for key in readable}
        self.rows += sum(parts[key][1] for key in self.retried)

    def _stands(self, shard: StoredShard, published: bool, fresh: list[str], missing: str) -> bool:
        if not (paths := [stamp.path for stamp, _, _ in shard.ranges]):  # the part of an input without rows
            return False
        gone = [path for path in paths if path not in self._files]
        changed = any(self._files[s.path].stamp != s for s, _, _ in shard.ranges if s.path in self._files)
        interrupted = bisect.bisect_left(fresh, paths[0]) < bisect.bisect_right(fresh, paths[-1])
        if gone and published and missing == "refuse":
            raise Refused(
                f"{gone[0]} was scored and is no longer in the input; "
                "set input.missing=keep to keep its results, or input.missing=prune to drop them",
                _AT,
            )
        if gone and published and missing == "keep":
            if changed or interrupted:
                raise Refused(
                    f"the results of {gone[0]}, which is gone, share a part with files that must be scored again; "
                    "put it back, or set input.missing=prune",
                    _AT,
                )
            return True
        return not (gone or changed or interrupted)

    def cut(self, shard_rows: int) -> tuple[list[StoredShard], list[Shard]]:
        """Returns all shards in order, and those to score."""
        starts = [shard.ranges[0][0].path for shard in self.kept]
        keys: list[str | None] = [None, *(shard.key for shard in self.kept), None]
        shards = list(self.kept)
        for gap, files in groupby(self._uncovered, lambda file: bisect.bisect_left(starts, file.stamp.path)):
            runs = list(cut(list(files), shard_rows))
            shards += [
                StoredShard(key, tuple((segment.file.stamp, segment.start, segment.stop) for segment in run))
                for key, run in zip(keys_between(keys[gap], keys[gap + 1], len(runs)), runs, strict=True)
            ]
        shards.sort(key=lambda shard: shard.key)
        return shards, [
            Shard(
                shard.key,
                tuple(Segment(self._files[stamp.path], start, stop) for stamp, start, stop in shard.ranges),
                self.retried.get(shard.key),
            )
            for shard in shards
            if shard.key not in self._published or shard.key in self.retried
        ]


def follow_move(state: State, folder: str, files: Sequence[InputFile]) -> list[StoredShard]:
    """The stored shards, with the paths that their files have if they moved together with the output."""
    if state.folder == folder:
        return state.shards
    present = {file.stamp.path for file in files}
    stamps = {stamp for shard in state.shards for stamp, _, _ in shard.ranges}
    moved: dict[Stamp, Stamp] = {
        stamp: replace(stamp, path=os.path.normpath(os.path.join(folder, os.path.relpath(stamp.path, state.folder))))
        if os.path.isabs(stamp.path)
        else stamp  # in an object store
        for stamp in stamps
    }
    if sum(stamp.path in present for stamp in stamps) >= sum(stamp.path in present for stamp in moved.values()):
        return state.shards
    return [replace(s, ranges=tuple((moved[stamp], a, b) for stamp, a, b in s.ranges)) for s in state.shards]
