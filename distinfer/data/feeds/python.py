"""Feeds what the user's own step makes of a record batch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from distinfer.cache import FileSet
from distinfer.data.feeds.base import Encoder, Feed, Workshop
from distinfer.data.feeds.conform import add_mask, conform, padding_for
from distinfer.data.reader import Window
from distinfer.data.steps import Step
from distinfer.errors import JobFailed, RowFault, listing, one_line
from distinfer.program.signature import TensorSpec
from distinfer.runtime.rows import Index, Ragged, RowSet
from distinfer.runtime.scoring import isolate


@dataclass(frozen=True)
class PythonRows(Feed):
    sample_rows: ClassVar[int] = 32

    step: Step
    to: tuple[TensorSpec, ...]
    pad: dict[str, Any]
    masks: dict[str, TensorSpec]  # that pooling needs, by the input that each marks

    @property
    def files(self) -> tuple[FileSet, ...]:
        return (self.step.files,)

    def open(self, workshop: Workshop) -> Encoder:
        return partial(self._encode, workshop.resources.enter_context(self.step.opened(workshop.cache)))

    def _encode(self, function: Callable[..., Any], window: Window, rows: RowSet) -> None:
        batch = window.batch(self.columns)

        def call(index: Index) -> dict[str, Ragged]:
            return self._tensors(function(batch.slice(index[0], len(index))), len(index))

        outcome = isolate(call, np.arange(rows.count))
        for row, reason in outcome.errors.items():
            rows.fail([row], reason)
        for spec in self.to:
            if spec.name in self.pad:
                rows.padding[spec.name] = padding_for(spec, self.pad[spec.name])
            if outcome.pieces:
                pieces = [(index, tensors[spec.name]) for index, tensors in outcome.pieces]
                conform(self._joined(pieces, rows.count), spec, rows, f"'{spec.name}' from {self.step.name}")
                if spec.name in self.masks:
                    add_mask(self.masks[spec.name], spec.name, rows)

    def _tensors(self, result: Any, count: int) -> dict[str, Ragged]:
        names = [spec.name for spec in self.to]
        if not isinstance(result, Mapping) or set(result) != set(names):
            given = f"the keys {listing(result)}" if isinstance(result, Mapping) else f"a {type(result).__name__}"
            raise JobFailed(
                f"{self.step.name} returned {given}, but must return a dict of {listing(names)}", self.step.at
            )
        return {spec.name: self._ragged(result[spec.name], spec, count) for spec in self.to}

    def _ragged(self, given: Any, spec: TensorSpec, count: int) -> Ragged:
        """A fault that some row may cause is raised as that row's, so that the others are scored."""
        try:
            given = given.to_pylist() if isinstance(given, pa.Array | pa.ChunkedArray) else given
            if isinstance(given, list | tuple):
                ragged = Ragged.of([np.asarray(row) for row in given])
            else:
                ragged = Ragged.of_dense(np.asarray(given))
        except (TypeError, ValueError) as error:
            raise RowFault(f"{self.step.name} returned no tensors for '{spec.name}': {one_line(error)}") from None
        if len(ragged) != count:
            raise RowFault(f"{self.step.name} returned {len(ragged)} rows of '{spec.name}' for {count}")
        is_text = ragged.values.dtype.kind in "OU" and all(isinstance(value, str) for value in ragged.values)
        if not (is_text if spec.dtype == "object" else ragged.values.dtype.kind in "biuf"):
            raise RowFault(f"{self.step.name} returned a null or a value of the wrong kind for '{spec.name}' ({spec})")
        return ragged

    def _joined(self, pieces: list[tuple[Index, Ragged]], count: int) -> Ragged:
        """A failed row gets the first row's tensor, as its placeholder."""
        if len(pieces[0][0]) == count:
            return pieces[0][1]
        arrays = [pieces[0][1][0]] * count
        for index, ragged in pieces:
            for position, row in enumerate(index):
                arrays[row] = ragged[position]
        if len({array.ndim for array in arrays}) > 1:
            raise JobFailed(f"{self.step.name} returned tensors whose rank depends on the batch", self.step.at)
        return Ragged.of(arrays)
