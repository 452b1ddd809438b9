"""The ranges that the setting `shapes` gives, by hand or in Paddle's file."""

from collections.abc import Mapping
from pathlib import Path

from distinfer.job.settings import ShapeRange
from distinfer.program.plan import Profile, Range, TensorRange


def given_ranges(shapes: str | Mapping[str, ShapeRange] | None) -> Profile:
    if isinstance(shapes, str):
        from distinfer.models.paddle.shape_ranges import read_shape_ranges

        return read_shape_ranges(Path(shapes), ("shapes",))
    return {name: TensorRange(Range(own.min, own.opt or own.max, own.max)) for name, own in (shapes or {}).items()}
