"""From an image file to pixels. Training, evaluation and prediction all come through here."""

import hashlib
import io
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError
from torch import Tensor
from torch.nn.functional import interpolate

from toughen.utils.errors import ToughenError, brief

MOST_PIXELS = 178_956_970  # Pillow's own limit
# Pillow reads more, but some of those hand the file to another program.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF", "JPEG2000")
SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".avif", ".jp2"),
    *(".heic", ".heif"),  # not readable, but to skip a phone's photos would lose data
)
_EXIF_ORIENTATION = 0x0112
THREADS = min(os.process_cpu_count() or 1, 16)

ImageInput = str | bytes | NDArray[np.uint8]  # a path, a file's content, or (height, width, 1 or 3) pixels


class ImageFormat(NamedTuple):
    """What every image is brought to."""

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


def digest(image: NDArray[Any]) -> int:
    """64 bits that stand for (height, width, channels) pixels."""
    content = hashlib.sha256(repr(image.shape).encode())
    content.update(np.ascontiguousarray(image).data)
    return int.from_bytes(content.digest()[:8], signed=True)


def in_parallel[Job, Done](
    work: Callable[[Job], Done], jobs: Iterable[Job], threads: int = THREADS
) -> Iterator[Done]:
    """`map`, a few jobs ahead. Threads will do, since Pillow and NumPy release the interpreter's lock."""
    with ThreadPoolExecutor(threads) as pool:
        yield from pool.map(work, jobs, buffersize=2 * threads)


@contextmanager
def quietly() -> Iterator[None]:
    """Without Pillow's warnings about large images and odd metadata. For the main thread only."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"PIL\.")
        yield


@contextmanager
def _opened(item: ImageInput, place: str) -> Iterator[Image.Image]:
    if isinstance(item, np.ndarray):
        yield Image.fromarray(item[:, :, 0] if item.shape[2] == 1 else item)
        return
    Image.init()
    formats = [name for name in _FORMATS if name in Image.OPEN]
    try:
        with Image.open(io.BytesIO(item) if isinstance(item, bytes) else item, formats=formats) as picture:
            if picture.width * picture.height > MOST_PIXELS:
                raise Image.DecompressionBombError
            yield picture
    except Image.DecompressionBombError:
        raise ToughenError(
            f"The image {place} has more than the {MOST_PIXELS:,} pixels that are safe to decode; "
            "shrink or remove it."
        ) from None
    except UnidentifiedImageError:
        raise ToughenError(
            f"The image {place} cannot be read (it is damaged, or in a format other than "
            f"{', '.join(formats)}); convert or remove it."
        ) from None
    except Exception as error:  # each decoder has errors of its own
        raise ToughenError(f"The image {place} cannot be read ({brief(error)}); repair or remove it.") from None


def _is_deep(picture: Image.Image) -> bool:
    return picture.mode[0] in "IF"


def _is_grey(picture: Image.Image) -> bool:
    return _is_deep(picture) or picture.mode in ("1", "L", "LA")


def own_form(item: ImageInput, place: str) -> ImageFormat:
    """From the header, without decoding."""
    with _opened(item, place) as picture:
        width, height = picture.size
        # Pillow turns a TIFF by itself, and decodes a PNG to look for its EXIF data.
        if (
            width != height
            and picture.format != "TIFF"
            and picture.getexif().get(_EXIF_ORIENTATION) in (5, 6, 7, 8)
        ):
            width, height = height, width
        return ImageFormat(1 if _is_grey(picture) else 3, height, width, 16 if _is_deep(picture) else 8)


def _plain(picture: Image.Image) -> Image.Image:
    """Grey, RGB, or floats in [0, 1], with whatever is transparent on white."""
    if _is_deep(picture):
        values = np.asarray(picture, np.float32) / (1 if picture.mode == "F" else 65535)
        if not 0 <= values.min() <= values.max() <= 1:
            raise ValueError("its values are outside 0 to 65535, or outside 0 to 1 for floats")
        return Image.fromarray(values)
    mode = "L" if _is_grey(picture) else "RGB"
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture if picture.mode == mode else picture.convert(mode)


def _array(picture: Image.Image) -> NDArray[Any]:
    return np.asarray(picture).reshape(picture.height, picture.width, -1)


def picture_array(picture: Image.Image) -> NDArray[Any]:
    """(1 or 3, height, width): uint8, or float32 in [0, 1] for 16-bit grey."""
    return _array(_plain(picture)).transpose(2, 0, 1)


def decode(item: ImageInput, place: str, form: ImageFormat) -> tuple[NDArray[Any], int, int]:
    """(channels, height, width) pixels in `form`, and the digests of the image before and after."""
    if isinstance(item, np.ndarray) and ImageFormat(item.shape[2], *item.shape[:2]) == form:
        return item.transpose(2, 0, 1), (same := digest(item)), same
    with _opened(item, place) as opened:
        opened.load()
        ImageOps.exif_transpose(opened, in_place=True)
        picture = _plain(opened)
        pixels = original = _array(picture)
        if picture.mode == "RGB" and form.channels == 1:
            pixels = _array(picture := picture.convert("L"))
        if picture.size != (form.width, form.height):
            pixels = _array(picture.resize((form.width, form.height), Image.Resampling.BILINEAR))
    if pixels.dtype != form.dtype:
        pixels = (255 * pixels).round().astype(np.uint8) if form.bits == 8 else pixels / np.float32(255)
    if pixels.shape[2] != form.channels:
        pixels = pixels.repeat(form.channels, 2)
    before = digest(original)
    return pixels.transpose(2, 0, 1), before, before if pixels is original else digest(pixels)


def resized(images: Tensor, size: tuple[int, ...]) -> Tensor:
    """A batch at (height, width), bilinear with antialiasing. 8-bit images stay 8-bit."""
    if images.dtype != torch.uint8:
        images = images.to(torch.promote_types(images.dtype, torch.float32))
        return interpolate(images, size, mode="bilinear", antialias=True).clamp_(0, 1)
    # torch rounds otherwise than Pillow, and arrays must give the pixels that files do.
    planes = np.empty((len(images) * images.shape[1], *size), np.uint8)
    for number, plane in enumerate(images.flatten(0, 1).cpu().numpy()):
        planes[number] = np.asarray(Image.fromarray(plane).resize((size[1], size[0]), Image.Resampling.BILINEAR))
    return torch.from_numpy(planes).view(*images.shape[:2], *size)
