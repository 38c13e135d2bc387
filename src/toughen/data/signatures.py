"""Short signatures that an image shares with its near copies, and from which it cannot be rebuilt.

A signature mixes the 47 lowest frequencies of the image in grey into 32 bytes. It drops their scale, and folds each
byte about an offset, which keeps small distances but loses the sign. Runs store signatures, so none may change.
Colour is kept apart, as one coarse hue, so that a grey copy still matches.
"""

import hashlib
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from toughen.data.imageset import ImageSet

SIGNATURE_BYTES = 32

_LEAST_SIDE = 8  # smaller images lack these frequencies
_THUMBNAIL_SIDE = 16
_BLUR = 0.6  # in pixels of the thumbnail
_LUMA = np.array([0.299, 0.587, 0.114])  # as JPEG and Pillow make grey
# Resizing weakens each band of frequencies by another factor, so each is scaled by its own strength.
_BAND_EDGES = (0, 3.3, 5.2, 7.1)
_BAND_WEIGHTS = (1, 1, 0.7)
# A band that is weaker than these holds mostly the noise of compression, which must not be magnified.
_NOISE_GREY_LEVELS = 1
_NOISE_SHARE_OF_CONTRAST = 0.08
_STEPS = 64  # of a byte, for one standard deviation. Unrelated images are then about 300 apart.

# Red, green and blue at thirds of a turn: a colour's angle is then its hue, and its length is 0 for grey.
_COLOUR_WHEEL = np.exp(2j * np.pi * np.arange(3) / 3)
_COLOUR_SIDE = 8
_FAINT_COLOUR = 16  # in grey levels. Compression tints an image by less.
_LEAST_HUE_AGREEMENT = 0.5  # where opposite colours cancel out, the remaining hue is noise
_CLEAR_SHARE_OF_COLOUR = 0.4
_HUES = 24
_NO_HUE = _HUES

type Hues = NDArray[np.uint8]  # (n,)
type Signatures = NDArray[np.uint8]  # (n, SIGNATURE_BYTES)


def has_signatures(images: ImageSet) -> bool:
    """Return whether the images have enough pixels to tell a near copy from another image."""
    return min(images.shape[1:]) >= _LEAST_SIDE


def signatures_of(images: ImageSet) -> Signatures:
    """Return each image's signature, which hardly depends on its size, colour, bit depth or compression."""
    directions, offsets = _projections()
    parts = [np.zeros((0, SIGNATURE_BYTES), np.uint8)]
    for chunk in images.chunks():
        folded = np.abs(_low_frequencies(chunk) @ directions - offsets)
        parts.append((_STEPS * folded).round().clip(max=255).astype(np.uint8))
    return np.concatenate(parts)


def grey_thumbnails(images: Tensor, side: int) -> NDArray[np.float64]:
    """Return uint8 or float images blurred and shrunk to (n, side, side) grey levels from 0 to 255."""
    channels = images.shape[1]
    channel_weights = _LUMA if channels == len(_LUMA) else np.full(channels, 1 / channels)
    return _mixed_thumbnails(images, side, channel_weights)


def colour_thumbnails(images: Tensor) -> NDArray[np.complex128]:
    """Return (n, pixels) points on the colour wheel, which are 0 where an image is grey."""
    if images.shape[1] != len(_COLOUR_WHEEL):
        return np.zeros((len(images), _COLOUR_SIDE**2), complex)
    return _mixed_thumbnails(images, _COLOUR_SIDE, _COLOUR_WHEEL).reshape(len(images), _COLOUR_SIDE**2)


def colours_differ(first: NDArray[np.complex128], second: NDArray[np.complex128]) -> NDArray[np.bool_]:
    """Return whether both colour thumbnails of each pair have colour, and clearly another one somewhere."""
    peaks = np.stack([np.abs(first).max(1), np.abs(second).max(1)])
    is_clear = np.abs(first - second).max(1) > _FAINT_COLOUR + _CLEAR_SHARE_OF_COLOUR * peaks.max(0)
    differ: NDArray[np.bool_] = is_clear & (peaks.min(0) > _FAINT_COLOUR)
    return differ


def hues_of(images: ImageSet) -> Hues:
    """Return the sector of the colour wheel that prevails in each image, or a mark that none does."""
    parts = [np.zeros(0, np.uint8)]
    for chunk in images.chunks():
        colours = colour_thumbnails(chunk)
        strengths = np.abs(colours)
        total = (strengths * colours).sum(1)  # weighted, so that a grey background does not dilute it
        is_strong = np.abs(total) > _FAINT_COLOUR * (1 + strengths.sum(1))
        is_agreed = np.abs(total) > _LEAST_HUE_AGREEMENT * np.square(strengths).sum(1)
        sectors = np.round(np.angle(total) / (2 * np.pi) * _HUES) % _HUES
        parts.append(np.where(is_strong & is_agreed, sectors, _NO_HUE).astype(np.uint8))
    return np.concatenate(parts)


def hues_differ(first: Hues, second: Hues) -> NDArray[np.bool_]:
    """Return whether both of each pair have a hue, and these are neither equal nor neighbours."""
    steps = (first.astype(np.int16) - second) % _HUES
    differ: NDArray[np.bool_] = (first != _NO_HUE) & (second != _NO_HUE) & (steps > 1) & (steps < _HUES - 1)
    return differ


def _mixed_thumbnails(images: Tensor, side: int, channel_weights: NDArray[Any]) -> NDArray[Any]:
    values = images.cpu().float().numpy()
    if images.is_floating_point():
        values = 255 * values
    height, width = values.shape[2:]
    vertical = _blur_weights(height, side)
    horizontal = _blur_weights(width, side)
    # Whole numbers add up exactly in float32, so a split does not depend on the machine.
    rows = vertical.astype(np.float32) @ values
    mixed = np.einsum("nchw,c->nhw", rows, channel_weights)
    thumbnails: NDArray[Any] = mixed @ horizontal.T / np.outer(vertical.sum(1), horizontal.sum(1))
    return thumbnails


def _low_frequencies(images: Tensor) -> NDArray[np.float64]:
    """Return a vector of at most unit length for each image."""
    thumbnails = grey_thumbnails(images, _THUMBNAIL_SIDE).reshape(len(images), -1)
    noise = np.hypot(_NOISE_GREY_LEVELS, _NOISE_SHARE_OF_CONTRAST * thumbnails.std(1, keepdims=True))
    bands = []
    for waves, weight in zip(_cosine_bands(), _BAND_WEIGHTS, strict=True):
        band = thumbnails @ waves
        strength = np.linalg.norm(band, axis=1, keepdims=True)
        bands.append(weight * band / np.hypot(strength, noise))
    return np.concatenate(bands, 1) / np.linalg.norm(_BAND_WEIGHTS)


@cache
def _blur_weights(length: int, side: int) -> NDArray[np.float64]:
    """Return (side, length) whole numbers: a Gaussian window for each pixel of the thumbnail."""
    positions = (np.arange(length) + 0.5) * side / length
    centres = np.arange(side)[:, None] + 0.5
    return np.round(64 * np.exp(-0.5 * ((positions - centres) / _BLUR) ** 2))


@cache
def _cosine_bands() -> list[NDArray[np.float64]]:
    """Return the waves of the discrete cosine transform in each band, as columns that measure in grey levels."""
    steps = np.arange(_THUMBNAIL_SIDE)
    cosines = np.cos(np.pi * np.outer(steps + 0.5, steps) / _THUMBNAIL_SIDE)
    cosines /= np.linalg.norm(cosines, axis=0)
    waves = np.kron(cosines, cosines) / _THUMBNAIL_SIDE
    frequencies = np.hypot(steps[:, None], steps).ravel()
    return [waves[:, (low < frequencies) & (frequencies <= high)] for low, high in pairwise(_BAND_EDGES)]


@cache
def _projections() -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return orthogonal random directions, and offsets. A hash draws them, as no release of NumPy changes it."""
    frequencies = sum(waves.shape[1] for waves in _cosine_bands())
    content = hashlib.shake_256(b"toughen signatures").digest(frequencies * SIGNATURE_BYTES)
    uniform = np.frombuffer(content, np.uint8).reshape(frequencies, SIGNATURE_BYTES) - 127.5
    left, _, right = np.linalg.svd(uniform, full_matrices=False)
    return left @ right * frequencies**0.5, np.linspace(-1, 1, SIGNATURE_BYTES)
