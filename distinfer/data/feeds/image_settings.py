"""Settles how images are prepared, from the job's keys, the model's preprocessor config and its input."""

from dataclasses import dataclass
from typing import Any

from distinfer.errors import KeyPath, Refused
from distinfer.job.feed import ImageFeed, Resize
from distinfer.program.edits import Pixels
from distinfer.program.signature import TensorSpec, fits

_RESAMPLING = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")  # by Pillow's numbers
_WARPED_FROM = 384  # with `crop_pct`, sizes from here on are stretched and not cropped


@dataclass(frozen=True)
class ImageSettings:
    """Sizes are (height, width)."""

    resize: Resize | None
    crop: tuple[int, int] | None
    resample: int
    channels: str
    required: tuple[int | None, int | None]

    @property
    def final_size(self) -> tuple[int, int] | None:
        return self.crop or (self.resize.size if self.resize else None)


def settle(entry: ImageFeed, config: dict[str, Any], spec: TensorSpec, at: KeyPath) -> tuple[ImageSettings, Pixels]:
    shape = spec.shape or (None,) * 4
    if len(shape) != 4:
        raise Refused(f"'{spec.name}' is {spec}, but an image input has four axes", at)
    channels_first = shape[1] in (1, 3) or shape[3] not in (1, 3)
    depth, required = (shape[1], (shape[2], shape[3])) if channels_first else (shape[3], (shape[1], shape[2]))
    channels = entry.channels or ("gray" if depth == 1 else "bgr" if config.get("do_flip_channel_order") else "rgb")
    count = 1 if channels == "gray" else 3
    if depth not in (None, count):
        raise Refused(f"'{spec.name}' is {spec}, but {channels} images have {count} channels", at)

    try:
        resize, crop = _geometry(config)
        named = entry.resample or config.get("resample", "bilinear")
        resample = _RESAMPLING.index(named if isinstance(named, str) else _RESAMPLING[named])
    except (ValueError, TypeError, LookupError):
        raise Refused("the size or 'resample' in the model's preprocessor_config.json is not understood", at) from None
    # The config's crop belongs with its own resize, and need not suit the job's.
    resize, crop = entry.resize or resize, entry.crop or (None if entry.resize and entry.resize.size else crop)
    if resize is None and crop is None and required[0] and required[1]:
        resize = Resize(size=(required[0], required[1]))
    settings = ImageSettings(resize, crop, resample, channels, required)
    if (final := settings.final_size) and not fits(required, final):
        raise Refused(f"images come out {final[0]} high and {final[1]} wide, but '{spec.name}' is {spec}", at)
    pixels = _pixels(entry, config, spec, count, channels_first, at)
    return settings, pixels


def _pixels(entry: ImageFeed, config: dict[str, Any], spec: TensorSpec, count: int, first: bool, at: KeyPath) -> Pixels:
    rescaled = config.get("do_rescale", True) and "float" in (spec.dtype or "float")
    scale = entry.scale if entry.scale is not None else config.get("rescale_factor", 1 / 255) if rescaled else 1

    def per_channel(key: str, given: tuple[float, ...] | None, neutral: float) -> list[float]:
        stored = config.get(f"image_{key}") if config.get("do_normalize", True) else None
        numbers = given or stored or neutral
        numbers = list(numbers) if isinstance(numbers, list | tuple) else [numbers]
        if len(numbers) not in (1, count) or (key == "std" and 0 in numbers):
            raise Refused(f"expected one number or {count}{', none of them zero' if key == 'std' else ''}", (*at, key))
        return numbers * (count // len(numbers))

    means, stds = per_channel("mean", entry.mean, 0), per_channel("std", entry.std, 1)
    return Pixels(
        tuple(scale / std for std in stds), tuple(-m / std for m, std in zip(means, stds, strict=True)), first
    )


def _geometry(config: dict[str, Any]) -> tuple[Resize | None, tuple[int, int] | None]:
    crop = _exact(config.get("crop_size")) if config.get("do_center_crop", True) else None
    size = config.get("size") if config.get("do_resize", True) else None
    if isinstance(size, int) and (crop or "crop_pct" in config or "max_size" in config):
        size = {"shortest_edge": size, "longest_edge": config.get("max_size")}
    if not isinstance(size, dict) or not (size.get("shortest_edge") or size.get("longest_edge")):
        return (Resize(size=exact) if (exact := _exact(size)) else None), crop
    shortest = size.get("shortest_edge")
    if shortest and config.get("crop_pct"):
        if shortest >= _WARPED_FROM:
            return Resize(size=(shortest, shortest)), None
        return Resize(shortest=int(shortest / config["crop_pct"])), (shortest, shortest)
    return Resize(shortest=shortest, longest=size.get("longest_edge"), multiple_of=config.get("size_divisor")), crop


def _exact(size: Any) -> tuple[int, int] | None:
    if isinstance(size, dict):
        return (size["height"], size["width"]) if "height" in size else None
    return (size[0], size[1]) if isinstance(size, list) else (size, size) if size else None
