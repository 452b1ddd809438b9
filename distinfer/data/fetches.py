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
from distinfer.runtime.guards import require_meaningful
from distinfer.runtime.machine import Machine
from distinfer.runtime.rows import Array, Index, Ragged, Tensors
from distinfer.runtime.scoring import Layout


@dataclass(frozen=True)
class Scored:
    """A window's outputs, in order: one entry for each row or, with `owners`, for each chunk."""

    window: Window
    outputs: Mapping[str, Tensors]
    owners: Index | None = None  # each chunk's row

    def chunks_of(self, index: Index) -> Ragged:
        """The entries of each of those rows."""
        assert self.owners is not None
        return Ragged(np.arange(len(self.owners)), np.bincount(self.owners)[:, np.newaxis]).select(index)


# To the values of some of the window's rows. May raise RowFault.
Decoder = Callable[[Scored, Index], pa.Array]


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

    def open_for_chunks(self, workshop: Workshop, layouts: Mapping[str, Layout]) -> Decoder:
        return partial(self._list_chunks, self.open(workshop, layouts))

    def _list_chunks(self, decode: Decoder, scored: Scored, index: Index) -> pa.Array:
        own = scored.chunks_of(index)
        return nested(decode(scored, own.values), own.shapes)


def _rows_of(tensors: Tensors, index: Index) -> Tensors:
    if isinstance(tensors, Ragged):
        return tensors.select(index)
    return tensors if len(index) == len(tensors) else tensors[index]


@dataclass(frozen=True)
class TensorColumn(Fetch):
    labels: tuple[str, ...] | None = None
    keys: tuple[str, ...] | None = None  # one for each score, which make the column a struct

    def open(self, workshop: Workshop, layouts: Mapping[str, Layout]) -> Decoder:
        (tail,) = self.tails
        classes = layouts[tail.checked].shape[-1:]
        if self.labels and classes != (len(self.labels),):
            count = classes[0] if classes else None
            raise JobFailed(
                f"there are {len(self.labels)} labels for {count or 'varying'} scores", ("fetch", self.name)
            )
        return partial(self._decode, layouts, pa.array(self.labels, pa.string()) if self.labels else None)

    def _decode(self, layouts: Mapping[str, Layout], labels: pa.Array, scored: Scored, index: Index) -> pa.Array:
        (tail,), outputs = self.tails, scored.outputs

        def column(name: str, convert: Callable[[Array], pa.Array] = to_arrow) -> pa.Array:
            tensors = _rows_of(outputs[name], index)
            if all(size == 1 for size in layouts[name].shape) and not tail.applies("top_k"):
                if isinstance(tensors, Ragged):
                    cause = "each sampled row had one value, so the column holds no lists, but a later row has"
                    raise JobFailed(f"{cause} another number; set 'length', or use a Python step", ("fetch", self.name))
                return convert(tensors.ravel())
            ragged = as_ragged(tensors)
            return nested(convert(ragged.values), ragged.shapes)

        def named(classes: Array) -> pa.Array:
            return labels.take(to_arrow(classes))

        if self.keys:
            scores = as_ragged(_rows_of(outputs[tail.value], index))
            if (scores.sizes != len(self.keys)).any():
                raise RowFault(f"the model names {len(self.keys)} classes for {scores.sizes[0]} scores")
            by_class = scores.values.reshape(len(index), -1).T
            return pa.StructArray.from_arrays(list(map(to_arrow, by_class)), list(self.keys))
        if not tail.applies("top_k"):
            return column(tail.value, named if self.labels else to_arrow)
        assert tail.classes
        fields = {"indices": column(tail.classes), "values": column(tail.value)}
        fields |= {"labels": column(tail.classes, named)} if self.labels else {}
        return pa.StructArray.from_arrays(list(fields.values()), list(fields))


@dataclass(frozen=True)
class ChunkMean(Fetch):
    """A row's chunks may run in different batches, so their mean and the steps after it are worked out here."""

    rest: TensorColumn

    def open(self, workshop: Workshop, layouts: Mapping[str, Layout]) -> Decoder:
        from distinfer.analysis.job_steps import steps_alone

        layout, (tail,) = layouts[self.tails[0].value], self.rest.tails
        if None in layout.shape:
            cause = "'mean_chunks' needs one shape in all chunks; pool the tokens first"
            raise JobFailed(cause, ("fetch", self.name, "apply"))
        dtype = "float64" if layout.dtype == "float64" else "float32"
        evaluate = Machine(workshop.cache, 1).cpu_backend().evaluate(steps_alone(tail, dtype, layout.shape))
        example = evaluate({tail.tensor: np.ones((1, *(size or 0 for size in layout.shape)), dtype)})
        decode = self.rest.open(workshop, {name: Layout(a.dtype.name, a.shape[1:]) for name, a in example.items()})

        def decode_mean(scored: Scored, index: Index) -> pa.Array:
            own = scored.chunks_of(index)
            if isinstance(chunks := _rows_of(scored.outputs[self.tails[0].value], own.values), Ragged):
                raise RowFault(f"the chunks of '{self.name}' differ in shape")
            sums = np.add.reduceat(chunks, own.starts, axis=0, dtype=np.float64)
            outputs = evaluate({tail.tensor: (sums.T / own.sizes).T.astype(dtype)})
            require_meaningful(outputs, [tail])
            return decode(Scored(scored.window, outputs), np.arange(len(index)))

        return decode_mean

    def open_for_chunks(self, workshop: Workshop, layouts: Mapping[str, Layout]) -> Decoder:
        return self.open(workshop, layouts)


@dataclass(frozen=True)
class PythonColumn(Fetch):
    step: Step

    @property
    def files(self) -> tuple[FileSet, ...]:
        return (self.step.files,)

    def open(self, workshop: Workshop, layouts: Mapping[str, Layout]) -> Decoder:
        return partial(self._decode, workshop.resources.enter_context(self.step.opened(workshop.cache)))

    def _decode(self, function: Callable[..., Any], scored: Scored, index: Index) -> pa.Array:
        window, tensors = scored.window, dict[str, Any]()
        for tail in self.tails:
            found = scored.outputs[tail.value]
            # Copies, since a step that fails is called again on the same rows.
            asked = tail.name.removeprefix(f"{self.name}:")  # for a ZipMap, that is not the tensor's name
            tensors[asked] = [found[row].copy() for row in index] if isinstance(found, Ragged) else found[index]
        batch = window.batch(self.columns)
        if self.columns and (scored.owners is not None or len(index) < window.count):
            batch = batch.take(to_arrow(index if scored.owners is None else scored.owners[index]))
        result = function(tensors, batch)
        if isinstance(result, Mapping | str | bytes | pa.Table | pa.RecordBatch) or result is None:
            raise JobFailed(f"{self.step.name} returned a {type(result).__name__}, not one array", self.step.at)
        try:
            array = result.combine_chunks() if isinstance(result, pa.ChunkedArray) else pa.array(result)
        except (pa.ArrowException, TypeError, OverflowError) as error:
            raise RowFault(f"{self.step.name} returned no Arrow array: {one_line(error)}") from None
        if len(array) != len(index):
            raise RowFault(f"{self.step.name} returned {len(array)} values for {len(index)} rows")
        return array
