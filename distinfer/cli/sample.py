"""The rows of a trial."""

import math
from contextlib import suppress
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any

from distinfer.api.summary import Summary

if TYPE_CHECKING:
    import pyarrow as pa

_MOST_ITEMS, _MOST_CHARACTERS = 6, 100


@dataclass(frozen=True)
class Trial(Summary):
    sample: list[dict[str, Any]] = field(default_factory=list)

    @classmethod
    def of(cls, summary: Summary) -> "Trial":
        table = summary.read()
        columns = ([plain(_value(cell)) for cell in column] for column in table.columns)
        sample = [dict(zip(table.column_names, row, strict=True)) for row in zip(*columns, strict=True)]
        return cls(**{own.name: getattr(summary, own.name) for own in fields(summary)}, sample=sample)


def _value(cell: "pa.Scalar") -> Any:
    """Python's types cannot hold every date or time, nor text that is not UTF-8."""
    with suppress(ValueError, OverflowError, KeyError):
        return cell.as_py()
    with suppress(ValueError, TypeError, NotImplementedError):
        return cell.cast("string").as_py()
    return f"<{cell.type}>"


def plain(value: Any) -> Any:
    """As JSON can hold it."""
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    if isinstance(value, bytes):
        return f"<{len(value):,} bytes>"
    is_held = math.isfinite(value) if isinstance(value, float) else isinstance(value, str | int | None)
    return value if is_held else str(value)


def rows_shown(rows: list[dict[str, Any]]) -> str:
    width = max((len(printable(name)) for row in rows[:1] for name in row), default=0)
    lines = []
    for number, row in enumerate(rows, 1):
        cells = {name: value for name, value in row.items() if name != "_error" or value}
        lines += [f"row {number}", *(f"  {printable(k):<{width}}  {printable(_brief(v))}" for k, v in cells.items())]
    return "\n".join(lines)


def printable(text: str) -> str:
    """A cell must not steer the terminal."""
    return "".join(c if c.isprintable() or c == "\u200d" else c.encode("unicode_escape").decode() for c in text)


def _brief(value: Any) -> str:
    if isinstance(value, dict):
        return f"{{{', '.join(f'{key}: {_brief(item)}' for key, item in value.items())}}}"
    if isinstance(value, list):
        rest = [f"... {len(value):,} in all"] * (len(value) > _MOST_ITEMS)
        return f"[{', '.join([*map(_brief, value[:_MOST_ITEMS]), *rest])}]"
    text = "null" if value is None else f"{value:.6g}" if isinstance(value, float) else str(value)
    return text if len(text) <= _MOST_CHARACTERS else f"{text[:_MOST_CHARACTERS]}..."
