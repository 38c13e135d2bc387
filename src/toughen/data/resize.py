"""Bring an image to a model's input size: scale it, then cut out its centre. The terms are timm's."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from torch.nn.functional import interpolate

from toughen.utils.errors import ToughenError, unknown

type Size = tuple[int, ...]  # (height, width)

CROP_MODES = ("center", "squash", "border")
INTERPOLATIONS = ("bilinear", "bicubic", "lanczos", "nearest")
_MOST_IMAGE_SIZE = 4096
_LEAST_CROP_PCT = 0.1
_MOST_CROP_PCT = 2.0
_MOST_ASPECT_RATIO = 64


class Resize(NamedTuple):
    """How images are brought to the input size. The default stretches the whole image to it.

    Attributes:
        crop_mode: "squash" scales each side by itself. "center" keeps the aspect ratio and fits the shorter side.
            "border" keeps it, fits the longer side, and fills the rest.
        crop_pct: The input size as a share of the size that the image is scaled to.
        interpolation: One of `INTERPOLATIONS`.
        backend: "pillow" or "torch". Their results differ in rounding, which can change a close prediction.
        rounds_down: Whether the crop of an odd margin starts at half of it rounded down, and not to even.
        fill: The 8-bit colour of what the image does not cover, if that is not black.
    """

    crop_mode: str = "squash"
    crop_pct: float = 1.0
    interpolation: str = "bilinear"
    backend: str = "pillow"
    rounds_down: bool = False
    fill: tuple[int, ...] = ()

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Resize:
        """Read back what `_asdict` gave, from JSON."""
        resize = cls(**stored)._replace(fill=tuple(stored.get("fill", ())))
        ResizeChoice(resize.crop_mode, resize.crop_pct, resize.interpolation).require_valid()
        return resize

    @property
    def crops(self) -> bool:
        """Whether the result can be anything but the whole image, stretched."""
        return self.crop_mode != "squash" or self.crop_pct != 1

    def target(self, size: Size) -> Size:
        """Return the size that images are fitted to, before `size` is cut out of them."""
        return tuple(math.floor(side / self.crop_pct) for side in size)

    def scaled_size(self, original: Size, size: Size) -> Size:
        """Return the size that an image is scaled to, with the rounding of torchvision, timm and transformers."""
        target = self.target(size)
        if self.crop_mode == "squash":
            return target
        if self.crop_mode == "center" and target[0] == target[1]:
            return tuple(int(target[0] * side / min(original)) for side in original)
        ratios = [side / target_side for side, target_side in zip(original, target, strict=True)]
        ratio = min(ratios) if self.crop_mode == "center" else max(ratios)
        return tuple(max(1, round(side / ratio)) for side in original)

    def describe(self, size: Size) -> str:
        """Return a phrase such as "shorter side resized to 256 (bicubic), center crop of 224x224"."""
        height, width = self.target(size)
        scaled = f"resized to {height}x{width}"
        if self.crop_mode != "squash" and height == width:
            scaled = f"{'shorter' if self.crop_mode == 'center' else 'longer'} side resized to {height}"
        elif self.crop_mode != "squash":
            scaled = f"resized to {'cover' if self.crop_mode == 'center' else 'fit in'} {height}x{width}"
        if not self.crops:
            return f"{scaled} ({self.interpolation}), no crop"
        cut = "padded and cropped to" if self.crop_mode == "border" else "center crop of"
        return f"{scaled} ({self.interpolation}), {cut} {size[0]}x{size[1]}"


class ResizeChoice(NamedTuple):
    """What the user has said of the resizing. The rest stays as the model has it."""

    crop_mode: str | None = None
    crop_pct: float | None = None
    interpolation: str | None = None

    def require_valid(self) -> None:
        """Refuse an unknown name or an impossible share."""
        if self.crop_mode not in (None, *CROP_MODES):
            raise unknown("crop mode", self.crop_mode, CROP_MODES)
        if self.interpolation not in (None, *INTERPOLATIONS):
            raise unknown("interpolation", self.interpolation, INTERPOLATIONS)
        if self.crop_pct is not None and not _LEAST_CROP_PCT <= self.crop_pct <= _MOST_CROP_PCT:
            raise ToughenError(
                f"--crop-pct is a share from {_LEAST_CROP_PCT:g} to {_MOST_CROP_PCT:g}, not {self.crop_pct:g}; "
                "for a resize to 256 and a crop of 224, it is 0.875."
            )

    def applied_to(self, resize: Resize) -> Resize:
        """Return `resize` with these choices. A crop that is new keeps the aspect ratio, as is usual."""
        self.require_valid()
        if self.crop_pct is not None and not resize.crops:
            resize = resize._replace(crop_mode="center")
        return resize._replace(**{key: value for key, value in self._asdict().items() if value is not None})


def require_usable_sides(sides: Iterable[int], origin: object) -> None:
    """Refuse an image size that a model's config or metadata asks for, before anything is made at that size."""
    for side in sides:
        if not 1 <= side <= _MOST_IMAGE_SIZE:
            raise ToughenError(
                f"{origin} asks for images of {side:,} pixels a side, but the limit is {_MOST_IMAGE_SIZE:,}; "
                "mend its preprocessing."
            )


def crop_pct_of(side: int, scaled_side: int) -> float:
    """Return the `crop_pct` under which an image is scaled to `scaled_side`, and `side` is cut out."""
    share = side / scaled_side
    return share if math.floor(side / share) == scaled_side else math.nextafter(share, 0)


def scale_image(image: Image.Image, size: Size, resize: Resize) -> Image.Image:
    """Return a grey, RGB or float image at the size from which `crop` cuts `size`."""
    if resize.crop_mode == "center":
        image = _without_far_ends(image)
    height, width = resize.scaled_size((image.height, image.width), size)
    if image.size == (width, height):
        return image
    if resize.backend == "torch" and image.mode != "F":
        pixels = torch.from_numpy(np.array(image)).view(1, image.height, image.width, -1).permute(0, 3, 1, 2)
        scaled = _interpolate(pixels, (height, width), resize)
        return Image.fromarray(scaled[0].permute(1, 2, 0).squeeze(2).numpy())
    image = image.resize((width, height), Image.Resampling[resize.interpolation.upper()])
    if image.mode == "F" and resize.interpolation != "bilinear":  # these filters overshoot at edges
        return Image.fromarray(np.asarray(image).clip(0, 1))
    return image


def crop(pixels: NDArray[Any], size: Size, resize: Resize) -> NDArray[Any]:
    """Return the centre of (..., channels, height, width) pixels, filled up where they are smaller than `size`."""
    if pixels.shape[-2:] == size:
        return pixels
    fill = np.array(resize.fill or [0], np.float32)
    if len(fill) != pixels.shape[-3]:
        fill = fill.mean(keepdims=True)
    cropped = np.empty((*pixels.shape[:-2], *size), pixels.dtype)
    cropped[...] = (fill if pixels.dtype == np.uint8 else fill / 255)[:, None, None]
    rows, to_rows = _centre(pixels.shape[-2], size[0], resize)
    columns, to_columns = _centre(pixels.shape[-1], size[1], resize)
    cropped[..., to_rows, to_columns] = pixels[..., rows, columns]
    return cropped


def resize_batch(images: Tensor, size: Size, resize: Resize) -> Tensor:
    """Return the batch at `size`. 8-bit images stay 8-bit, and get the same pixels as files do."""
    if images.dtype != torch.uint8:
        images = images.to(torch.promote_types(images.dtype, torch.float32))
        scaled = _interpolate(images, resize.scaled_size(images.shape[2:], size), resize).clamp_(0, 1)
        return torch.from_numpy(crop(scaled.cpu().numpy(), size, resize)).to(images.device)

    resized = np.empty((*images.shape[:2], *size), np.uint8)
    for number, planes in enumerate(images.cpu().numpy()):
        scaled_planes = [scale_image(Image.fromarray(plane), size, resize) for plane in planes]
        resized[number] = crop(np.stack([np.asarray(plane) for plane in scaled_planes]), size, resize)
    return torch.from_numpy(resized)


def _interpolate(images: Tensor, size: Size, resize: Resize) -> Tensor:
    if resize.interpolation == "nearest":
        return interpolate(images, size, mode="nearest-exact")
    return interpolate(images, size, mode=resize.interpolation, antialias=True)


def _centre(side: int, wanted: int, resize: Resize) -> tuple[slice, slice]:
    """Return the part of a side that is kept, and where that goes."""
    if side < wanted:
        start = (wanted - side) // 2
        return slice(None), slice(start, start + side)
    start = (side - wanted) // 2 if resize.rounds_down else round((side - wanted) / 2)
    return slice(start, start + wanted), slice(None)


def _without_far_ends(image: Image.Image) -> Image.Image:
    """Cut off the ends of a thin strip, which the crop discards, and which could be scaled to gigabytes."""
    longest = _MOST_ASPECT_RATIO * min(image.size)
    left, top = (max(0, side - longest) // 2 for side in image.size)
    if left == top == 0:
        return image
    return image.crop((left, top, image.width - left, image.height - top))
