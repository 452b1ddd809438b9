"""Chooses the size of batches from the sample, and describes the batches that will come."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from distinfer.errors import Refused
from distinfer.job.schema import Batch
from distinfer.runtime.batching import BatchRules, Mode, token_counts
from distinfer.runtime.reference import Reference
from distinfer.runtime.rows import Array, Row, RowSet
from distinfer.runtime.sample import resized
from distinfer.runtime.variant import Variant

if TYPE_CHECKING:
    from distinfer.analysis.shape_ranges import Workload

# A CPU core does best on what fits its cache; a GPU needs enough to fill it.
_TOKENS = {False: 512, True: 16_384}
_TOKENS_OF_A_COSTLY_BATCH = 1024  # ranks send messages for each, and OpenVINO compiles for each new shape
_BATCH_BYTES = {False: 512 << 10, True: 32 << 20}
_MOST_ROWS = {False: 4096, True: 16_384}
_TINY_MODEL_BYTES = 1 << 20  # so cheap that a small batch would be all overhead
_OUTPUT_BYTES = _WINDOW_BYTES = 64 << 20
_WINDOW_BYTES_A_CORE = 5 << 20  # enough to keep a CPU busy, where nothing is sorted
_SORTED_ROWS = {False: 4096, True: 32_768}
_MOST_WINDOW_ROWS = 65_536
_PYTHON_WINDOW_ROWS = 4096  # a step may be slow, and shows no progress inside a window
_SHORTEST_BUCKET, _BUCKET_RATIO = 32, 4


def mean_bytes(rows: list[Row]) -> int:
    return max(1, sum(array.nbytes for row in rows for array in row.values()) // len(rows))


def batch_rules(
    wish: Batch, reference: Reference, sequences: tuple[str, ...], weight_bytes: int, variant: Variant, ranks: int
) -> BatchRules:
    fixed_rows, on_gpu = reference.fixed_rows, variant.on_gpu
    if wish.tokens and not sequences:
        raise Refused("this job feeds no text or lists, so give {rows: N}", ("batch", "tokens"))
    if fixed_rows and wish.rows not in (None, fixed_rows):
        raise Refused(f"the model's batch size is fixed at {fixed_rows}", ("batch", "rows"))
    if fixed_rows or reference.mode is Mode.SINGLE:
        return BatchRules(reference.mode, reference.fewest_rows, reference.fewest_rows, None, sequences)
    budget = _TOKENS[on_gpu or weight_bytes < _TINY_MODEL_BYTES]
    budget = max(budget, _TOKENS_OF_A_COSTLY_BATCH) if ranks > 1 or variant.backend == "openvino" else budget
    tokens = wish.tokens or (budget if sequences and not wish.rows else None)
    fitting = _OUTPUT_BYTES // mean_bytes(reference.expected)
    if not tokens:
        fitting = min(fitting, _BATCH_BYTES[on_gpu] // mean_bytes(reference.sample.rows))
    rows = wish.rows or min(_MOST_ROWS[on_gpu], _power_of_two(fitting))
    return BatchRules(reference.mode, max(rows, reference.fewest_rows), reference.fewest_rows, tokens, sequences)


def window_rows(reference: Reference, rules: BatchRules, on_gpu: bool, cores: int, has_python: bool) -> int:
    """How many rows are sorted together: enough to keep padding low, within a bound on memory."""
    most_bytes = _WINDOW_BYTES if on_gpu or rules.sequences else min(_WINDOW_BYTES, cores * _WINDOW_BYTES_A_CORE)
    fitting = most_bytes // (mean_bytes(reference.sample.rows) + mean_bytes(reference.expected))
    rows = max(1, min(fitting, _SORTED_ROWS[on_gpu] if rules.sequences else _MOST_WINDOW_ROWS))
    rows = min(rows, _PYTHON_WINDOW_ROWS) if has_python else rows
    return rows if rules.tokens else max(1, rows // rules.most_rows) * rules.most_rows


def buckets(reference: Reference, longest: int | None) -> tuple[int, ...]:
    """Four lengths to each doubling, up to the longest that the model is known to take."""
    if not any(padding.length is None for padding in reference.sample.padding.values()):
        return (1,)
    longest = longest or max(len(row[name]) for row in reference.sample.rows for name in reference.sample.padding)
    lengths = [16]
    while lengths[-1] < longest:
        lengths.append(lengths[-1] + max(8, _power_of_two(lengths[-1]) // 4))
    return (*lengths[:-1], longest) if reference.takes_length(longest) else (1,)


def mask_probes(reference: Reference, masks: Sequence[str], longest: int | None) -> list[dict[str, Array]]:
    """Small batches of the shortest and longest shape, with rows of many lengths. None where shapes are unbounded."""
    sample = reference.sample
    row, free = sample.filled[-1], [name for name in sample.padding if not sample.is_fixed(name)]
    if any(name not in sample.padding for name in sample.varying if len({r[name].shape for r in sample.rows}) > 1):
        return []
    if free and not (longest and len(sample.families()) == 1):
        return []
    probes, count = [], reference.fixed_rows or 2
    for size in sorted({min(5, longest), longest}) if free and longest else [0]:
        batch = RowSet.of([resized(row, free, 0, size)] * count, sample.padding).batch(np.arange(count))
        for turn in range(0, 4, count) if masks else [0]:
            probes.append(probe := dict(batch))
            for name in masks:
                full = batch[name].shape[1]
                lengths = np.resize(np.roll(np.maximum([full, 1, full // 2, full - 1], 1), -turn), (count, 1))
                probe[name] = (np.arange(full) < lengths).astype(batch[name].dtype)
    return probes


def workload(reference: Reference, rules: BatchRules, longest: int | None) -> Workload:
    """The batches that will come. `longest` is the limit on a text's tokens, if there is one.

    Padded inputs get a family for each band of lengths: one for all would have to hold most rows at most length.
    """
    from distinfer.analysis.observer import Example
    from distinfer.analysis.shape_ranges import Envelope, Workload

    sample = reference.sample
    rows = sample.filled

    def example(pick: str, length: int, count: int | None = None) -> Example:
        row = {}
        for name, array in rows[len(rows) // 2].items():
            shapes = np.array([other[name].shape for other in rows], np.int64).reshape(len(rows), -1)
            shape = list({"low": shapes.min(axis=0), "typical": array.shape, "high": shapes.max(axis=0)}[pick])
            if name in sample.padding:
                shape[0] = sample.padding[name].length or length
            row[name] = np.resize(array, shape)
        return Example(row, count or rules.rows_at(length))

    tokens = token_counts(RowSet.of(rows, sample.padding), rules.sequences)
    shortest, usual, most = max(1, int(tokens.min())), max(1, int(np.median(tokens))), max(1, int(tokens.max()))
    typical = example("typical", usual)
    if all(padding.length for padding in sample.padding.values()):
        only = Envelope(
            example("low", shortest, rules.fewest_rows), typical, example("high", most, rules.rows_at(shortest))
        )
        return Workload([only], typical, example("high", most))

    longest = longest or max(_SHORTEST_BUCKET, 2 * _power_of_two(most))
    longest = longest if reference.takes_length(longest) else most
    low = 1 if reference.takes_length(1) else min(shortest, longest)
    smallest, families, high = example("low", low, rules.fewest_rows), [], _SHORTEST_BUCKET
    while low <= longest:
        if (high := min(high, longest)) >= low:
            middle = example("typical", max(low, high // 2))
            families.append(Envelope(smallest, middle, example("high", high, rules.rows_at(low))))
            low = high + 1
        high *= _BUCKET_RATIO
    return Workload(families, typical, example("high", longest))


def _power_of_two(number: int) -> int:
    """Rounds down, so that similar data gives the same engines."""
    return 1 << max(number, 1).bit_length() - 1
