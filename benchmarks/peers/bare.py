"""No runner: a thread for each file reads, scores and writes it, with no check, no commit and no resuming.

With the setting `engine`, it prints how long the engine alone takes on ready-made batches.
"""

import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.peers.functions import Task, batches, engine, score


def main(task: Task) -> None:
    def score_file(path: Path) -> None:
        pieces = [
            pa.table({"id": batch["id"], "result": score(task, batch.select(task.columns).columns)})
            for batch in pq.ParquetFile(path).iter_batches(task.rows_a_call, use_threads=False)
        ]
        pq.write_table(pa.concat_tables(pieces), Path(task.output, path.name), use_dictionary=False)

    run, files = engine(task), sorted(Path(task.input).iterdir())
    with ThreadPoolExecutor(task.workers) as pool:
        if task.settings.get("engine"):
            table = pa.concat_tables(pq.ParquetFile(path).read(list(task.columns)) for path in files)
            ready = [inputs for _, inputs in batches(task, table.combine_chunks().columns)]
            started = time.perf_counter()
            list(pool.map(lambda inputs: len(run(*inputs)), ready))
            print(time.perf_counter() - started)
        else:
            Path(task.output).mkdir()
            list(pool.map(score_file, files))


if __name__ == "__main__":
    main(Task.given())
