"""Decode an image file to pixels, in the same way for training, evaluation and prediction."""

import hashlib
from collections.abc import Buffer, Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from toughen.data.image_file import (
    ImageInput,
    is_deep_colour,
    is_deep_grey,
    load_upright,
    open_image,
    read_deep_colour,
)
from toughen.data.levels import Levels, flatten, peak_count, scale_deep, strips, visibility
from toughen.data.resize import Resize, crop, scale_image
from toughen.utils.errors import ToughenError

_EXIF_ORIENTATION = 0x0112
_SIDEWAYS_ORIENTATIONS = (5, 6, 7, 8)


class ImageFormat(NamedTuple):
    """The shape and bit depth that every image of a set is brought to, and how."""

    channels: int
    height: int
    width: int
    bits: int = 8  # images of more bits are kept as float32
    levels: Levels = Levels()
    resize: Resize = Resize()

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.channels, self.height, self.width

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(np.uint8 if self.bits == 8 else np.float32)


class DecodedImage(NamedTuple):
    """An image in a set's format, with its hashes from before and after the conversion."""

    pixels: NDArray[Any]  # (channels, height, width)
    original_digest: int
    digest: int


def digest(pixels: NDArray[Any]) -> int:
    """Return a 64-bit hash of (height, width, channels) pixels."""
    return _hash(pixels.shape, [np.ascontiguousarray(pixels).data])


def decode(encoded: ImageInput, location: str, image_format: ImageFormat) -> DecodedImage:
    """Return the image upright and in `image_format`. `location` names it in an error."""
    if isinstance(encoded, np.ndarray):
        height, width, channels = encoded.shape
        if (channels, height, width) == image_format.shape and image_format.bits == 8:
            unchanged_digest = digest(encoded)
            return DecodedImage(encoded.transpose(2, 0, 1), unchanged_digest, unchanged_digest)

    size = (image_format.height, image_format.width)
    with open_image(encoded, location) as opened:
        image = _load_standard(opened, encoded, image_format.levels, f"The image {location}")
        original_digest = _image_digest(image)
        if image.mode == "RGB" and image_format.channels == 1:
            image = image.convert("L")
        pixels = _to_array(scale_image(image, size, image_format.resize))

    if pixels.dtype != image_format.dtype:
        pixels = (255 * pixels).round().astype(np.uint8) if image_format.bits == 8 else pixels / np.float32(255)
    if pixels.shape[2] != image_format.channels:
        pixels = pixels.repeat(image_format.channels, 2)
    pixels = crop(pixels.transpose(2, 0, 1), size, image_format.resize)
    return DecodedImage(pixels, original_digest, digest(pixels.transpose(1, 2, 0)))


def read_format(encoded: ImageInput, location: str) -> ImageFormat:
    """Return the image's own format from its header, without decoding it."""
    with open_image(encoded, location) as image:
        width, height = image.size
        # Pillow turns a TIFF by itself. It decodes a PNG to look for EXIF data, so squares are not asked.
        may_be_sideways = width != height and image.format != "TIFF"
        if may_be_sideways and image.getexif().get(_EXIF_ORIENTATION) in _SIDEWAYS_ORIENTATIONS:
            width, height = height, width
        channels = 1 if _is_grey(image) else 3
        return ImageFormat(channels, height, width, bits=16 if is_deep_grey(image) else 8)


def read_peak(encoded: ImageInput, location: str) -> float | None:
    """Return the largest value of an image that has room for more than 8 bits, or None for any other."""
    # An unreadable image is reported when it is decoded, which it may never be.
    with suppress(ToughenError), open_image(encoded, location) as image:
        if is_deep_colour(image):
            return peak_count(read_deep_colour(image, encoded)[:, :, :3])
        if is_deep_grey(image):
            return peak_count(np.asarray(image))
    return None


def read_visibility(encoded: ImageInput, location: str) -> dict[str, float] | None:
    """Return how well a transparent image shows on each background, or None for any other."""
    with suppress(ToughenError), open_image(encoded, location) as image:
        if image.has_transparency_data and not is_deep_grey(image):
            return visibility(image)
    return None


def pillow_to_array(image: Image.Image) -> NDArray[Any]:
    """Return (1 or 3, height, width) values: uint8, or a deep grey image's own."""
    if not is_deep_grey(image):
        image = _to_standard_mode(image, Levels())
    values = _to_array(image).transpose(2, 0, 1)
    return values.astype(values.dtype.newbyteorder("="), copy=False)


def _load_standard(image: Image.Image, encoded: ImageInput, levels: Levels, subject: str) -> Image.Image:
    """Return the image upright and opaque, as grey, RGB or floats in [0, 1]."""
    if levels.depth != 16 and is_deep_colour(image):
        image = scale_deep(read_deep_colour(image, encoded), levels.depth, subject)
    else:
        load_upright(image)
    if is_deep_grey(image):
        return scale_deep(np.asarray(image), levels.depth, subject)
    return _to_standard_mode(image, levels)


def _is_grey(image: Image.Image) -> bool:
    return is_deep_grey(image) or image.mode in ("1", "L", "LA")


def _to_standard_mode(image: Image.Image, levels: Levels) -> Image.Image:
    mode = "L" if _is_grey(image) else "RGB"
    if image.has_transparency_data:
        return flatten(image, mode, levels)
    return image if image.mode == mode else image.convert(mode)


def _image_digest(image: Image.Image) -> int:
    """Return the `digest` of the image's pixels, without a copy of them all."""
    return _hash((image.height, image.width, len(image.getbands())), (strip.tobytes() for strip in strips(image)))


def _hash(shape: tuple[int, ...], pieces: Iterable[Buffer]) -> int:
    content = hashlib.sha256(repr(shape).encode())
    for piece in pieces:
        content.update(piece)
    return int.from_bytes(content.digest()[:8], signed=True)


def _to_array(image: Image.Image) -> NDArray[Any]:
    return np.asarray(image).reshape(image.height, image.width, -1)
