"""Read what an image processor of transformers does, and write the config of one.

Processors share the names of their settings but not their meaning. So the settings only suggest how images are
resized, and the processor's own output decides.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from toughen.data import INTERPOLATIONS, ImageFormat, Resize, crop_pct_of, require_usable_sides, resize_batch
from toughen.utils.errors import ToughenError

_PROBE_SIZES = ((83, 118), (131, 97), (90, 149))  # wide and tall, with odd and even margins
_USUAL_CROP_PCT = 224 / 256  # LeViT's processor has it without a setting
_MOST_LEVELS_APART = 1.5  # torch rounds 8-bit images in another way on processors without vector instructions
_DIGITS = 6


class Processing(NamedTuple):
    """All that a processor does to an image. The mean and the deviation are in the order red, green, blue."""

    image_format: ImageFormat
    mean: tuple[float, ...]
    std: tuple[float, ...]
    reverses_channels: bool


def read_processor(processor: Any, channels: int, name: str) -> Processing:
    """Return what the processor does, or refuse one that does more than resize, crop and normalise."""

    def process(pixels: Tensor) -> Tensor:
        image = Image.fromarray(pixels.permute(1, 2, 0).squeeze(2).numpy())
        values: Tensor = processor(images=image, return_tensors="pt")["pixel_values"][0]
        return values.double()

    def response(colour: Sequence[int]) -> Tensor:
        values = process(torch.tensor(colour, dtype=torch.uint8).view(-1, 1, 1).expand(-1, *_PROBE_SIZES[0]))
        return values[:, values.shape[1] // 2, values.shape[2] // 2]

    settings = processor.to_dict()
    require_usable_sides([*_sides(settings.get("size")), *_sides(settings.get("crop_size"))], name)
    black = response([0] * channels)
    span = response([255] * channels) - black
    first_channel_only = response([255] + [0] * (channels - 1))
    reverses_channels = bool(first_channel_only[0] == black[0])
    order = list(range(channels))[::-1] if reverses_channels else list(range(channels))

    draws = np.random.default_rng(0)
    probes = [torch.from_numpy(draws.integers(0, 256, (channels, *size), np.uint8)) for size in _PROBE_SIZES]
    expected = [(255 * (process(probe) - black[:, None, None]) / span[:, None, None])[order] for probe in probes]
    size = tuple(expected[0].shape[1:])
    if all(levels.shape[1:] == size for levels in expected):
        for resize in _candidates(processor, size):
            errors = [
                (resize_batch(probe[None], size, resize)[0] - levels).abs().max()
                for probe, levels in zip(probes, expected, strict=True)
            ]
            if max(errors) < _MOST_LEVELS_APART:
                image_format = ImageFormat(channels, size[0], size[1], resize=resize)
                mean = _rounded((-black / span)[order])
                return Processing(image_format, mean, _rounded(1 / span[order]), reverses_channels)
    raise ToughenError(
        f"The {type(processor).__name__} of {name} does more than resize to one size, crop and normalise; "
        "return the model from a file.py:factory, and give --image-size, --mean and --std."
    )


def processor_config(processing: Processing) -> dict[str, Any]:
    """Return a preprocessor_config.json that does the same."""
    image_format = processing.image_format
    resize = image_format.resize
    height, width = resize.target(image_format.shape[1:])
    return {
        "image_processor_type": "MobileViTImageProcessor" if processing.reverses_channels else "BitImageProcessor",
        "do_convert_rgb": image_format.channels == 3,
        "size": {"height": height, "width": width} if resize.crop_mode == "squash" else {"shortest_edge": height},
        "resample": Image.Resampling[resize.interpolation.upper()].value,
        "do_center_crop": resize.crops,
        "crop_size": {"height": image_format.height, "width": image_format.width},
        "image_mean": list(processing.mean),
        "image_std": list(processing.std),
    }


def _candidates(processor: Any, size: tuple[int, ...]) -> Iterator[Resize]:
    """Yield the ways to resize that the processor's settings may mean."""
    settings = processor.to_dict()
    interpolation = Image.Resampling(settings.get("resample", Image.Resampling.BILINEAR)).name.lower()
    if interpolation not in INTERPOLATIONS:
        return
    backend = "torch" if processor.backend == "torchvision" else "pillow"
    scaled_sides = _sides(settings.get("size"))
    shares = [
        1.0,
        settings.get("crop_pct"),
        *(crop_pct_of(size[0], side) for side in scaled_sides),
        _USUAL_CROP_PCT,
    ]
    for crop_pct in filter(None, shares):
        for crop_mode in ("squash", "center"):
            yield Resize(crop_mode, crop_pct, interpolation, backend, rounds_down=True)


def _sides(size: Any) -> list[int]:
    """Return the lengths in a setting such as {"shortest_edge": 256}."""
    return [side for side in dict(size or {}).values() if side]


def _rounded(values: Tensor) -> tuple[float, ...]:
    return tuple(round(value, _DIGITS) + 0.0 for value in values.tolist())  # adding 0.0 turns -0.0 into 0.0
