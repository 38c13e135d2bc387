"""What a set's pixels and class names show. The presets turn that into defaults."""

import math
import re
from dataclasses import dataclass

import torch

from toughen.data.imageset import ImageSet

_SAMPLED_VALUES = 8_000_000
_WORDS_THAT_A_MIRROR_CHANGES = {
    *("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"),
    *("digit", "letter", "left", "right"),
}


@dataclass(frozen=True)
class ImageStatistics:
    """A summary of a set of images."""

    shape: tuple[int, ...]  # (channels, height, width)
    mean: list[float]  # of each channel
    std: list[float]
    looks_like_handwriting: bool  # grey strokes on a plain ground
    has_mirrorable_classes: bool  # an image keeps its class in a mirror

    @classmethod
    def of(cls, images: ImageSet) -> ImageStatistics:
        """Summarise an evenly spaced sample of the images."""
        stride = math.ceil(len(images) * math.prod(images.shape) / _SAMPLED_VALUES)
        pixels = images[::stride].pixels(torch.float32)
        std, mean = torch.std_mean(pixels, (0, 2, 3), correction=0)
        black_or_white = float(((pixels - 0.5).abs() > 0.4).float().mean())
        is_tiny = max(images.shape[1:]) < 16  # strokes are mostly blur at this size
        is_grey = images.shape[0] == 1
        names = images.class_names or ()
        return cls(
            shape=images.shape,
            mean=mean.tolist(),
            std=std.where(std > 1e-3, 1).tolist(),
            looks_like_handwriting=is_grey and black_or_white > (0.6 if is_tiny else 0.85) and float(std[0]) > 0.2,
            has_mirrorable_classes=bool(names) and not any(_may_change_in_a_mirror(name) for name in names),
        )


def _may_change_in_a_mirror(class_name: str) -> bool:
    """Return whether the class is a digit or a letter, or is called left or right."""
    words = re.findall(r"[^\W_]+", class_name.lower())
    return len(class_name) < 2 or any(word.isdecimal() or word in _WORDS_THAT_A_MIRROR_CHANGES for word in words)
