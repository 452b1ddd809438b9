"""The driver's own cost at scale. Workers are stand-ins that stage an empty file; all else is what `submit` runs."""

import argparse
import os
import pickle
import resource
import tempfile
import time
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from distinfer.api import submit
from distinfer.data.output.folder import StagedPart
from distinfer.fleet.launcher import InProcess
from distinfer.fleet.order import Host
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
        answers = {"open": Host("CPU", self._node), "depot": [], "load": self._fleet.report, "pulse": self._rows}
        future.set_result(answers.get(method))
        return future

    def kill(self) -> None:
        pass


class Fleet:
    """The first replica is a real one until it has drafted and checked the plan."""

    on_gpu, description, can_kill = False, "on stand-ins", True

    def __init__(self, replicas: int, shards: int) -> None:
        self._nodes, self._unanswered = [Node(f"node {number}", 16, 0) for number in range(replicas)], shards
        self.held: list = []
        self.report = self.began = None

    @contextmanager
    def open(self, job, topology, storage, notes):
        self._demand, self._staging = Demand(topology, False), storage.staging
        yield self

    def slots(self):
        return self._demand.slots(self._nodes if self.report else self._nodes[:1])

    def shrunk(self, replica):
        return None

    def launch(self, slot, ranks=None):
        replica = StandIn(self, slot.node)
        if not self.report:
            real, pretend = InProcess([slot], 1, False, "").launch(slot), replica.call

            def call(rank, method, *arguments):
                future = (pretend if method in ("start", "score", "pulse") else real.call)(rank, method, *arguments)
                if method == "load":
                    self.report = future.result()
                return future

            replica.call = call
        return replica

    def answer_when_all_are_busy(self) -> None:
        """So that every replica holds shards throughout, as slow real ones would."""
        while self.held and len(self.held) >= min(len(self._nodes), self._unanswered):
            self.began = self.began or time.perf_counter()
            future, shard = self.held.pop(0)
            self._unanswered -= 1
            os.close(os.open(f"{self._staging}/{shard.key}.tmp", os.O_CREAT | os.O_WRONLY))
            future.set_result(StagedPart(shard.key, f"{shard.key}.tmp", shard.rows, 0, 0, None))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicas", type=int, default=1000)
    parser.add_argument("--shards", type=int, default=1_000_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["DISTINFER_CACHE"] = f"{folder}/cache"
        model = models.from_text(Path(folder, "m.onnx"), "(float[N] x) => (float[N] y) { y = Neg(x) }")
        table, files = {"x": range(options.shards)}, max(1, options.shards // 100)
        work, fleet = (
            Workspace(folder).define(model, table, files, shard={"rows": 1}),
            Fleet(options.replicas, options.shards),
        )
        started = time.perf_counter()
        with mock.patch.object(submit, "open_launcher", fleet.open):
            summary = work.submit()
        ended, peak = time.perf_counter(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
        state = (work.output / "_distinfer/job.json").stat().st_size / 1e6
        print(f"{summary.replicas:,} replicas, {summary.scored_rows:,} shards in {files:,} files")
        print(f"  {fleet.began - started:.1f} s to start, then {options.shards / (ended - fleet.began):,.0f} shards/s")
        print(f"  peak memory {peak:.2f} GB, state {state:.0f} MB")
        work.submit()
        print(f"  submitting the finished job again: {work.summary.seconds:.1f} s")


if __name__ == "__main__":
    main()
