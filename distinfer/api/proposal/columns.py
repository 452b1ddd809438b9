"""What a few rows from several places in the input tell about its columns."""

import re
from collections.abc import Collection, Sequence
from itertools import islice

import pyarrow as pa
import pyarrow.compute as pc

from distinfer.data.arrays import element_type, is_bytes, is_number, is_text, plain, plain_type, texts_of
from distinfer.data.dataset import Dataset
from distinfer.data.reader import Reader
from distinfer.data.sampling import spots

_ROWS = 64  # from each place
_KEY = re.compile(r"(?i)(.*[_ ])?(id|idx|index|key|uuid|url|uri)|unnamed.*|__.*|")
_TARGET = re.compile(r"(?i)y|labels?|target|class")
_IMAGE_NAME = re.compile(r"(?i)\.(jpe?g|png|webp|gif|bmp|tiff?|avif|jp2|ppm)$")
_IMAGE_START = re.compile(rb"(?s)\xff\xd8\xff|\x89PNG|RIFF....WEBP|GIF8|BM|II\*\0|MM\0\*|....(ftyp|jP  )|P[1-6]\s")


def is_key_or_target(name: str) -> bool:
    return bool(_KEY.fullmatch(name) or _TARGET.fullmatch(name))


class Columns:
    def __init__(self, dataset: Dataset) -> None:
        self.names = dataset.columns
        reader, places = Reader(dataset.schema(self.names)), spots(dataset.files, _ROWS)
        windows = (window for place in places for window in islice(reader.windows(place, _ROWS * 4), 1))
        self._rows = pa.concat_tables(window.table for window in windows)

    def texts(self) -> list[str]:
        """The wordiest first. Keys count only where there is nothing else."""
        found = [name for name in self.names if is_text(self._type(name))]
        found = [name for name in found if not _KEY.fullmatch(name)] or found
        return sorted(found, key=lambda name: -sum(len(text.split()) + len(text) / 1000 for text in self._texts(name)))

    def images(self) -> list[str]:
        """Those that hold the images first, then those that name files."""
        kinds = {name: self._type(name) for name in self.names}
        held = [name for name, kind in kinds.items() if is_bytes(kind) or _is_image_struct(kind)]
        named = [n for n, kind in kinds.items() if is_text(kind) and any(map(_IMAGE_NAME.search, self._texts(n)))]
        found = [name for name in held if not is_bytes(kinds[name]) or self._starts_like_an_image(name)]
        return [*found, *named] or held

    def lists(self, lengths: Collection[int] = ()) -> list[str]:
        """With `lengths`, only those in which some row has one of them."""
        elements = {name: element_type(self._type(name)) for name in self.names}
        found = [name for name, (kind, depth) in elements.items() if depth and is_number(kind)]
        return [name for name in found if not lengths or self._lengths(name).intersection(lengths)]

    def numbers(self, count: int | None) -> list[str]:
        """Where there are more than `count`, less those whose names say that they are keys, and then targets."""
        found = [name for name in self.names if is_number(self._type(name))]
        for pattern in (_KEY, _TARGET):
            found = found if len(found) == count else [name for name in found if not pattern.fullmatch(name)]
        return found

    def null_share(self, names: Sequence[str]) -> float:
        """At least the share of rows that have a null in any of them."""
        return min(1.0, sum(int(self._rows[name].null_count) for name in names) / len(self._rows))

    def described(self) -> str:
        shown = [f"'{field.name}' ({field.type})" for field in self._rows.schema]
        return ", ".join(shown[:8]) + (f" and {len(shown) - 8} more" if len(shown) > 8 else "")

    def _type(self, name: str) -> pa.DataType:
        return plain_type(self._rows.schema.field(name).type)

    def _lengths(self, name: str) -> set[int]:
        return {size for chunk in self._rows[name].chunks for size in pc.list_value_length(plain(chunk)).to_pylist()}

    def _starts_like_an_image(self, name: str) -> bool:
        cells = (cell.as_py() for chunk in self._rows[name].chunks for cell in plain(chunk))
        return any(cell and _IMAGE_START.match(cell) for cell in cells)

    def _texts(self, name: str) -> list[str]:
        return [text for chunk in self._rows[name].chunks for text in texts_of(chunk) if isinstance(text, str)]


def _is_image_struct(kind: pa.DataType) -> bool:
    return bool(pa.types.is_struct(kind)) and any(field.name in ("bytes", "path") for field in kind)
