"""Reads an input as a job does, without a model."""

import pyarrow as pa

from distinfer.data.dataset import Dataset
from distinfer.data.reader import Reader
from distinfer.data.shards import cut
from distinfer.job.source import JobSource


def source(path, **options):
    return JobSource({"model": "unused", "input": {"path": path, **options}, "output": "unused"}).job.input


def dataset(path, **options):
    return Dataset(source(path, **options), "/unused")


def windows(found, columns=None, shard_rows=1 << 20):
    reader = Reader(found.schema(found.columns if columns is None else columns))
    for segments in cut(found.files, shard_rows):
        yield from reader.windows(segments, 65_536)


def read(path, columns=None, shard_rows=1 << 20, **options):
    return pa.concat_tables(window.table for window in windows(dataset(path, **options), columns, shard_rows))
