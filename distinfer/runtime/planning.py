"""The analysis that a machine's settings call for."""

from typing import Any

from distinfer.analysis.passes import Analysis
from distinfer.analysis.running import PassRunner
from distinfer.analysis.shape_ranges import Workload
from distinfer.program.edits import Edits
from distinfer.runtime.machine import Machine
from distinfer.runtime.variant import Variant


def analysis_for(machine: Machine, variant: Variant, edits: Edits | None, workload: Workload, **more: Any) -> Analysis:
    settings = machine.settings
    # OpenVINO chooses its operators for bf16 itself, so those that are denied are kept from it.
    denied = settings.low_precision.deny if (variant.backend, variant.precision) == ("openvino", "bf16") else ()
    return Analysis(
        edits=edits,
        backends=machine.backends(variant),
        workload=workload,
        evaluate=machine.cpu_backend().evaluate,
        cache=machine.cache,
        run_passes=PassRunner(settings.passes, machine.extensions.passes),
        partitioning=settings.partition.model_copy(update={"exclude_ops": (*settings.partition.exclude_ops, *denied)}),
        excluded_nodes=variant.excluded_nodes,
        **more,
    )
