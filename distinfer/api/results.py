"""Opens an output folder's parts as one table."""

import os
from collections.abc import Sequence
from contextlib import suppress

import pyarrow as pa

from distinfer.data.dataset import Dataset
from distinfer.data.output.folder import OutputFolder
from distinfer.data.reader import Reader
from distinfer.data.shards import Segment
from distinfer.errors import Refused, suggest
from distinfer.job.address import Address
from distinfer.job.storage import Input, Output, StoreOptions

_WINDOW_ROWS = 1 << 20
_MOST_ROW_BYTES = 1 << 30


def parts_as_input(output: Output, parts: Sequence[str], limit: int | None = None) -> Dataset:
    """They are reached as the output is, with the login and the server that its address names."""
    options = {name: getattr(output, name) for name in StoreOptions.model_fields}
    source = Input.model_validate({"path": output.path, "max_row_size": _MOST_ROW_BYTES, **options})
    if address := Address.parse(output.path):
        query = f"?{address.query}" if address.query else ""
        parts = [f"{output.path.removesuffix(query).rstrip('/')}/{os.path.basename(part)}{query}" for part in parts]
    return Dataset(source.model_copy(update={"path": tuple(parts)}), os.devnull, limit)


def read_output(output: Output, columns: Sequence[str] | None = None, limit: int | None = None) -> pa.Table:
    """Only the job's own parts count, whatever else has been put in the folder."""
    (folder := OutputFolder(output.path, output)).read()
    if not (folder.state and folder.failed):
        raise Refused(f"{folder.path} holds no results any more")
    dataset = parts_as_input(output, [folder.part(key) for key in folder.failed], limit)
    stored = folder.state.schema
    schema = dataset.schema(_known(columns, dataset.columns))
    windows = Reader(schema).windows((Segment(file, 0, file.rows) for file in dataset.files if file.rows), _WINDOW_ROWS)
    table = pa.concat_tables([window.table for window in windows] or [schema.empty_table()])
    return _with_types(table, stored) if stored and ".jsonl" in folder.state.suffix else table


def read_table(table: pa.Table, columns: Sequence[str] | None = None, limit: int | None = None) -> pa.Table:
    return table.select(_known(columns, table.column_names)).slice(0, limit)


def _known(columns: Sequence[str] | None, present: list[str]) -> list[str]:
    for name in columns or ():
        if name not in present:
            raise Refused(f"the output has no column '{name}'; {suggest(name, present)}")
    return present if columns is None else list(columns)


def _with_types(table: pa.Table, stored: pa.Schema) -> pa.Table:
    """JSON has no types of its own. Bytes stay base64 text, since a cast would pass that off as the bytes."""
    for number, name in enumerate(table.column_names):
        if name in stored.names and "binary" not in str(kind := stored.field(name).type):
            with suppress(pa.ArrowException):
                table = table.set_column(number, name, table.column(number).cast(kind))
    return table
