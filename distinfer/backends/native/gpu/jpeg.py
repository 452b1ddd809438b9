"""Decodes JPEGs with nvImageCodec, and resizes and crops them as Pillow would, without leaving the GPU."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

import cupy
import numpy as np
from nvidia import nvimgcodec

from distinfer.backends.cuda import RowsOnGpu, Stream
from distinfer.backends.native.gpu.kernels import launch
from distinfer.backends.native.numbers import Array

# From an upright image's height and width to those before the crop, or None to leave it to the CPU.
SizeFor = Callable[[int, int], tuple[int, int] | None]
_MOST_PIXELS, _PIXELS_AT_ONCE = 50_000_000, 200_000_000
# By Pillow's number: how far each filter reaches, and its weight at a distance `t`.
_FILTERS = {
    2: (1, "t < 1 ? 1 - t : 0"),
    3: (2, "t < 1 ? (1.5f * t - 2.5f) * t * t + 1 : t < 2 ? -0.5f * (((t - 5) * t + 8) * t - 4) : 0"),
}
_RESIZE = """
if (thread >= count) return;
const long long* job = jobs + thread / (height * width) * 9;
const unsigned char* image = (const unsigned char*)job[0];
const long long place[2] = {{thread / width % height + job[6], thread % width + job[7]}};
unsigned char* pixel = out + (job[8] * height * width + thread % (height * width)) * 3;
float centre[2], squeeze[2];
int from[2], to[2];
for (int axis = 0; axis < 2; ++axis) {{
  const long long size = job[2 + axis], resized = job[4 + axis];
  if (place[axis] < 0 || place[axis] >= resized) {{ pixel[0] = pixel[1] = pixel[2] = 0; return; }}
  const float ratio = (float)size / resized, stretch = ratio > 1 ? ratio : 1;
  centre[axis] = (place[axis] + 0.5f) * ratio, squeeze[axis] = 1 / stretch;
  from[axis] = (int)(centre[axis] - {reach} * stretch + 0.5f);
  to[axis] = (int)(centre[axis] + {reach} * stretch + 0.5f);
  from[axis] = from[axis] < 0 ? 0 : from[axis], to[axis] = to[axis] > size ? size : to[axis];
}}
const auto weight = [&](int axis, int n) {{
  const float t = fabs((n + 0.5f - centre[axis]) * squeeze[axis]);
  return (float)({weight});
}};
const auto as_byte = [](float x) {{ return x < 0 ? 0.f : x > 255 ? 255.f : floor(x + 0.5f); }};
float down[3] = {{}}, all_down = 0;
for (int y = from[0]; y < to[0]; ++y) {{
  float across[3] = {{}}, all_across = 0;
  for (int x = from[1]; x < to[1]; ++x) {{
    const float own = weight(1, x);
    all_across += own;
    for (int c = 0; c < 3; ++c) across[c] += own * image[y * job[1] + x * 3 + c];
  }}
  const float own = weight(0, y);
  all_down += own;
  for (int c = 0; c < 3; ++c) down[c] += own * as_byte(across[c] / all_across);
}}
for (int c = 0; c < 3; ++c) pixel[{channel}] = (unsigned char)as_byte(down[c] / all_down);"""


class Target(NamedTuple):
    size: tuple[int, int]  # after the crop
    resample: int
    is_bgr: bool


class JpegDecoder:
    """For one thread. It has a stream of its own, so it works while the lanes score earlier images."""

    def __init__(self, cores: int) -> None:
        self._stream, self._decoder = Stream(), nvimgcodec.Decoder(max_num_cpu_threads=cores)

    def decode(self, files: Sequence[bytes], target: Target, size_for: SizeFor) -> tuple[RowsOnGpu, list[int]]:
        """Gives all rows' pixels, and the rows that are left for the CPU to `fill` in."""
        with self._stream:
            result = cupy.zeros((len(files), *target.size, 3), np.uint8)
        streams = {row: stream for row, data in enumerate(files) if (stream := _opened(data))}
        pixels = np.cumsum([stream.width * stream.height for stream in streams.values()])
        left = set(range(len(files)))
        for _, chunk in groupby(zip(streams, pixels // _PIXELS_AT_ONCE, strict=True), itemgetter(1)):
            rows = [row for row, _ in chunk]
            with suppress(RuntimeError, MemoryError):
                images = self._decoder.decode([streams[row] for row in rows], cuda_stream=self._stream.handle)
                left -= self._resize(dict(zip(rows, images, strict=True)), result, target, size_for)
        return RowsOnGpu(result, np.arange(len(files))), sorted(left)

    def _resize(self, images: dict[int, Array], result: Array, target: Target, size_for: SizeFor) -> set[int]:
        (height, width), jobs = target.size, []
        for row, image in images.items():
            if image is not None and image.shape[2] == 3 and (size := size_for(*image.shape[:2])):
                facts, corner = image.__cuda_array_interface__, ((size[0] - height) // 2, (size[1] - width) // 2)
                pitch = (facts.get("strides") or (3 * image.shape[1],))[0]
                jobs.append((facts["data"][0], pitch, *image.shape[:2], *size, *corner, row))
        reach, weight = _FILTERS[target.resample]
        body = _RESIZE.format(reach=reach, weight=weight, channel="2 - c" if target.is_bgr else "c")
        with self._stream:
            (table,), count = self._stream.upload([np.array(jobs, np.int64)]), len(jobs) * height * width
            launch(body, count, out=result, jobs=table, count=count, height=height, width=width)
        self._stream.mark()()  # before the images are let go
        return {job[-1] for job in jobs}

    def fill(self, rows: RowsOnGpu, ready: dict[int, Array]) -> None:
        with self._stream:
            for row, pixels in zip(ready, self._stream.upload(list(ready.values())), strict=True):
                rows.array[row] = pixels
        self._stream.mark()()


def _opened(data: bytes) -> Array:
    # A file that is cut short has no end mark, and the GPU would fill in the rest where the CPU refuses it.
    if not (data.startswith(b"\xff\xd8\xff") and data.endswith(b"\xff\xd9")):
        return None
    try:
        stream = nvimgcodec.CodeStream(data)
        return stream if stream.num_channels in (1, 3) and stream.width * stream.height <= _MOST_PIXELS else None
    except RuntimeError:
        return None
