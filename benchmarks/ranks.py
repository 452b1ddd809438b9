"""Times two stages and two replicas, with one core each, beside the whole model on one core."""

import argparse
import os
import statistics
import tempfile

from benchmarks.overhead import MAX_LENGTH, minilm, timed
from tests.support import data
from tests.support.jobs import EMBED, Workspace


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--texts", type=int, default=3200)
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    cores = sorted(os.sched_getaffinity(0))[:2]
    cases = {
        "one core": (cores[:1], "parallel.replicas=1"),
        "two stages": (cores, "parallel.pipeline=2"),
        "two replicas": (cores, "parallel.replicas=2"),
        "two tensor ranks": (cores, "parallel.tensor=2"),
    }
    rates: dict[str, list[float]] = {name: [] for name in cases}
    with tempfile.TemporaryDirectory() as folder:
        os.environ["DISTINFER_CACHE"] = f"{folder}/cache"
        table = {"text": data.texts(options.texts, mean_words=57, most_words=400)}
        feed, shard = [{"text": "text", "max_length": MAX_LENGTH}], {"rows": options.texts // 16}
        work = Workspace(folder).define(str(minilm()), table, feed=feed, fetch=EMBED["fetch"], keep=[], shard=shard)
        for _ in range(options.rounds):
            for name, (allowed, override) in cases.items():
                os.sched_setaffinity(0, allowed)  # the job and its Ray inherit it
                rates[name].append(options.texts / timed(work, override)[1]["scoring_seconds"])
    for name, found in rates.items():
        ratios = [rate / alone for rate, alone in zip(found, rates["one core"], strict=True)]
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"{name}: {statistics.median(found):.1f} rows/s, {statistics.median(ratios):.2f}x ({spread})")


if __name__ == "__main__":
    main()
