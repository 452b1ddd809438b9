"""Decodes JPEGs with nvImageCodec, and resizes and crops them as Pillow would, without leaving the GPU."""

from collections.abc import Sequence

import cupy
import numpy as np
from nvidia import nvimgcodec

from distinfer.backends.cuda import RowsOnGpu, Stream
from distinfer.backends.native.gpu.kernels import launch
from distinfer.backends.native.numbers import Array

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


class JpegDecoder:
    """For one thread. It has a stream of its own, so it works while the lanes score earlier images."""

    def __init__(self, cores: int) -> None:
        self._stream, self._decoder = Stream(), nvimgcodec.Decoder(max_num_cpu_threads=cores)

    def decode(self, files: Sequence[bytes], most_pixels: int) -> list[Array]:
        """Upright RGB images, and None for each that is better left to the CPU."""
        streams = {number: stream for number, data in enumerate(files) if (stream := _opened(data, most_pixels))}
        decoded = self._decoder.decode(list(streams.values()), cuda_stream=self._stream.handle) if streams else []
        found = {
            n: image for n, image in zip(streams, decoded, strict=True) if image is not None and image.shape[2] == 3
        }
        return [found.get(number) for number in range(len(files))]

    def assemble(
        self,
        images: dict[int, tuple[Array, tuple[int, int]]],
        ready: dict[int, Array],
        shape: tuple[int, int, int],
        resample: int,
        is_bgr: bool,
    ) -> RowsOnGpu:
        """`images` are decoded ones by row, with their size before the crop. `ready` are pixels from the CPU."""
        rows, height, width = shape
        jobs = np.zeros((len(images), 9), np.int64)
        for job, (row, (image, size)) in zip(jobs, images.items(), strict=True):
            facts = image.__cuda_array_interface__
            pitch = (facts.get("strides") or (3 * facts["shape"][1],))[0]
            corner = (size[0] - height) // 2, (size[1] - width) // 2
            job[:] = facts["data"][0], pitch, *facts["shape"][:2], *size, *corner, row
        reach, weight = _FILTERS[resample]
        with self._stream:
            result = cupy.zeros((*shape, 3), np.uint8)
            table, *uploaded = self._stream.upload([jobs, *ready.values()])
            for row, pixels in zip(ready, uploaded, strict=True):
                result[row] = pixels
            body = _RESIZE.format(reach=reach, weight=weight, channel="2 - c" if is_bgr else "c")
            count = len(images) * height * width
            launch(body, count, out=result, jobs=table, count=count, height=height, width=width)
        self._stream.mark()()
        return RowsOnGpu(result, np.arange(rows))


def _opened(data: bytes, most_pixels: int) -> Array:
    # A file that is cut short has no end mark, and the GPU would fill in the rest where the CPU refuses it.
    if not (data.startswith(b"\xff\xd8\xff") and data.endswith(b"\xff\xd9")):
        return None
    try:
        stream = nvimgcodec.CodeStream(data)
        return stream if stream.num_channels in (1, 3) and stream.width * stream.height <= most_pixels else None
    except RuntimeError:
        return None
