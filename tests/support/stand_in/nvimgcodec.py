"""nvImageCodec, with Pillow as its decoder."""

import io

import numpy as np
from PIL import Image, ImageOps

from tests.support.stand_in import cupy

brightening = 0  # a fault for tests to put in


class CodeStream:
    def __init__(self, data):
        try:
            self.image = Image.open(io.BytesIO(data))
        except OSError as error:
            raise RuntimeError(error) from None
        (self.width, self.height), self.num_channels = self.image.size, len(self.image.getbands())


class _Image:
    def __init__(self, pixels):
        self._held, self.shape = cupy.asarray(pixels), pixels.shape
        self.__cuda_array_interface__ = {"shape": pixels.shape, "strides": None, "data": (self._held.data.ptr, False)}


class Decoder:
    def __init__(self, max_num_cpu_threads):
        pass

    def decode(self, streams, cuda_stream):
        cupy.calls["jpeg"] += len(streams)
        images = (np.asarray(ImageOps.exif_transpose(stream.image).convert("RGB")) for stream in streams)
        return [_Image(np.minimum(pixels.astype(int) + brightening, 255).astype(np.uint8)) for pixels in images]
