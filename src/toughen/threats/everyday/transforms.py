"""Rotation, blur, noise, JPEG and brightness. torchvision is slow to import, so that waits until it is used."""

import io
import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from toughen.threats.everyday.grid import Grid, matches, multiples
from toughen.threats.pixels import per_image
from toughen.utils.random import generator

_ANGLE_STEP = 0.5
_INTERPOLATIONS = ("bilinear", "nearest")
_SIGMA_STEP = 0.1
_MOST_SIGMA = 50
_KERNEL_REACH = 4  # in sigmas
_DEVIATION_STEP = 0.01
_NOISE_DRAWS = 5
_NOISE_OFFSETS = 2**16
_BEST_QUALITY = 100


class Rotation(Grid[tuple[float, str]]):
    """A turn about the centre, with black corners (Engstrom et al. 2019).

    A setting is an angle and an interpolation. Bilinear alone smooths the image, and leaves far more standing.
    """

    usual_radius = 15
    sentence = "rotate the image by up to {} degrees either way"
    size_name = "angle in degrees"

    def objection(self, size: float, shape: Sequence[int] | None) -> str | None:
        if size > 180:
            return "is more than half a turn either way; give 0 to 180 degrees."
        return None

    def settings(self, size: float) -> list[tuple[float, str]]:
        angles = [sign * angle for angle in multiples(_ANGLE_STEP, size) for sign in (1, -1)]
        return [(angle, interpolation) for angle in angles for interpolation in _INTERPOLATIONS]

    def transform(self, x: Tensor, setting: tuple[float, str]) -> Tensor:
        from torchvision.transforms.v2 import functional

        rotated: Tensor = functional.rotate(x, *setting)
        return rotated.clamp(0, 1)


class Blur(Grid[float]):
    """A Gaussian blur, with the image mirrored at its edges."""

    usual_radius = 1.5
    sentence = "blur the image with a sigma of up to {} pixels"
    size_name = "sigma in pixels"

    def objection(self, size: float, shape: Sequence[int] | None) -> str | None:
        if size > _MOST_SIGMA:
            return f"is out of range; give a sigma of 0 to {_MOST_SIGMA} pixels, such as 1.5."
        return None

    def settings(self, size: float) -> list[float]:
        return multiples(_SIGMA_STEP, size)

    def transform(self, x: Tensor, setting: float) -> Tensor:
        from torchvision.transforms.v2 import functional

        # One mirror image is all that can be padded. Two passes of one axis cost far less than one of both.
        height, width = (2 * min(math.ceil(_KERNEL_REACH * setting), side - 1) + 1 for side in x.shape[2:])
        blurred: Tensor = functional.gaussian_blur(x, [width, 1], [setting])
        blurred = functional.gaussian_blur(blurred, [1, height], [setting])
        return blurred.clamp(0, 1)


class Noise(Grid[tuple[float, int]]):
    """Gaussian noise. A setting is a deviation and the number of a draw.

    An image's draws follow from its pixels, so a noisy image can be checked, and is the same in any batch.
    """

    usual_radius = 0.05
    sentence = "add random noise with a deviation of up to {} of the pixels' range"
    size_name = "deviation"

    def objection(self, size: float, shape: Sequence[int] | None) -> str | None:
        return _beyond_pixel_range(size)

    def settings(self, size: float) -> list[tuple[float, int]]:
        return [(deviation, draw) for deviation in multiples(_DEVIATION_STEP, size) for draw in range(_NOISE_DRAWS)]

    def transform(self, x: Tensor, setting: tuple[float, int]) -> Tensor:
        deviation, draw = setting
        levels = (255 * x).round().flatten(1).long()
        positions = torch.arange(levels.shape[1], device=x.device)
        offsets = (levels * (positions + 1)).sum(1) % _NOISE_OFFSETS
        noise = _normal_values(levels.shape[1] + _NOISE_OFFSETS, draw).to(x)[offsets[:, None] + positions]
        return x.add(noise.view(x.shape), alpha=deviation).clamp_(0, 1)


@lru_cache(maxsize=_NOISE_DRAWS)
def _normal_values(count: int, draw: int) -> Tensor:
    return torch.randn(count, generator=generator("cpu", "noise", draw), dtype=torch.float32, device="cpu")


class Jpeg(Grid[int]):
    """JPEG compression. The size is the lowest quality, so a smaller one is harsher.

    Pillow encodes it, as torchvision has deprecated its own codec.
    """

    usual_radius = 30
    sentence = "save the image as a JPEG file of quality {} or better"
    size_name = "lowest quality"
    mildest = _BEST_QUALITY

    def objection(self, size: float, shape: Sequence[int] | None) -> str | None:
        if size not in range(1, _BEST_QUALITY + 1):
            return "is not a quality; give a whole number from 1, the harshest, to 100."
        if shape is not None and shape[0] not in (1, 3):
            return f"needs grey or RGB images, but these have {shape[0]} channels; choose another threat."
        return None

    def scaled(self, size: float, factor: float) -> float:
        return max(1, round(_BEST_QUALITY - factor * (_BEST_QUALITY - size)))

    def settings(self, size: float) -> range:
        return range(int(size), _BEST_QUALITY + 1)

    def transform(self, x: Tensor, setting: int) -> Tensor:
        levels = (255 * x).round().to("cpu", torch.uint8).permute(0, 2, 3, 1).contiguous()
        for pixels in levels.squeeze(3).numpy():
            file = io.BytesIO()
            Image.fromarray(pixels).save(file, "JPEG", quality=setting)
            pixels[:] = np.asarray(Image.open(file, formats=["JPEG"]))
        return (levels.permute(0, 3, 1, 2).contiguous().to(x.dtype) / 255).to(x.device)


class Brightness(Grid[float]):
    """One amount added to every pixel. The grid has each 8-bit level, and the check allows any amount."""

    usual_radius = 0.2
    sentence = "brighten or darken the whole image by up to {} of the pixels' range"
    size_name = "shift"

    def objection(self, size: float, shape: Sequence[int] | None) -> str | None:
        return _beyond_pixel_range(size)

    def settings(self, size: float) -> list[float]:
        return [sign * shift for shift in multiples(1 / 255, size) for sign in (1, -1)]

    def transform(self, x: Tensor, setting: float) -> Tensor:
        return (x + setting).clamp_(0, 1)

    def allows(self, x: Tensor, candidate: Tensor, size: float) -> Tensor:
        # Clipping only shortens a pixel's change, so the largest change is the shift.
        delta = (candidate - x).flatten(1)
        shift = delta.gather(1, delta.abs().argmax(1, keepdim=True)).clamp(-size, size)
        return matches(candidate, (x + per_image(shift, x)).clamp_(0, 1))


def _beyond_pixel_range(size: float) -> str | None:
    if size >= 1:
        return f"wipes out the image, because pixels lie in [0, 1]; did you mean {size:g}/255?"
    return None
