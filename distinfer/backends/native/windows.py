"""The geometry that convolution and pooling share."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

Ints = tuple[int, ...]


@dataclass(frozen=True)
class Window:
    """One number for each spatial axis. `places` is the size of the result."""

    kernel: Ints
    strides: Ints
    dilations: Ints
    before: Ints
    after: Ints
    places: Ints

    @classmethod
    def over(
        cls,
        sizes: Sequence[int],
        kernel: Sequence[int],
        strides: Sequence[int] = (),
        dilations: Sequence[int] = (),
        pads: Sequence[int] = (),
        auto_pad: str = "NOTSET",
        ceil: bool = False,
    ) -> "Window":
        rank, axes = len(sizes), []
        pads = pads if pads and auto_pad == "NOTSET" else [0] * 2 * rank
        given = (sizes, kernel, strides or [1] * rank, dilations or [1] * rank, pads[:rank], pads[rank:])
        for size, width, stride, dilation, before, after in zip(*given, strict=True):
            span = (width - 1) * dilation + 1
            if auto_pad.startswith("SAME"):
                total = max(0, (-(-size // stride) - 1) * stride + span - size)
                before = (total + (auto_pad == "SAME_LOWER")) // 2
                after = total - before
            room = size + before + after - span
            places = room // stride + 1
            # A last window that would start in the padding is left out.
            places += ceil and room % stride > 0 and places * stride < size + before
            if places < 1:
                raise ValueError(f"a window of {list(kernel)} does not fit in {list(sizes)}")
            axes.append((width, stride, dilation, before, after, places))
        return cls(*zip(*axes, strict=True))

    def reach(self, sizes: Sequence[int]) -> Ints:
        """How far the last window ends beyond each size."""
        axes = zip(sizes, self.kernel, self.strides, self.dilations, self.before, self.places, strict=True)
        return tuple((n - 1) * stride + (k - 1) * d + 1 - before - size for size, k, stride, d, before, n in axes)

    def taps(self) -> Iterator[tuple[slice, ...]]:
        """For each element of the kernel, what it meets in the padded input."""
        axes = zip(self.kernel, self.strides, self.dilations, self.places, strict=True)
        return itertools.product(
            *([slice(i * d, i * d + (n - 1) * stride + 1, stride) for i in range(k)] for k, stride, d, n in axes)
        )
