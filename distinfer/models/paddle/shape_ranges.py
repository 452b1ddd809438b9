"""Reads and writes Paddle's `shape_range_info.pbtxt`."""

from pathlib import Path
from typing import Any

from google.protobuf import text_format

from distinfer.errors import KeyPath, Refused, one_line
from distinfer.models.paddle.schema import ShapeRangesMessage
from distinfer.program.plan import Profile, Range, TensorRange

_MOST_BYTES = 4 << 20  # some 20,000 tensors
_CORNERS = ("min", "opt", "max")


def read_shape_ranges(path: Path, at: KeyPath = ()) -> Profile:
    """`at` is the job's key that names the file."""
    try:
        if path.stat().st_size > _MOST_BYTES:
            raise Refused(f"{path} is over {_MOST_BYTES >> 20} MiB, too large for a file of shape ranges", at)
        message: Any = text_format.Parse(path.read_text("utf-8-sig"), ShapeRangesMessage())
    except OSError as error:
        raise Refused(f"cannot read {path}: {error.strerror}", at) from None
    except (text_format.ParseError, ValueError) as error:
        raise Refused(f"{path} is not a file of shape ranges: {one_line(error, 200)}", at) from None
    profile: Profile = {}
    for entry in message.shape_range_info:
        shape, values = (
            Range(*(tuple(getattr(entry, f"{corner}_{kind}")) for corner in _CORNERS)) for kind in ("shape", "value")
        )
        if cause := _fault(entry.name, shape, values, profile):
            raise Refused(f"{path}: the entry '{one_line(entry.name, 80)}' {cause}", at)
        profile[entry.name] = TensorRange(shape, values if values.low else None)
    if not profile:
        raise Refused(f"{path} holds no shape range", at)
    return profile


def _fault(name: str, shape: Range, values: Range, earlier: Profile) -> str | None:
    if not name or name in earlier:
        return "stands twice" if name else "has no name"
    for kind, found in (("shape", shape), ("value", values)):
        if len(found.low) != len(found.high) or not found.holds(found.typical):
            corners = f"{list(found.low)}, {list(found.typical)}, {list(found.high)}"
            return f"needs min_{kind} <= opt_{kind} <= max_{kind}, of one length, but has {corners}"
    return "has a negative size" if min(shape.low, default=0) < 0 else None


def write_shape_ranges(profile: Profile, path: Path) -> None:
    message = ShapeRangesMessage()
    for name, tensor in profile.items():
        fields = {
            f"{corner}_{kind}": sizes
            for kind, found in (("shape", tensor.shape), ("value", tensor.values))
            if found
            for corner, sizes in zip(_CORNERS, (found.low, found.typical, found.high), strict=True)
        }
        message.shape_range_info.add(name=name, **fields)
    try:
        path.write_text(text_format.MessageToString(message), "utf-8")
    except OSError as error:
        raise Refused(f"cannot write {path}: {error.strerror}") from None
