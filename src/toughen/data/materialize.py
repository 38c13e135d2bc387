"""Choose one format for a split's images, and load rows of the split in it."""

import math
from collections import Counter
from collections.abc import Sequence
from statistics import median_low
from typing import NamedTuple

import torch
from torch import Tensor

from toughen.data.cache import load_cached
from toughen.data.decode import ImageFormat
from toughen.data.imageset import ImageSet
from toughen.data.index import SplitIndex
from toughen.data.levels import LEGACY_LEVELS, Levels, full_scale
from toughen.data.readers.arrays import has_deep_integers
from toughen.data.resize import Resize, ResizeChoice
from toughen.data.survey import choose_levels, survey_formats
from toughen.utils.errors import ToughenError

# Files keep their size if this share of them have it, and its longer side is at most this.
_MIN_SHARE_OF_KEPT_SIZE = 0.9
_MAX_KEPT_SIDE = 256


class Sizing(NamedTuple):
    """How to choose the size and channels of a set's images.

    Attributes:
        image_size: The side of the square that the user asked for, if any.
        usual_size: The side for images that are large or of mixed sizes.
        image_format: The model's own format, if that is known. `image_size` overrides its size.
        levels: An earlier run's levels, for images that do not take the rest of its format.
        usual_resize: How to resize images for a model without a format of its own.
        chosen: What the user has said of the resizing. It overrides all else.
    """

    image_size: int | None = None
    usual_size: int = 64
    image_format: ImageFormat | None = None
    levels: Levels | None = None
    usual_resize: Resize = Resize()
    chosen: ResizeChoice = ResizeChoice()

    def choose(
        self, split: SplitIndex, rows: Tensor, others: Sequence[SplitIndex] = ()
    ) -> tuple[ImageFormat, int | None]:
        """Return the format for these rows, and its side if the images are resized to a square.

        The depth also holds the images of the `others` splits.
        """
        images = split.images
        image_size = self.image_size
        if self.image_format:
            image_format = self.image_format
        elif isinstance(images, Tensor):
            _, channels, height, width = images.shape
            image_format = ImageFormat(channels, height, width, bits=8 if images.dtype == torch.uint8 else 16)
        elif images.image_format:
            image_format = images.image_format
        else:
            formats = survey_formats(images, rows.numpy())
            image_format = _commonest_format(formats)
            image_size = image_size or self._size_for(formats)
        if image_size:
            image_format = image_format._replace(height=image_size, width=image_size)
        resize = self.usual_resize if image_size and not self.image_format else image_format.resize
        image_format = image_format._replace(resize=self.chosen.applied_to(resize))
        if self.chosen.applied_to(Resize()).crops and is_taken_as_it_is(split, image_format):
            raise ToughenError(
                "Arrays of the input size are the model's input as they are, so they are not cropped; "
                "drop --crop-pct and --crop-mode, or set another --image-size."
            )

        levels = choose_levels(
            images, rows.numpy(), self._earlier_levels(split), [other.images for other in others]
        )
        if levels.depth == 8 and not self.image_format:
            image_format = image_format._replace(bits=8)
        return image_format._replace(levels=levels), image_size

    def _earlier_levels(self, split: SplitIndex) -> Levels | None:
        levels = self.levels or (self.image_format.levels if self.image_format else None)
        if levels != LEGACY_LEVELS or not isinstance(split.images, Tensor):
            return levels
        # The only deep integers that toughen 0.1 took were a Dataset's 16-bit Pillow images.
        if has_deep_integers(split.images) and split.images.dtype != torch.uint16:
            return None
        return levels

    def _size_for(self, formats: Counter[ImageFormat]) -> int | None:
        """Return the side to resize files of these formats to, or None if they keep their size."""
        sizes = _count_sizes(formats)
        commonest_size, count = sizes.most_common(1)[0]
        is_shared = count >= _MIN_SHARE_OF_KEPT_SIZE * sizes.total()
        if is_shared and max(commonest_size) <= max(_MAX_KEPT_SIDE, self.usual_size):
            return None
        median_side = median_low(math.isqrt(height * width) for height, width in sizes.elements())
        return min(self.usual_size, 32 * math.ceil(median_side / 32))


def is_taken_as_it_is(split: SplitIndex, image_format: ImageFormat) -> bool:
    """Return whether the images are arrays of the input size. Those count as resized and cropped already."""
    images = split.images
    if isinstance(images, Tensor):
        return images.shape[2:] == image_format.shape[1:]
    return images.image_format is not None and images.image_format.shape[1:] == image_format.shape[1:]


def _count_sizes(formats: Counter[ImageFormat]) -> Counter[tuple[int, int]]:
    return Counter((each.height, each.width) for each in formats.elements())


def _commonest_format(formats: Counter[ImageFormat]) -> ImageFormat:
    """Return the commonest size and bit depth, in colour if any image is."""
    (height, width), _ = _count_sizes(formats).most_common(1)[0]
    channels = max(each.channels for each in formats)
    high_depth_count = sum(count for each, count in formats.items() if each.bits > 8)
    bits = 16 if 2 * high_depth_count > formats.total() else 8
    return ImageFormat(channels, height, width, bits)


def load_rows(split: SplitIndex, rows: Tensor, image_format: ImageFormat, progress: bool) -> ImageSet:
    """Return the images in the ascending `rows`. No others are decoded."""
    images = split.images
    if is_taken_as_it_is(split, image_format):
        image_format = image_format._replace(resize=Resize())
    if isinstance(images, Tensor):
        if images.shape[1] == image_format.channels or (images.shape[1], image_format.channels) == (1, 3):
            images = _scaled(images, image_format.levels).expand(-1, image_format.channels, -1, -1)
            in_memory = ImageSet(images, split.labels.to(images.device), split.class_names)
            if len(rows) < len(in_memory):
                in_memory = in_memory[rows]
            return in_memory.resized(image_format.shape[1:], image_format.resize)
    elif image_format.channels in (1, 3):
        pixels, positions, digests = load_cached(images, rows.numpy(), image_format, progress)
        return ImageSet(pixels, split.labels[rows], split.class_names, positions, digests, mapped=True)
    raise ToughenError(
        f"The model was made for images of {image_format.channels} channels; pass data like its own."
    )


def _scaled(images: Tensor, levels: Levels) -> Tensor:
    """Return an array's images as uint8, or as floats in [0, 1]."""
    if not has_deep_integers(images):
        return images
    peaks = images.cpu().numpy().max((1, 2, 3))
    white = full_scale(float(peaks.max()), levels.depth, f"The image in row {peaks.argmax()}")
    return images.to(torch.uint8) if white == 255 else images.float().div_(white)
