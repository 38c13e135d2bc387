"""Bring deep and transparent images to plain pixels: which value is white, and what lies behind the image."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from toughen.utils.errors import ToughenError

BACKGROUNDS = {"white": 255, "black": 0, "grey": 128}  # in order of preference
_DEPTHS = range(8, 33, 2)
_LEAST_PEAK_OF_FLOAT_COUNTS = 8  # fractions that reach less are more likely normalised than dark
_HIDDEN_CONTRAST = 1 / 8  # of the contrast in the alpha channel
_STRIP_PIXELS = 1 << 20
_THUMBNAIL_SIDE = 256


class Levels(NamedTuple):
    """How a set's stored values become pixels. Where a field is None, each image decides for itself.

    Attributes:
        depth: How many bits are in use, in images that have room for more than 8.
        background: The colour behind whatever is transparent.
        is_legacy: Whether to read exactly as toughen 0.1 did, which let drawings vanish into the background.
    """

    depth: int | None = None
    background: str | None = None
    is_legacy: bool = False


LEGACY_LEVELS = Levels(depth=16, background="white", is_legacy=True)


def depth_of(peak: float) -> int:
    """Return the fewest bits, of 8, 10, 12 and so on, that hold values up to `peak`."""
    return next((depth for depth in _DEPTHS if peak < 2**depth), _DEPTHS[-1])


def full_scale(peak: float, depth: int | None, subject: str) -> int:
    """Return the value that is white at `depth`, or raise if `subject` has a `peak` beyond it."""
    depth = depth or depth_of(peak)
    white: int = 2**depth - 1
    if peak >= white + 1:
        raise ToughenError(
            f"{subject} reaches {peak:.0f}, but the model's images have {depth} bits, so {white} is white; "
            "scale it to that range, or train on images like it."
        )
    return white


def peak_count(values: NDArray[Any]) -> float | None:
    """Return the largest of a deep image's values, or None if they are floats in [0, 1], which need no scale."""
    low = float(values.min())
    peak = float(values.max())
    if not 0 <= low <= peak < np.inf:
        raise ValueError(f"its values run from {low:g} to {peak:g}, but must be finite and at least 0")
    if values.dtype.kind != "f":
        return peak
    if peak <= 1:
        return None
    if peak < _LEAST_PEAK_OF_FLOAT_COUNTS and (values % 1).any():
        raise ValueError(f"its values reach {peak:g}, where 1 is white")
    return peak


def scale_deep(values: NDArray[Any], depth: int | None, subject: str) -> Image.Image:
    """Return deep values as an image: floats in [0, 1] if they are grey and need more than 8 bits, else 8-bit."""
    is_colour = values.ndim == 3
    peak = peak_count(values[:, :, :3] if is_colour else values)
    if peak is None:
        return Image.fromarray(values)
    white = full_scale(peak, depth, subject)
    if white == 255 and values.dtype.kind != "f":
        return Image.fromarray(values.clip(max=255).astype(np.uint8))
    if is_colour:
        eight_bit = (np.arange(2**16) * (255 / white)).round().clip(max=255).astype(np.uint8)
        return Image.fromarray(eight_bit[values])
    pixels = values.astype(np.float32)
    pixels /= white
    return Image.fromarray(pixels.clip(max=1, out=pixels))


def flatten(image: Image.Image, mode: str, levels: Levels) -> Image.Image:
    """Return an image with transparency as an opaque one of `mode`, in which its drawing can be seen."""
    background = levels.background or "white"
    flat = _composite(image, mode, background)
    contrast = _contrast(flat)
    if levels.is_legacy or contrast >= 255 * _HIDDEN_CONTRAST:
        return flat

    alpha = _map_strips(image, "L", lambda strip: strip.convert("RGBA").getchannel("A"))
    if alpha.getbbox() is None:  # some programs leave an alpha channel that they do not use at 0
        return _map_strips(image, mode, lambda strip: strip.convert("RGBA").convert(mode))
    if contrast >= _contrast(alpha) * _HIDDEN_CONTRAST:
        return flat
    if levels.background is None:
        return _composite(image, mode, "black")
    # The drawing has the colour of the set's background, so it gets another.
    redrawn = Image.new(mode, image.size, background)
    redrawn.paste("white" if background == "black" else "black", mask=alpha)
    return redrawn


def visibility(image: Image.Image) -> dict[str, float] | None:
    """Return how far the image's colours are from each background, from 0 to 1, or None if its alpha is even."""
    size = (min(image.width, _THUMBNAIL_SIDE), min(image.height, _THUMBNAIL_SIDE))
    pixels = np.asarray(image.resize(size, Image.Resampling.NEAREST).convert("RGBA"), np.float32)
    colours = pixels[:, :, :3]
    alpha = pixels[:, :, 3]
    if alpha.min() == alpha.max():
        return None
    return {
        name: float(np.average(np.abs(colours - value).max(2), weights=alpha)) / 255
        for name, value in BACKGROUNDS.items()
    }


def strips(image: Image.Image) -> Iterator[Image.Image]:
    """Yield the image from top to bottom in pieces, so that work on a large one makes no whole copies."""
    rows = max(1, _STRIP_PIXELS // image.width)
    if rows >= image.height:
        yield image
        return
    for top in range(0, image.height, rows):
        yield image.crop((0, top, image.width, min(top + rows, image.height)))


def _map_strips(image: Image.Image, mode: str, function: Callable[[Image.Image], Image.Image]) -> Image.Image:
    result = Image.new(mode, image.size)
    top = 0
    for strip in strips(image):
        result.paste(function(strip), (0, top))
        top += strip.height
    return result


def _composite(image: Image.Image, mode: str, background: str) -> Image.Image:
    def composite_strip(strip: Image.Image) -> Image.Image:
        return Image.alpha_composite(Image.new("RGBA", strip.size, background), strip.convert("RGBA")).convert(mode)

    return _map_strips(image, mode, composite_strip)


def _contrast(image: Image.Image) -> int:
    """Return the widest range of values in any channel of an 8-bit image."""
    return int(np.ptp(np.reshape(image.getextrema(), (-1, 2)), axis=1).max())
