"""Open an image file with Pillow, within the limits on its size and on memory."""

import io
import os
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile, ImageOps, UnidentifiedImageError

from toughen.utils.errors import ToughenError, brief
from toughen.utils.memory import MemoryBudget, memory_limit

MAX_PIXELS = 178_956_970  # Pillow's own limit
# Pillow reads more formats, but some of those hand the file to another program.
_FILE_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF", "JPEG2000")
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".avif", ".jp2", ".heic", ".heif", ".hif"),
)
_DECODING_SHARE_OF_MEMORY = 0.25
_USUAL_BYTES_A_PIXEL = 16  # Pillow holds a colour pixel in 4, and conversions make copies
_LEAST_BYTES_A_PIXEL = 8
_NEGLIGIBLE_BYTES = 64 << 20  # not worth looking up the limit for
_DEEP_COLOUR = re.compile(r"(RGB[AX]?);16([BLN])")  # Pillow's raw modes: big-endian, little-endian or native

# A path, a file's content, or (height, width, 1 or 3) pixels.
type ImageInput = str | bytes | NDArray[np.uint8]


@contextmanager
def ignore_pillow_warnings() -> Iterator[None]:
    """Silence Pillow's warnings about large images and odd metadata. Use it on the main thread only."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"PIL\.")
        yield


@contextmanager
def open_image(encoded: ImageInput, location: str) -> Iterator[Image.Image]:
    """Open an image once there is memory to decode it, and turn any failure into an error that names it."""
    if isinstance(encoded, np.ndarray):
        yield Image.fromarray(encoded[:, :, 0] if encoded.shape[2] == 1 else encoded)
        return
    try:
        with _open_file(encoded) as image:
            pixels = image.width * image.height
            if pixels > MAX_PIXELS:
                raise Image.DecompressionBombError
            _require_memory(pixels, location)
            with _decoding_budget().reserve(pixels * _USUAL_BYTES_A_PIXEL):
                yield image
                image.close()  # frees the pixels before the next image takes their place
    except ToughenError:
        raise
    except Image.DecompressionBombError:
        raise ToughenError(
            f"The image {location} has more than the {MAX_PIXELS:,} pixels that are safe to decode; "
            "shrink or remove it."
        ) from None
    except UnidentifiedImageError:
        raise ToughenError(
            f"The image {location} cannot be read (it is damaged, or in a format other than "
            f"{', '.join(_FILE_FORMATS)} or HEIC); convert or remove it."
        ) from None
    except Exception as error:  # each decoder has errors of its own
        raise ToughenError(f"The image {location} cannot be read ({brief(error)}); repair or remove it.") from None


def _require_memory(pixels: int, location: str) -> None:
    """Refuse an image that would get the process killed even if it were decoded alone."""
    needed = pixels * _LEAST_BYTES_A_PIXEL
    if needed > _NEGLIGIBLE_BYTES and needed > memory_limit():
        raise ToughenError(
            f"The image {location} needs {needed / 2**20:,.0f} MiB to decode, but this process may use only "
            f"{memory_limit() / 2**20:,.0f}; shrink it, or raise the memory limit."
        )


@cache
def _decoding_budget() -> MemoryBudget:
    processes = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return MemoryBudget(int(_DECODING_SHARE_OF_MEMORY * memory_limit() / processes))


def _open_file(encoded: str | bytes) -> ImageFile.ImageFile:
    def source() -> str | io.BytesIO:
        return io.BytesIO(encoded) if isinstance(encoded, bytes) else encoded

    Image.init()
    try:
        return Image.open(source(), formats=[name for name in _FILE_FORMATS if name in Image.OPEN])
    except UnidentifiedImageError as unidentified:
        # The class is used directly, since to register it would change `Image.open` for the whole process.
        from pillow_heif import HeifImageFile

        try:
            heif: ImageFile.ImageFile = HeifImageFile(source())
        except SyntaxError:
            raise unidentified from None
        return heif


def is_deep_grey(image: Image.Image) -> bool:
    """Return whether the image is grey with more than 8 bits, which Pillow's modes I and F are."""
    return image.mode.startswith(("I", "F"))


def is_deep_colour(image: Image.Image) -> bool:
    """Return whether a file that is not loaded yet has 16 bits a colour, of which Pillow keeps the upper 8."""
    if not isinstance(image, ImageFile.ImageFile) or image.format not in ("PNG", "TIFF") or not image.tile:
        return False
    return _DEEP_COLOUR.fullmatch(_raw_mode(image.tile[0].args)) is not None


def load_upright(image: Image.Image) -> None:
    """Decode the image, and turn it as its EXIF data says."""
    image.load()
    ImageOps.exif_transpose(image, in_place=True)


def read_deep_colour(image: Image.Image, encoded: ImageInput) -> NDArray[np.uint16]:
    """Return all 16 bits of an image for which `is_deep_colour` holds, upright."""
    assert not isinstance(encoded, np.ndarray), "arrays have 8 bits"
    load_upright(image)
    values = np.array(image, np.uint16)
    values <<= 8
    # Under the other byte order, the bytes that Pillow keeps are the lower ones.
    with _open_file(encoded) as lower_bytes:
        lower_bytes.tile = [tile._replace(args=_with_other_byte_order(tile.args)) for tile in lower_bytes.tile]
        load_upright(lower_bytes)
        values |= np.asarray(lower_bytes)
    return values


def _raw_mode(decoder_arguments: Any) -> str:
    return str(decoder_arguments[0] if isinstance(decoder_arguments, tuple) else decoder_arguments)


def _with_other_byte_order(decoder_arguments: Any) -> Any:
    raw_mode = _raw_mode(decoder_arguments)
    is_big_endian = raw_mode.endswith("B") or (raw_mode.endswith("N") and sys.byteorder == "big")
    swapped = raw_mode[:-1] + ("L" if is_big_endian else "B")
    if isinstance(decoder_arguments, tuple):
        return (swapped, *decoder_arguments[1:])
    return swapped
