"""Daft, on its own engine for one machine."""

import daft
import pyarrow as pa

from benchmarks.peers.functions import Task, pixels_of, score

TYPES = {
    "tabular": daft.DataType.float32(),
    "text": daft.DataType.fixed_size_list(daft.DataType.float32(), 384),
    "images": daft.DataType.int64(),
}
PIXELS = daft.DataType.fixed_size_list(daft.DataType.uint8(), 224 * 224 * 3)


def main(task: Task) -> None:
    on_gpu = task.torch == "cuda"
    apart = {"max_concurrency": task.workers} if task.torch else {"use_process": False}
    decodes_first = task.kind == "images" and task.torch

    @daft.func.batch(return_dtype=PIXELS, batch_size=task.rows_a_call, use_process=False)
    def decoded(images):
        return pa.FixedSizeListArray.from_arrays(pixels_of(images.to_arrow()).ravel(), PIXELS.size)

    @daft.cls(gpus=0.99 / task.workers if on_gpu else 0, **apart)
    class Scorer:
        @daft.method.batch(return_dtype=TYPES[task.kind], batch_size=task.rows_a_call)
        def score(self, *columns):
            arrays = [column.to_arrow() for column in columns]
            return score(task, [arrays[0].flatten().to_numpy().reshape(-1, 224, 224, 3)] if decodes_first else arrays)

    daft.set_execution_config(maintain_order=False, **task.settings)
    columns = [daft.col(name) for name in task.columns]
    result = Scorer().score(*[decoded(*columns)] if decodes_first else columns)
    daft.read_parquet(task.input).select("id", result.alias("result")).write_parquet(task.output)


if __name__ == "__main__":
    main(Task.given())
