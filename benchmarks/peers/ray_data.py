"""Ray Data. On a CPU its tasks keep their model, so reading, scoring and writing fuse into one operator."""

import pyarrow as pa
import ray

from benchmarks.peers.functions import Task, pixels_of, score


def scored(batch: pa.Table, task: Task) -> pa.Table:
    return pa.table({"id": batch["id"], "result": score(task, [batch[name] for name in task.columns])})


def decoded(batch: pa.Table) -> dict:
    return {"id": batch["id"].to_numpy(), "pixels": pixels_of(batch["image"])}


class Scorer:
    def __call__(self, batch: pa.Table | dict, task: Task) -> pa.Table:
        if task.kind == "images":
            return pa.table({"id": batch["id"], "result": score(task, [batch["pixels"]])})
        return scored(batch, task)


def main(task: Task) -> None:
    ray.init(include_dashboard=False, log_to_driver=False)
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = False
    context.use_datasource_v2 = False  # the newer reader joins small files into one block, which leaves cores idle
    rows = ray.data.read_parquet(task.input, **task.settings)
    options = {"batch_size": task.rows_a_call, "fn_kwargs": {"task": task}, "zero_copy_batch": True}
    if task.torch:
        if task.kind == "images":
            rows = rows.map_batches(decoded, batch_size=task.rows_a_call, batch_format="pyarrow")
        rows = rows.map_batches(
            Scorer,
            batch_format="numpy" if task.kind == "images" else "pyarrow",
            compute=ray.data.ActorPoolStrategy(size=task.workers),
            num_gpus=0.99 / task.workers if task.torch == "cuda" else 0,
            num_cpus=0,  # the cores are for reading, decoding and writing
            **options,
        )
    else:
        rows = rows.map_batches(scored, batch_format="pyarrow", **options)
    rows.write_parquet(task.output, use_dictionary=False)


if __name__ == "__main__":
    main(Task.given())
