"""Opens an output folder's parts as one table."""

import os
from collections.abc import Sequence

import pyarrow as pa

from distinfer.data.dataset import Dataset
from distinfer.data.reader import Reader
from distinfer.data.shards import Segment
from distinfer.errors import Refused, suggest
from distinfer.job.storage import Input, Output, StoreOptions

_WINDOW_ROWS = 1 << 20


def read_output(output: Output, columns: Sequence[str] | None = None, limit: int | None = None) -> pa.Table:
    options = {name: getattr(output, name) for name in StoreOptions.model_fields}
    dataset = Dataset(Input.model_validate({"path": output.path, **options}), os.devnull, limit)
    for name in columns or ():
        if name not in dataset.columns:
            raise Refused(f"the output has no column '{name}'; {suggest(name, dataset.columns)}")
    schema = dataset.schema(dataset.columns if columns is None else columns)
    windows = Reader(schema).windows((Segment(file, 0, file.rows) for file in dataset.files if file.rows), _WINDOW_ROWS)
    return pa.concat_tables([schema.empty_table(), *(window.table for window in windows)])
