"""A binding at work: windows to the model's inputs, and its outputs to the output's rows."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
import pyarrow as pa

from distinfer.data.arrays import as_ragged
from distinfer.data.binding import ERROR_COLUMN, Binding
from distinfer.data.feeds.base import Workshop
from distinfer.data.fetches import Scored
from distinfer.data.reader import Window
from distinfer.errors import JobFailed, one_line
from distinfer.program.signature import is_exotic
from distinfer.runtime.rows import Array, Index, Ragged, RowSet
from distinfer.runtime.scoring import ChunkedRows, Layout, Outcome, in_row_order, isolate


class RowEncoder:
    def __init__(self, binding: Binding, workshop: Workshop) -> None:
        self._table_rows, self._kind = binding.table_rows, ChunkedRows if binding.is_chunked else RowSet
        self._encoders = [feed.open(workshop) for feed in binding.feeds]

    def __call__(self, window: Window) -> RowSet:
        rows = self._kind(window.count)
        for encode in self._encoders:
            encode(window, rows)
        for name, tensors in rows.tensors.items():  # the graph takes bfloat16 and float8 as float32
            if isinstance(tensors, Ragged) and is_exotic(tensors.values.dtype):
                tensors.values = tensors.values.astype(np.float32)
            elif isinstance(tensors, np.ndarray) and is_exotic(tensors.dtype):
                rows.tensors[name] = tensors.astype(np.float32)
        # TensorRT would answer an id beyond its table with zeros, where the CPU raises.
        for name in self._table_rows.keys() & rows.tensors.keys():
            ids, size = as_ragged(rows.tensors[name]), self._table_rows[name]
            if (outside := (ids.values >= size) | (ids.values < -size)).any():
                before = np.concatenate([[0], np.cumsum(outside)])
                guilty = np.flatnonzero(before[ids.starts + ids.sizes] > before[ids.starts])
                rows.fail(guilty, f"'{name}' holds an id outside the model's table of {size}")
        return rows


class RowDecoder:
    """Without `schema`, each fetched column takes the type that it comes in."""

    def __init__(self, binding: Binding, workshop: Workshop, layouts: Mapping[str, Layout]) -> None:
        self._binding = binding
        self._layouts = {name: layouts[name] for name in binding.edits.written}
        self._decoders = {
            fetch.name: (fetch.open_for_chunks if binding.is_chunked else fetch.open)(workshop, layouts)
            for fetch in binding.fetches
        }

    def __call__(
        self, window: Window, rows: RowSet, scored: Sequence[Outcome[dict[str, Array]]], schema: pa.Schema | None
    ) -> pa.Table:
        pieces = [piece for batch in scored for piece in batch.pieces]
        for batch in scored:
            rows.errors |= batch.errors
        outputs = {name: in_row_order(pieces, name, layout, rows) for name, layout in self._layouts.items()}
        results, fetched = Scored(window, outputs), {}
        if isinstance(rows, ChunkedRows):
            in_order = RowSet(rows.count, outputs).take(np.argsort(rows.owners, kind="stable")).tensors
            results, rows = Scored(window, in_order, np.sort(rows.owners)), rows.whole_rows()
        for name, decode in self._decoders.items():
            outcome = isolate(partial(decode, results), rows.good())
            rows.errors |= outcome.errors
            fetched[name] = outcome.pieces

        good = rows.good()
        fields = [window.table.field(name) for name in self._binding.keep]
        columns = [window.table[name] for name in self._binding.keep]
        for name, parts in fetched.items():
            kinds = [pa.schema([(name, array.type)]) for _, array in parts] or [pa.schema([(name, pa.null())])]
            try:
                fields.append((schema or pa.unify_schemas(kinds, promote_options="permissive")).field(name))
                columns.append(_column(parts, fields[-1].type, good, rows.count))
            except pa.ArrowException as error:
                advice = "return a pyarrow array with an explicit type"
                raise JobFailed(
                    f"its type differs between rows ({one_line(error)}); {advice}", ("fetch", name)
                ) from None
        # A reason may quote a file's name that is not UTF-8.
        reasons = {row: reason.encode(errors="backslashreplace") for row, reason in rows.errors.items()}
        errors = (
            pa.array(map(reasons.get, range(rows.count)), pa.string()) if reasons else pa.nulls(rows.count, pa.string())
        )
        return pa.table([*columns, errors], schema=schema or pa.schema([*fields, (ERROR_COLUMN, pa.string())]))


def _column(parts: list[tuple[Index, pa.Array]], kind: pa.DataType, good: Index, count: int) -> pa.Array:
    """The parts' values in the good rows, and nulls in all others."""
    if not parts:
        return pa.nulls(count, kind)
    arrays = [_as_type(array, kind) for _, array in parts]
    values = arrays[0] if len(arrays) == 1 else pa.concat_arrays(arrays)
    if len(good) == count:
        return values
    positions, failed = np.zeros(count, np.int64), np.ones(count, bool)
    positions[np.concatenate([index for index, _ in parts])] = np.arange(len(values))
    failed[good] = False
    return values.take(pa.array(positions, mask=failed))


def _as_type(array: pa.Array, kind: pa.DataType) -> pa.Array:
    if array.type == kind:
        return array
    # A cast alone would drop the fields of a struct, or turn numbers into text.
    pair = [pa.schema([("value", array.type)]), pa.schema([("value", kind)])]
    if pa.unify_schemas(pair, promote_options="permissive").field(0).type != kind:
        raise pa.ArrowInvalid(f"{array.type} here, {kind} in the sample")
    return array.cast(kind)
