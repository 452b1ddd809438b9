"""Times two ranks with one core each, beside the whole model on one core."""

import argparse
import os
import statistics
import tempfile

import numpy as np

from benchmarks.materials import EMBED, minilm
from benchmarks.submitting import timed
from tests.support import data
from tests.support.jobs import Workspace

SHARDS = 16


def steady_rate(work: Workspace, rows: int) -> float:
    """From the times at which parts were written, less the first and last two, when not all ranks are at work."""
    times = sorted(part.stat().st_mtime for part in work.parts())[2:-2]
    return rows / SHARDS / np.polyfit(range(len(times)), np.subtract(times, times[0]), 1)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--texts", type=int, default=2400)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    cores = sorted(os.sched_getaffinity(0))[:2]
    cases = {
        "one core": (cores[:1], "parallel.replicas=1"),
        "two stages": (cores, "parallel.pipeline=2"),
        "two replicas": (cores, "parallel.replicas=2"),
        "two tensor ranks": (cores, "parallel.tensor=2"),
    }
    rates: dict[str, list[tuple[float, float]]] = {name: [] for name in cases}
    with tempfile.TemporaryDirectory() as folder:
        os.environ["DISTINFER_CACHE"] = f"{folder}/cache"
        # The same lengths in each shard, so that all parts take equally long.
        table = {"text": data.texts(options.texts // SHARDS, mean_words=57, most_words=400) * SHARDS}
        shard = {"rows": options.texts // SHARDS}
        work = Workspace(folder).define(str(minilm()), table, keep=[], shard=shard, **EMBED)
        for _ in range(options.rounds):
            for name, (allowed, override) in cases.items():
                os.sched_setaffinity(0, allowed)  # the job and its Ray inherit it
                summary = timed(work, override)[1]
                rates[name].append((steady_rate(work, summary["rows"]), summary["rows"] / summary["scoring_seconds"]))
    for name, found in rates.items():
        steady, with_ends = (np.array(found) / rates["one core"]).T
        print(
            f"{name}: {statistics.median(rate for rate, _ in found):.1f} rows/s, {np.median(steady):.2f}x "
            f"({steady.min():.2f} to {steady.max():.2f}); with both ends {np.median(with_ends):.2f}x"
        )


if __name__ == "__main__":
    main()
