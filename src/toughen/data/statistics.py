"""What a set's pixels and class names show. The presets turn that into defaults."""

import math
from dataclasses import dataclass

import torch

from toughen.data.imageset import ImageSet

_SAMPLED_VALUES = 8_000_000
_CIFAR10_CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
_CIFAR10_FIRST_IMAGE = 8177710059493332255  # its identity


@dataclass(frozen=True)
class ImageStatistics:
    """A summary of a set of images."""

    shape: tuple[int, ...]  # (channels, height, width)
    mean: list[float]  # of each channel
    std: list[float]
    looks_like_handwriting: bool  # grey strokes on a plain ground
    has_mirrorable_classes: bool  # known to keep their class in a mirror, which neither names nor pixels prove

    @classmethod
    def of(cls, images: ImageSet, is_mirrorable: bool = False) -> ImageStatistics:
        """Summarise an evenly spaced sample of the images. `is_mirrorable` is what their source says."""
        stride = math.ceil(len(images) * math.prod(images.shape) / _SAMPLED_VALUES)
        pixels = images[::stride].pixels(torch.float32)
        std, mean = torch.std_mean(pixels, (0, 2, 3), correction=0)
        black_or_white = float(((pixels - 0.5).abs() > 0.4).float().mean())
        is_tiny = max(images.shape[1:]) < 16  # strokes are mostly blur at this size
        is_grey = images.shape[0] == 1
        return cls(
            shape=images.shape,
            mean=mean.tolist(),
            std=std.where(std > 1e-3, 1).tolist(),
            looks_like_handwriting=is_grey and black_or_white > (0.6 if is_tiny else 0.85) and float(std[0]) > 0.2,
            has_mirrorable_classes=is_mirrorable or _is_cifar10(images),
        )


def _is_cifar10(images: ImageSet) -> bool:
    """Return whether this is CIFAR-10 in any format: it has those classes, and that set's first training image."""
    return images.class_names == _CIFAR10_CLASSES and _CIFAR10_FIRST_IMAGE in images.identities()
