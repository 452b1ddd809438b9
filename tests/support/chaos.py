"""Kills workers and drivers at random, resumes each job to its end, and compares the output with a clean run's."""

import argparse
import itertools
import multiprocessing
import os
import random
import signal
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
import pyarrow as pa
import pyarrow.parquet as pq

import distinfer
from distinfer.data.output.folder import OutputFolder
from distinfer.data.storage.bucket import Bucket
from distinfer.data.storage.disk import Disk
from tests.support import models, object_store, ray_cluster
from tests.support.jobs import Workspace, is_alive, wait_until

SHARDS, SHARD_ROWS, IN_FLIGHT = 24, 8, 2
# Notes each shard that is about to be written, and by which process.
STEP = """
import os, threading, time

def note(tensors, batch, log):
    if threading.current_thread().name == "write":
        with open(log, "a") as file:
            file.write(f"{os.getpid()} {batch['id'][0].as_py()}\\n")
        time.sleep(0.01)
    return tensors["y"]
"""
# Each driver is forked from a process that has the libraries loaded.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(
    ["distinfer.api.submit", "distinfer.fleet.examiner", "onnxruntime", "tests.support.models"]
)


def drive(job, overrides, environment, last_step):
    """Kills itself at its `last_step`th change to the output."""
    os.environ.clear()
    os.environ.update(environment)
    steps = itertools.count(1)

    def counted(method):
        def call(*arguments):
            if next(steps) == last_step:
                os.kill(os.getpid(), signal.SIGKILL)
            return method(*arguments)

        return call

    for store, name in itertools.product((Disk, Bucket), ("create", "move", "remove", "remove_folder")):
        setattr(store, name, counted(getattr(store, name)))
    distinfer.submit(job, overrides)


class Chaos:
    def __init__(self, folder):
        self._work = work = Workspace(folder)
        self._log, rows = work / "log", SHARDS * SHARD_ROWS
        (work / "steps.py").write_text(STEP)
        model = models.from_text(work / "m.onnx", "(float[N] x) => (float[N] y) { y = Mul(x, x) }")
        table = {"id": range(rows), "x": [None if row % 50 == 7 else row / 3 for row in range(rows)]}
        fetch = {"y": {"python": "steps:note", "columns": ["id"], "args": {"log": str(self._log)}}}
        work.define(model, table, 3, fetch=fetch, shard={"rows": SHARD_ROWS}, max_failed=0.1).submit()
        self._clean = work.read()
        assert self._clean["id"].to_pylist() == list(range(rows))

    def run(self, seed, folder, cluster=None):
        """Raises AssertionError for any fault. Returns what happened, in numbers."""
        chance, output, replicas = random.Random(seed), f"{folder}/run-{seed}", 2 if cluster else 1
        overrides = [f"output={output}", *([f"cluster={cluster}", f"parallel.replicas={replicas}"] if cluster else [])]
        blows = chance.choices(["driver", "driver at a step", "worker"], [1, 1, 2], k=chance.choice([1, 1, 2, 3]))
        tally, driver = Counter(runs=1), None
        self._log.write_text("")
        for blow in [*blows, None]:
            step, shards, pause = chance.randint(1, 24), chance.randint(0, 6), chance.random() * 0.03
            if driver is None:
                arguments = (self._work.file, overrides, dict(os.environ), step if blow == "driver at a step" else 0)
                (driver := PROCESSES.Process(target=drive, args=arguments)).start()
            elif blow == "driver at a step":
                blow = "driver"
            if blow in ("driver", "worker") and (victim := self._victim(driver, blow, shards, pause)):
                with suppress(psutil.NoSuchProcess):
                    victim.kill()
                wait_until(lambda: not is_alive(victim))
                if victim.pid != driver.pid:
                    tally["workers killed"] += 1
                    continue
            driver.join(120)
            assert driver.exitcode in ((0, -signal.SIGKILL) if blow else (0,)), f"seed {seed}: {driver.exitcode}"
            tally["drivers killed"] += driver.exitcode != 0
            self._check(seed, output, is_finished=driver.exitcode == 0)
            if driver.exitcode == 0:
                break
            driver = None
        tally["shards scored twice"] = sum(times > 1 for times in Counter(shard for _, shard in self._notes()).values())
        at_stake = IN_FLIGHT * (tally["workers killed"] + replicas * tally["drivers killed"])
        assert tally["shards scored twice"] <= at_stake, f"seed {seed}: {tally}"
        return tally + Counter({"shards in flight, at most": at_stake})

    def _notes(self):
        return [tuple(map(int, line.split())) for line in self._log.read_text().split("\n")[:-1]]

    def _victim(self, driver, blow, shards, pause):
        """None if the job ends first."""
        enough = len(self._notes()) + shards + (blow == "worker")
        wait_until(lambda: len(self._notes()) >= enough or not driver.is_alive())
        time.sleep(pause)
        with suppress(psutil.NoSuchProcess):
            return (
                psutil.Process(self._notes()[-1][0] if blow == "worker" else driver.pid) if driver.is_alive() else None
            )

    def _check(self, seed, output, is_finished):
        """At any time, each part is the clean run's. With `_SUCCESS`, all are there."""
        (folder := OutputFolder(output)).read()
        names = sorted(name for name in folder.store.names(output) if name.startswith("part-"))
        parts = [pq.read_table(folder.store.open(f"{output}/{name}")) for name in names]
        firsts = [part["id"][0].as_py() for part in parts]
        assert firsts == sorted(set(firsts)), f"seed {seed}: parts are repeated or out of order"
        for first, part in zip(firsts, parts, strict=True):
            assert part.equals(self._clean.slice(first, SHARD_ROWS)), f"seed {seed}: a part differs"
        if is_finished or folder.succeeded:
            assert folder.succeeded, f"seed {seed}: no _SUCCESS"
            assert pa.concat_tables(parts).equals(self._clean), f"seed {seed}: rows are missing"
            assert sum(folder.failed.values()) == self._clean["y"].null_count, f"seed {seed}: failures are miscounted"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0, help="of the first run")
    options, totals = parser.parse_args(), {}
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    os.environ.pop("RAY_ADDRESS", None)
    with tempfile.TemporaryDirectory() as name, object_store.running(Path(tempfile.mkdtemp(dir=name))) as s3:
        os.environ.update(s3.environment, DISTINFER_CACHE=f"{name}/cache")
        with ray_cluster.running(f"{name}/cluster_cache") as (address, os.environ["RAY_AUTH_TOKEN"]):
            chaos = Chaos(tempfile.mkdtemp(dir=name))
            s3.create()
            for seed in range(options.seed, options.seed + options.runs):
                on_ray, on_s3, started = seed % 10 == 9, seed % 4 == 3, time.monotonic()
                kind = f"{'Ray' if on_ray else 'one process'}, {'S3' if on_s3 else 'disk'}"
                tally = chaos.run(seed, s3 / "chaos" if on_s3 else name, address if on_ray else None)
                totals[kind] = totals.get(kind, Counter()) + tally
                print(f"seed {seed} on {kind}: {time.monotonic() - started:.1f} s, {dict(tally)}", flush=True)
    for kind, tally in totals.items():
        print(f"{kind}: {', '.join(f'{count} {what}' for what, count in tally.items())}")
    print(f"all {options.runs} runs equal the clean one")


if __name__ == "__main__":
    main()
