"""Feeds images: decodes, resizes and crops them, on the cores or on the GPU. The graph does the rest."""

from __future__ import annotations

import io
import math
from collections.abc import Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, cast

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from distinfer.data.arrays import plain
from distinfer.data.feeds.base import Encoder, Feed, Workshop
from distinfer.data.feeds.image_settings import ImageSettings
from distinfer.data.image_cells import image_bytes
from distinfer.data.reader import Window
from distinfer.errors import RowFault, one_line
from distinfer.job.feed import Resize
from distinfer.program.signature import fits
from distinfer.runtime.rows import Array, Ragged, RowSet

if TYPE_CHECKING:
    from distinfer.backends.native.gpu.jpeg import JpegDecoder

_MOST_PIXELS = 80_000_000
_FILTERS_ON_A_GPU = (Image.Resampling.BILINEAR, Image.Resampling.BICUBIC)
# Raster formats only: Pillow hands some others, such as EPS, to another program.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM")


@dataclass(frozen=True)
class Images(Feed):
    sample_rows: ClassVar[int] = 8

    to: str
    settings: ImageSettings
    folder: str | None = None  # where relative paths start, if not at the row's file

    @property
    def can_use_gpu(self) -> bool:
        """Where all images come out alike, through a filter that the GPU has."""
        settings, resize = self.settings, self.settings.resize
        is_plain = settings.channels != "gray" and not (resize and resize.pad is not None)
        return is_plain and settings.final_size is not None and settings.resample in _FILTERS_ON_A_GPU

    def open(self, workshop: Workshop) -> Encoder:
        pool = workshop.resources.enter_context(ThreadPoolExecutor(workshop.cores, "decode"))
        if not (workshop.has_gpu and self.can_use_gpu):
            return partial(self._encode, pool)
        from distinfer.backends.native.gpu.jpeg import JpegDecoder

        return partial(self._encode_on_gpu, pool, JpegDecoder(workshop.cores))

    def _folders(self, window: Window) -> list[str]:
        return [self.folder] * window.count if self.folder else window.folders()

    def _encode(self, pool: Executor, window: Window, rows: RowSet) -> None:
        values = plain(window.column(self.columns[0])).to_pylist()
        cells = dict(enumerate(zip(values, self._folders(window), strict=True)))
        found, nothing = self._on_cores(pool, cells, window, rows), np.zeros((0, 0, 0), np.uint8)
        rows.tensors[self.to] = Ragged.of([found.get(row, nothing) for row in cells])

    def _encode_on_gpu(self, pool: Executor, decoder: JpegDecoder, window: Window, rows: RowSet) -> None:
        """Other formats, and whatever the GPU's decoder fails on, go to the cores."""
        from distinfer.backends.native.gpu.jpeg import Target

        def size_for(height: int, width: int) -> tuple[int, int] | None:
            width, height = _resized_size((width, height), settings.resize) if settings.resize else (width, height)
            return (height, width) if width * height <= _MOST_PIXELS else None

        def read(cell: Any, folder: str) -> bytes:
            try:
                return image_bytes(cell, folder, window.stores)
            except RowFault:
                return b""

        settings, folders = self.settings, self._folders(window)
        cells = plain(window.column(self.columns[0])).to_pylist()
        files = cells if all(isinstance(cell, bytes) for cell in cells) else list(pool.map(read, cells, folders))
        assert settings.final_size is not None
        target = Target(settings.final_size, settings.resample, settings.channels == "bgr")
        pixels, left = decoder.decode(files, target, size_for)
        decoder.fill(
            pixels, self._on_cores(pool, {row: (files[row] or cells[row], folders[row]) for row in left}, window, rows)
        )
        rows.tensors[self.to] = cast(Array, pixels)

    def _on_cores(
        self, pool: Executor, cells: dict[int, tuple[Any, str]], window: Window, rows: RowSet
    ) -> dict[int, Array]:
        """From cells with their folders, by row. Fails the rows that it leaves out."""

        def attempt(cell: tuple[Any, str]) -> Array | RowFault:
            try:
                return self._prepared(_decoded(image_bytes(*cell, window.stores)))
            except RowFault as fault:
                return fault

        found = {}
        for row, result in zip(cells, pool.map(attempt, cells.values()), strict=True):
            if isinstance(result, RowFault):
                rows.fail([row], f"the image in '{self.columns[0]}' {result}")
            else:
                found[row] = result
        return found

    def _prepared(self, image: Image.Image) -> Array:
        settings = self.settings
        mode = "L" if settings.channels == "gray" else "RGB"
        if image.mode.startswith("I;16"):  # Pillow would clip it to white
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        elif image.mode in ("I", "F"):
            raise RowFault("has 32 bits a pixel, whose range is not known")
        image = image if image.mode == mode else image.convert(mode)
        if settings.resize:
            image = _resized(image, settings.resize, settings.resample)
        if settings.crop:
            (height, width) = settings.crop
            top, left = (image.height - height) // 2, (image.width - width) // 2
            image = image.crop((left, top, left + width, top + height))
        if not fits(settings.required, (image.height, image.width)):
            raise RowFault(f"comes out {image.height} high and {image.width} wide, which the model does not take")
        pixels = np.asarray(image).reshape(image.height, image.width, -1)
        return pixels[..., ::-1] if settings.channels == "bgr" else pixels


def _decoded(data: bytes) -> Image.Image:
    try:
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
        _limit(image.width, image.height)
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
    except UnidentifiedImageError:
        raise RowFault("is in no known format") from None
    except (RowFault, MemoryError):
        raise
    except Exception as error:  # decoders raise many kinds for a damaged file
        raise RowFault(f"cannot be decoded: {one_line(error)}") from None
    return image


def _limit(width: int, height: int) -> None:
    if width * height > _MOST_PIXELS:
        raise RowFault(f"has, or would have, {width} x {height} pixels; the limit is {_MOST_PIXELS:,}")


def _resized_size(given: Sequence[int], resize: Resize) -> list[int]:
    """Width and height, before any padding."""
    if resize.size:
        return list(resize.size[::-1])
    (short, long), size = sorted(given), list(given)
    if resize.shortest and not (resize.longest and long * resize.shortest > resize.longest * short):
        size = [side * resize.shortest // short for side in size]
    elif resize.longest:
        size = [max(1, round(side * resize.longest / long)) for side in size]
    step = resize.multiple_of or 1
    return [max(step, round(side / step) * step) for side in size] if resize.pad is None else size


def _resized(image: Image.Image, resize: Resize, resample: int) -> Image.Image:
    size, step = _resized_size(image.size, resize), resize.multiple_of or 1
    _limit(*size)
    image = image.resize((size[0], size[1]), resample)
    if resize.pad is None:
        return image
    width, height = (math.ceil(side / step) * step if resize.multiple_of else resize.longest or side for side in size)
    canvas = Image.new(image.mode, (width, height), (resize.pad,) * len(image.getbands()))
    canvas.paste(image)
    return canvas
