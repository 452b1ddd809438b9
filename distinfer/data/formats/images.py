"""Image files, each of which is one row."""

from collections.abc import Iterator, Sequence

import pyarrow as pa

from distinfer.data.arrays import one_value
from distinfer.data.formats.base import Contents, Format, ReadBlocks
from distinfer.data.input_file import InputFile
from distinfer.data.storage import Stamp, Store
from distinfer.job.storage import Input

_SCHEMA = pa.schema([("path", pa.string()), ("image", pa.binary())])


class Images(Format):
    def inspect(self, store: Store, listed: Stamp, options: Input) -> Contents:
        """From the listing alone, as there may be millions."""
        oversized = {"image": listed.size} if listed.size > options.max_row_size else {}
        return Contents(listed, _SCHEMA, (1,), listed.size, oversized=oversized)

    def open(self, file: InputFile, source: pa.NativeFile, wanted: pa.Schema) -> ReadBlocks:
        def read(numbers: Sequence[int]) -> Iterator[pa.RecordBatch]:
            data = source.read_at(source.size(), 0) if "image" in wanted.names else b""
            yield pa.RecordBatch.from_arrays([one_value(file.stamp.path), one_value(data)], schema=_SCHEMA)

        return read
