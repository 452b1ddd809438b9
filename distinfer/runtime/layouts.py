"""Finds, by trying other sizes and other padding, which axes of an output vary and which hold padding."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from distinfer.errors import Refused, RowFault
from distinfer.program.edits import POOLING_STEPS, Tail
from distinfer.runtime.rows import Padding, Row
from distinfer.runtime.sample import Sample, resized
from distinfer.runtime.scoring import Layout

# Scores one row, padded only up to a fixed length.
Alone = Callable[[Row, Mapping[str, Padding]], Row]
_OVER_LAST_AXIS = ("normalize", "softmax", "argmax", "top_k")


def find_layouts(alone: Alone, sample: Sample, expected: Sequence[Row], tails: Sequence[Tail]) -> dict[str, Layout]:
    seen = list(zip(sample.rows, expected, strict=True))
    for probe in _probes(sample):  # the sample may happen to have one shape only
        with suppress(RowFault):
            seen.append((probe, alone(probe, sample.padding)))
    names = dict.fromkeys(name for tail in tails for name in tail.outputs)
    layouts = {name: _layout(name, seen, sample) for name in names}
    for tail in tails if any(map(sample.is_fixed, sample.padding)) else ():
        if source := _fixed_source(alone, sample, tail.source.value):
            for name in _keeping_tokens(tail, expected[0][tail.source.value].ndim):
                layout = layouts[name]
                layouts[name] = replace(layout, shape=(None, *layout.shape[1:]), follows={**layout.follows, 0: source})
    for tail in (tail for tail in tails if tail.length):
        for name in {*tail.written, tail.checked} - {tail.length}:
            layout = layouts[name]
            follows = {axis: source for axis, source in layout.follows.items() if axis}
            layouts[name] = replace(layout, shape=(None, *layout.shape[1:]), follows=follows, length=tail.length)
    return layouts


def blanked(row: Row, sample: Sample) -> Row:
    """With zeros for its pixels and floats, in which a model finds fewer boxes or the like than in a real row."""
    blank = [name for name, array in row.items() if name not in sample.padding and array.dtype.kind in "fu"]
    return row | {name: np.zeros_like(row[name]) for name in blank}


def _probes(sample: Sample) -> Iterator[Row]:
    """A small row blanked, and with one size changed: in all inputs that share it, and in each feed's own."""
    yield blanked(row := sample.filled[0], sample)
    families = [family for family in sample.families() if not sample.is_fixed(family[0]) and row[family[0]].ndim]
    lengths = sorted({len(row[family[0]]) for family in families})
    alike = [tuple(name for family in families for name in family if len(row[name]) == length) for length in lengths]
    for names in dict.fromkeys([*alike, *families]):
        length = len(row[names[0]])
        yield from (resized(row, names, 0, size) for size in sorted({length - 1, length + 1, 2 * length} - {0}))
    for name in sample.varying:
        for axis, length in list(enumerate(row[name].shape))[1:]:
            yield from (resized(row, [name], axis, size) for size in sorted({length + 1, 2 * length}))


def _layout(name: str, seen: list[tuple[Row, Row]], sample: Sample) -> Layout:
    arrays = [outputs[name] for _, outputs in seen]
    if len({array.ndim for array in arrays}) > 1:
        raise Refused(f"the rank of '{name}' differs between rows, so it has no column type", ("fetch",))
    shape: list[int | None] = []
    follows: dict[int, str] = {}
    for axis in range(arrays[0].ndim):
        sizes = [array.shape[axis] for array in arrays]
        shape.append(sizes[0] if len(set(sizes)) == 1 else None)
        for source in sample.padding if shape[-1] is None else ():
            if not sample.is_fixed(source) and sizes == [len(row[source]) for row, _ in seen]:
                follows.setdefault(axis, source)
    return Layout(arrays[0].dtype.name, tuple(shape), follows)


def _fixed_source(alone: Alone, sample: Sample, name: str) -> str | None:
    """The input of fixed length whose tokens the output's first axis holds. Equal sizes alone would not prove it."""
    for family in (family for family in sample.families() if sample.is_fixed(family[0])):
        fixed, row = sample.padding[family[0]].length or 0, sample.filled[-1]
        length = min(len(row[family[0]]), fixed // 2)
        with suppress(RowFault):
            row = resized(row, family, 0, length)
            plain = alone(row, sample.padding)[name]
            if not length or plain.shape[:1] != (fixed,):
                continue
            others = [alone(row, padding)[name] for padding in sample.other_paddings(family)]
            moved = np.any([(other != plain).reshape(fixed, -1).any(axis=1) for other in others], axis=0)
            is_blanked = not plain[length:].any() and plain[length - 1].any()
            if not moved[:length].any() and (moved[length:].any() or is_blanked):
                return family[0]
    return None


def _keeping_tokens(tail: Tail, axes: int) -> Sequence[str]:
    """Those of the tail's outputs that still have the axis of tokens which its tensor has."""
    for step, _ in tail.steps:
        if step in POOLING_STEPS:
            return ()
        if step in _OVER_LAST_AXIS and axes == 1:
            cause = "would take in the padding, since the model's length is fixed"
            raise Refused(f"'{step}' {cause}; fetch the scores and leave that step out", ("fetch", tail.name, "apply"))
    return list(dict.fromkeys(name for name in (*tail.written, tail.checked) if name != tail.length))
