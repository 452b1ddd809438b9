"""The driver's own cost at scale. Workers are stand-ins that stage an empty file; all else is what `submit` runs."""

import argparse
import os
import pickle
import resource
import tempfile
import time
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from unittest import mock

from distinfer.api import submit
from distinfer.data.output.folder import OutputFolder, StagedPart
from distinfer.fleet.launcher import InProcess
from distinfer.fleet.placement import Demand, Node
from tests.support import models
from tests.support.jobs import Workspace


class StandIn:
    ranks = 1

    def __init__(self, fleet: "Fleet", node: str) -> None:
        self._fleet, self._node, self._rows = fleet, node, 0

    def call(self, rank: int, method: str, *arguments: object) -> Future:
        future: Future = Future()
        given = pickle.loads(pickle.dumps(arguments))  # as Ray would
        if method == "score":
            (shard,) = given
            self._rows += shard.rows
            self._fleet.held.append((future, shard))
            self._fleet.answer_when_all_are_busy()
            return future
        answers = {
            "open": replace(self._fleet.host, node=self._node),
            "depot": [],
            "start": 0.0,
            "load": self._fleet.report,
            "pulse": self._rows,
        }
        future.set_result(answers.get(method))
        return future

    def kill(self) -> None:
        pass


class Fleet:
    """The first replica is a real one until it has drafted and checked the plan."""

    on_gpu, description = False, "on stand-ins"

    def __init__(self, replicas: int, shards: int) -> None:
        self._nodes, self._unanswered = [Node(f"node {number}", 16, 0) for number in range(replicas)], shards
        self.held: list = []
        self.is_prepared = False
        self.host = self.report = self.began = None

    @contextmanager
    def open(self, job, topology, storage, notes):
        self._demand, self._storage = Demand(topology, False), storage
        yield self

    def slots(self):
        return self._demand.slots(self._nodes if self.is_prepared else self._nodes[:1])

    def shrunk(self, replica):
        return None

    def launch(self, slot, ranks=None):
        replica = StandIn(self, slot.node)
        if not self.is_prepared:
            real, pretend = InProcess([slot], 1, False, "").launch(slot), replica.call

            def call(rank, method, *arguments):
                future = (pretend if method in ("start", "score", "pulse") else real.call)(rank, method, *arguments)
                if method == "open":
                    self.host = future.result()
                elif method == "load":
                    self.report = future.result()
                self.is_prepared |= method == "start"
                return future

            replica.call = call
        return replica

    def answer_when_all_are_busy(self) -> None:
        """So that every replica holds shards throughout, as slow real ones would."""
        while self.held and len(self.held) >= min(len(self._nodes), self._unanswered):
            self.began = self.began or time.perf_counter()
            future, shard = self.held.pop(0)
            self._unanswered -= 1
            path, store = f"{self._storage.staging}/{shard.key}.tmp", self._storage.output
            store.put(path) if store.is_remote else os.close(os.open(path, os.O_CREAT | os.O_WRONLY))
            future.set_result(StagedPart(shard.key, f"{shard.key}.tmp", shard.rows, 0, 0, None))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicas", type=int, default=1000)
    parser.add_argument("--shards", type=int, default=1_000_000)
    parser.add_argument("--output", default="out", help="an empty place, which may be in an object store")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["DISTINFER_CACHE"] = f"{folder}/cache"
        model = models.from_text(Path(folder, "m.onnx"), "(float[N] x) => (float[N] y) { y = Neg(x) }")
        table, files = {"x": range(options.shards)}, max(1, options.shards // 100)
        work, fleet = (
            Workspace(folder).define(model, table, files, shard={"rows": 1}, output=options.output),
            Fleet(options.replicas, options.shards),
        )
        started = time.perf_counter()
        with mock.patch.object(submit, "open_launcher", fleet.open):
            summary = work.submit()
        ended, peak = time.perf_counter(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
        state = OutputFolder(summary.output).store.stamp(f"{summary.output}/_distinfer/job.json").size / 1e6
        print(f"{summary.replicas:,} replicas, {summary.scored_rows:,} shards in {files:,} files")
        print(f"  {fleet.began - started:.1f} s to start, then {options.shards / (ended - fleet.began):,.0f} shards/s")
        print(f"  peak memory {peak:.2f} GB, state {state:.0f} MB")
        work.submit()
        print(f"  submitting the finished job again: {work.summary.seconds:.1f} s")


if __name__ == "__main__":
    main()
