"""Gives an output without rows one part all the same, since most readers refuse a folder that has none."""

from dataclasses import replace

import pyarrow as pa

from distinfer.data.binding import ERROR_COLUMN, Binding
from distinfer.data.output.folder import OutputFolder, StagedPart
from distinfer.data.output.state import StoredShard
from distinfer.data.output.writers import open_part
from distinfer.data.shards import keys_between
from distinfer.job.storage import Output


def add_part_if_empty(folder: OutputFolder, output: Output, binding: Binding) -> None:
    """Call it once the state is stored. Without a row to run, the fetched columns have the null type."""
    if folder.state is None or folder.state.shards:
        return
    (key,) = keys_between(None, None, 1)
    fetched = [(fetch.name, pa.null()) for fetch in binding.fetches]
    schema = pa.schema([*map(binding.schema.field, binding.keep), *fetched, (ERROR_COLUMN, pa.string())])
    folder.begin(replace(folder.state, shards=[StoredShard(key, ())]), set())
    with open_part(f"{folder.staging}/{key}.tmp", output, schema, folder.store):
        pass
    folder.publish(StagedPart(key, f"{key}.tmp", 0, 0, 0, None))
