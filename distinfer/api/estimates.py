"""What a job will take, from its plan alone. Good to a factor of two or three, and no measurement."""

from dataclasses import dataclass

from distinfer.fleet.order import Draft

# Operations a second, of the kind that `analysis.costs` counts: a recent core, and a data-centre GPU.
_CORE, _GPU = 8e10, {True: 4e13, False: 3e14}
_BYTES_A_SECOND = 4e8  # that one replica reads, prepares and writes
_START_SECONDS = 1.5
_LIBRARY_BYTES = 250e6
_WINDOWS_HELD = 4


@dataclass(frozen=True)
class Estimate:
    seconds: float
    memory_bytes: int  # of one replica, on its host and devices together
    output_bytes: int  # of the whole output, before compression


def estimate(draft: Draft, rows: int, rows_to_score: int, replicas: int, cores: float) -> Estimate:
    sizes, ranks, variant = draft.row_sizes, draft.plan.ranks, draft.variant
    speed = (_GPU[variant.precision == "fp32"] if variant.on_gpu else _CORE * cores) * len(ranks)
    row_seconds = sizes.operations / speed + (sizes.read + sizes.written) / _BYTES_A_SECOND
    lanes = 1 if len(ranks) > 1 else 2 if variant.on_gpu else cores
    # A backend holds its own arrangement of the weights beside the file's.
    model = sum(_LIBRARY_BYTES + 2 * rank.weight_bytes + lanes * (rank.activation_bytes or 0) for rank in ranks)
    windows = min(rows, _WINDOWS_HELD * draft.window_rows) * (sizes.read + sizes.fed + sizes.written)
    return Estimate(
        _START_SECONDS + rows_to_score * row_seconds / replicas, int(model + windows), int(rows * sizes.written)
    )
