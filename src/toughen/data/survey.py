"""Look at a split's images before they are decoded: their formats, the bits in use, and their transparency."""

import logging
import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from toughen.data.cache import map_images, remembered
from toughen.data.decode import ImageFormat, read_format, read_peak, read_visibility
from toughen.data.levels import BACKGROUNDS, Levels, depth_of
from toughen.data.readers.arrays import has_deep_integers
from toughen.data.store import ImageStore

log = logging.getLogger("toughen")

_IMAGES_FOR_FORMATS = 256
_IMAGES_FOR_LEVELS = 64  # fewer, since these may have to be decoded
_FAINT_VISIBILITY = 0.25
_TOLERATED_FAINT_SHARE = 0.1
_SUSPICIOUS_UNUSED_BITS = 4

type Images = ImageStore | Tensor


class _Peaks(NamedTuple):
    """What some images show of their depth."""

    largest: float  # of the values in deep images
    deep_share: float  # of the images


def survey_formats(store: ImageStore, rows: NDArray[np.int64]) -> Counter[ImageFormat]:
    """Count the formats of a sample of the images, or of all if the sample is grey: one colour image matters."""

    def count_formats() -> list[tuple[tuple[int, int, int, int], int]]:
        stride = math.ceil(len(rows) / _IMAGES_FOR_FORMATS)
        formats = Counter(map_images(read_format, store, rows[::stride]))
        if stride > 1 and all(image_format.channels == 1 for image_format in formats):
            formats = Counter(map_images(read_format, store, rows))
        return [((*each.shape, each.bits), count) for each, count in formats.items()]

    counts = remembered("formats", store, rows, count_formats)
    return Counter({ImageFormat(*fields): count for fields, count in counts})


def choose_levels(
    images: Images, rows: NDArray[np.int64], earlier: Levels | None, others: Sequence[Images] = ()
) -> Levels:
    """Return how to read deep and transparent images, and log what is unusual about them.

    Args:
        images: The images of a split.
        rows: Those of them that will be used.
        earlier: The levels of the model's run, if it has one. What that has fixed stays.
        others: The source's other splits, which the depth must hold too.
    """
    if isinstance(images, ImageStore) and images.image_format:  # plain 8-bit pixels
        return earlier or Levels()
    sample = np.sort(np.random.default_rng(0).choice(rows, min(len(rows), _IMAGES_FOR_LEVELS), replace=False))
    peaks = _survey_peaks(images, sample)
    if earlier is None:
        depth = _choose_depth(peaks, [images, *others]) if peaks.deep_share > 0 else None
        return Levels(depth, _choose_background(images, sample))

    # If a run has no depth, a few deep images among its own were each read by their own, and must be again.
    if peaks.deep_share <= 0.5:
        return earlier
    if earlier.depth is None:
        return earlier._replace(depth=_choose_depth(peaks, [images, *others]))
    if depth_of(peaks.largest) <= earlier.depth - _SUSPICIOUS_UNUSED_BITS:
        log.warning(
            "These images reach about %d, but the run reads them as %d-bit, so the model sees them nearly black.",
            peaks.largest,
            earlier.depth,
        )
    return earlier


def _survey_peaks(images: Images, rows: NDArray[np.int64]) -> _Peaks:
    if isinstance(images, Tensor):
        if not has_deep_integers(images):
            return _Peaks(0, 0)
        return _Peaks(float(images.cpu().numpy().max()), 1)
    store = images

    def measure() -> _Peaks:
        peaks = [peak for peak in map_images(read_peak, store, rows) if peak is not None]
        return _Peaks(max(peaks, default=0), len(peaks) / len(rows))

    return _Peaks(*remembered("peaks", store, rows, measure))


def _choose_depth(sample: _Peaks, splits: Sequence[Images]) -> int:
    """Return the fewest bits that hold every image of the splits."""
    if depth_of(sample.largest) == 16 and isinstance(splits[0], ImageStore):  # the others need not be decoded
        return 16
    largest = 0.0
    for images in splits:
        count = len(images) if isinstance(images, Tensor) else len(images.keys)
        largest = max(largest, _survey_peaks(images, np.arange(count)).largest)
    depth = depth_of(largest)
    if depth != 16:
        log.warning("The images reach %d, so they are read as %d-bit: %d is white.", largest, depth, 2**depth - 1)
    return depth


def _choose_background(images: Images, sample: NDArray[np.int64]) -> str | None:
    """Return the background on which the fewest transparent images are faint, or None if there are none."""
    if isinstance(images, Tensor):
        return None
    store = images

    def measure() -> list[dict[str, float]]:
        return [visibility for visibility in map_images(read_visibility, store, sample) if visibility]

    visibilities = remembered("visibilities", store, sample, measure)
    if not visibilities:
        return None
    faint = {name: sum(each[name] < _FAINT_VISIBILITY for each in visibilities) for name in BACKGROUNDS}
    if faint["white"] <= _TOLERATED_FAINT_SHARE * len(visibilities):
        return "white"
    background = min(BACKGROUNDS, key=lambda name: faint[name])
    if background != "white":
        log.warning("Some transparent images would hardly show on white, so all are put on %s.", background)
    return background
