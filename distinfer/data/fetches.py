"""Turns the model's outputs into columns."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from distinfer.cache import FileSet
from distinfer.data.arrays import as_ragged, nested, to_arrow
from distinfer.data.feeds.base import Workshop
from distinfer.data.reader import Window
from distinfer.data.steps import Step
from distinfer.errors import JobFailed, RowFault, one_line
from distinfer.program.edits import Tail
from distinfer.runtime.rows import Array, Index, Ragged, Tensors
from distinfer.runtime.scoring import Layout

# From a window, its outputs and some of its rows, to those rows' values. May raise RowFault.
Decoder = Callable[[Window, Mapping[str, Tensors], Index], pa.Array]


@dataclass(frozen=True)
class Fetch(ABC):
    name: str
    tails: tuple[Tail, ...]
    columns: tuple[str, ...]

    @property
    def files(self) -> tuple[FileSet, ...]:
        return ()

    @abstractmethod
    def open(self, workshop: Workshop, layouts: Mapping[str, Layout]) -> Decoder: ...


def _rows_of(tensors: Tensors, index: Index) -> Tensors:
    if isinstance(tensors, Ragged):
        return tensors.select(index)
    return tensors if len(index) == len(tensors) else tensors[index]


@dataclass(frozen=True)
class TensorColumn(Fetch):
    labels: tuple[str, ...] | None = None

    def open(self, workshop: Workshop, layouts: Mapping[str, Layout]) -> Decoder:
        (tail,) = self.tails
        classes = layouts[tail.checked].shape[-1:]
        if self.labels and classes != (len(self.labels),):
            count = classes[0] if classes else None
            raise JobFailed(
                f"there are {len(self.labels)} labels for {count or 'varying'} scores", ("fetch", self.name)
            )
        return partial(self._decode, layouts, pa.array(self.labels, pa.string()) if self.labels else None)

    def _decode(
        self,
        layouts: Mapping[str, Layout],
        labels: pa.Array,
        window: Window,
        outputs: Mapping[str, Tensors],
        index: Index,
    ) -> pa.Array:
        (tail,) = self.tails

        def column(name: str, convert: Callable[[Array], pa.Array] = to_arrow) -> pa.Array:
            tensors = _rows_of(outputs[name], index)
            if all(size == 1 for size in layouts[name].shape) and not tail.applies("top_k"):
                assert isinstance(tensors, np.ndarray)
                return convert(tensors.ravel())
            ragged = as_ragged(tensors)
            return nested(convert(ragged.values), ragged.shapes)

        def named(classes: Array) -> pa.Array:
            return labels.take(to_arrow(classes))

        if not tail.applies("top_k"):
            return column(tail.value, named if self.labels else to_arrow)
        assert tail.classes
        fields = {"indices": column(tail.classes), "values": column(tail.value)}
        fields |= {"labels": column(tail.classes, named)} if self.labels else {}
        return pa.StructArray.from_arrays(list(fields.values()), list(fields))


@dataclass(frozen=True)
class PythonColumn(Fetch):
    step: Step

    @property
    def files(self) -> tuple[FileSet, ...]:
        return (self.step.files,)

    def open(self, workshop: Workshop, layouts: Mapping[str, Layout]) -> Decoder:
        return partial(self._decode, workshop.resources.enter_context(self.step.opened(workshop.cache)))

    def _decode(
        self, function: Callable[..., Any], window: Window, outputs: Mapping[str, Tensors], index: Index
    ) -> pa.Array:
        tensors: dict[str, Any] = {}
        for tail in self.tails:
            found = outputs[tail.value]
            # Copies, since a step that fails is called again on the same rows.
            tensors[tail.tensor] = [found[row].copy() for row in index] if isinstance(found, Ragged) else found[index]
        batch = window.batch(self.columns)
        result = function(tensors, batch.take(to_arrow(index)) if self.columns and len(index) < window.count else batch)
        if isinstance(result, Mapping | str | bytes | pa.Table | pa.RecordBatch) or result is None:
            raise JobFailed(f"{self.step.name} returned a {type(result).__name__}, not one array", self.step.at)
        try:
            array = result.combine_chunks() if isinstance(result, pa.ChunkedArray) else pa.array(result)
        except (pa.ArrowException, TypeError, OverflowError) as error:
            raise RowFault(f"{self.step.name} returned no Arrow array: {one_line(error)}") from None
        if len(array) != len(index):
            raise RowFault(f"{self.step.name} returned {len(array)} values for {len(index)} rows")
        return array
