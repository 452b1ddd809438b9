"""Gives the draft for each variant: from the cache, or else from a study of the model."""

from __future__ import annotations

import functools
import math
from dataclasses import asdict
from typing import TYPE_CHECKING

from distinfer.cache import digest
from distinfer.data.sampling import Drawn
from distinfer.fleet.order import Draft, WorkOrder
from distinfer.memo import remembered
from distinfer.models.shape_ranges import given_ranges
from distinfer.runtime.machine import Machine
from distinfer.runtime.variant import Variant

if TYPE_CHECKING:
    from distinfer.fleet.study import Study

_USABLE_MEMORY = 0.9


class Drafter:
    def __init__(self, order: WorkOrder, machine: Machine, drawn: Drawn) -> None:
        self._order, self._machine, self._binding, self._drawn = order, machine, order.binding, drawn

    @functools.cached_property
    def study(self) -> Study:
        from distinfer.fleet.study import Study  # a job that has run before needs no ONNX library

        return Study(self._order, self._machine, self._drawn, self._job_key, self._memory)

    @property
    def reference_seconds(self) -> float:
        return self.study.reference_seconds if "study" in vars(self) else 0.0

    @property
    def _memory(self) -> float:
        """The limit for a rank. A model far below its GPU's size is not worth an estimate."""
        parallel, ranks = self._order.job.parallel, self._order.topology.ranks
        device = _USABLE_MEMORY * (self._machine.gpu_bytes or math.inf) / (ranks if parallel.share_gpu else 1)
        return parallel.memory or (device if self._order.weight_bytes > device / 4 else math.inf)

    @functools.cached_property
    def _job_key(self) -> str:
        binding, drawn = self._binding, self._drawn
        return digest(
            [self._order.version, self._order.model.key, asdict(binding.edits)],
            [drawn.key, drawn.sequences, drawn.sample.varying, repr(drawn.sample.padding)],
        )

    def key(self, variant: Variant) -> str:
        job, binding = self._order.job, self._binding
        return digest(
            "draft",
            [self._job_key, self._order.plan_only, str(variant), variant.excluded_nodes, variant.ranges],
            [backend.identity for backend in self._machine.backends(variant)],
            job.model_dump(mode="json", include={"precision", "low_precision", "batch", "partition", "passes"}),
            [
                repr(given_ranges(job.shapes)),
                [(name, step.name, step.files.key) for name, step in self._order.extensions.items()],
            ],
            [asdict(self._order.topology), job.parallel.cuts, self._memory, self._machine.cores],
            [job.fetch is None, binding.tolerances, binding.longest_text, binding.has_python, binding.masks],
            binding.keep if self._order.plan_only else None,
        )

    def draft(self, variant: Variant) -> Draft:
        def is_whole(draft: Draft) -> bool:
            return all(cache.get(entry) for partition in draft.plan.partitions for entry in partition.entries)

        cache, key = self._machine.cache, self.key(variant)
        if self._order.job.passes.dump:
            return self.study.draft(key, variant)
        return remembered(cache, key, Draft, lambda: self.study.draft(key, variant), is_whole)
