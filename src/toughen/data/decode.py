"""Decode an image file to pixels, in the same way for training, evaluation and prediction."""

import hashlib
import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from toughen.utils.errors import ToughenError, brief

MAX_PIXELS = 178_956_970  # Pillow's own limit
# Pillow reads more formats, but some of those hand the file to another program.
_FILE_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF", "JPEG2000")
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".avif", ".jp2"),
    *(".heic", ".heif"),  # not readable, but to skip a phone's photos would lose data
)
_EXIF_ORIENTATION = 0x0112
_SIDEWAYS_ORIENTATIONS = (5, 6, 7, 8)

# A path, a file's content, or (height, width, 1 or 3) pixels.
type ImageInput = str | bytes | NDArray[np.uint8]


class ImageFormat(NamedTuple):
    """The shape and bit depth that every image of a set is brought to."""

    channels: int
    height: int
    width: int
    bits: int = 8  # images of more bits are kept as float32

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
    content = hashlib.sha256(repr(pixels.shape).encode())
    content.update(np.ascontiguousarray(pixels).data)
    return int.from_bytes(content.digest()[:8], signed=True)


def decode(encoded: ImageInput, location: str, image_format: ImageFormat) -> DecodedImage:
    """Return the image upright and in `image_format`. `location` names it in an error."""
    if isinstance(encoded, np.ndarray):
        height, width, channels = encoded.shape
        if ImageFormat(channels, height, width) == image_format:
            unchanged_digest = digest(encoded)
            return DecodedImage(encoded.transpose(2, 0, 1), unchanged_digest, unchanged_digest)

    size = (image_format.width, image_format.height)
    with _open_image(encoded, location) as opened:
        opened.load()
        ImageOps.exif_transpose(opened, in_place=True)
        image = _to_standard_mode(opened)
        original = _to_array(image)
        pixels = original
        if image.mode == "RGB" and image_format.channels == 1:
            image = image.convert("L")
            pixels = _to_array(image)
        if image.size != size:
            pixels = _to_array(image.resize(size, Image.Resampling.BILINEAR))

    if pixels.dtype != image_format.dtype:
        pixels = (255 * pixels).round().astype(np.uint8) if image_format.bits == 8 else pixels / np.float32(255)
    if pixels.shape[2] != image_format.channels:
        pixels = pixels.repeat(image_format.channels, 2)
    original_digest = digest(original)
    final_digest = original_digest if pixels is original else digest(pixels)
    return DecodedImage(pixels.transpose(2, 0, 1), original_digest, final_digest)


def read_format(encoded: ImageInput, location: str) -> ImageFormat:
    """Return the image's own format from its header, without decoding it."""
    with _open_image(encoded, location) as image:
        width, height = image.size
        # Pillow turns a TIFF by itself. It decodes a PNG to look for EXIF data, so squares are not asked.
        may_be_sideways = width != height and image.format != "TIFF"
        if may_be_sideways and image.getexif().get(_EXIF_ORIENTATION) in _SIDEWAYS_ORIENTATIONS:
            width, height = height, width
        channels = 1 if _is_grey(image) else 3
        return ImageFormat(channels, height, width, bits=16 if _is_high_depth(image) else 8)


def pillow_to_array(image: Image.Image) -> NDArray[Any]:
    """Return (1 or 3, height, width) pixels: uint8, or float32 in [0, 1] for 16-bit grey."""
    return _to_array(_to_standard_mode(image)).transpose(2, 0, 1)


@contextmanager
def ignore_pillow_warnings() -> Iterator[None]:
    """Silence Pillow's warnings about large images and odd metadata. Use it on the main thread only."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"PIL\.")
        yield


@contextmanager
def _open_image(encoded: ImageInput, location: str) -> Iterator[Image.Image]:
    """Open an image, and turn any failure while it is open into an error that names it."""
    if isinstance(encoded, np.ndarray):
        yield Image.fromarray(encoded[:, :, 0] if encoded.shape[2] == 1 else encoded)
        return
    Image.init()
    formats = [name for name in _FILE_FORMATS if name in Image.OPEN]
    file = io.BytesIO(encoded) if isinstance(encoded, bytes) else encoded
    try:
        with Image.open(file, formats=formats) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        raise ToughenError(
            f"The image {location} has more than the {MAX_PIXELS:,} pixels that are safe to decode; "
            "shrink or remove it."
        ) from None
    except UnidentifiedImageError:
        raise ToughenError(
            f"The image {location} cannot be read (it is damaged, or in a format other than "
            f"{', '.join(formats)}); convert or remove it."
        ) from None
    except Exception as error:  # each decoder has errors of its own
        raise ToughenError(f"The image {location} cannot be read ({brief(error)}); repair or remove it.") from None


def _is_high_depth(image: Image.Image) -> bool:
    """Return whether the image is grey with more than 8 bits, which Pillow's modes I and F are."""
    return image.mode.startswith(("I", "F"))


def _is_grey(image: Image.Image) -> bool:
    return _is_high_depth(image) or image.mode in ("1", "L", "LA")


def _to_standard_mode(image: Image.Image) -> Image.Image:
    """Return the image as grey, RGB or floats in [0, 1], with whatever is transparent on white."""
    if _is_high_depth(image):
        full_scale = 1 if image.mode == "F" else 65535
        values = np.asarray(image, np.float32) / full_scale
        if not 0 <= values.min() <= values.max() <= 1:
            raise ValueError("its values are outside 0 to 65535, or outside 0 to 1 for floats")
        return Image.fromarray(values)
    mode = "L" if _is_grey(image) else "RGB"
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)


def _to_array(image: Image.Image) -> NDArray[Any]:
    return np.asarray(image).reshape(image.height, image.width, -1)
