"""What a set's pixels and class names say about the defaults that suit it."""

import math
from dataclasses import dataclass

import torch

from toughen.data.augment import AugmentSettings
from toughen.data.imageset import ImageSet
from toughen.threats import NORMS, Threat, norm_name

_SAMPLED_VALUES = 8_000_000
# The radii that the literature uses on MNIST.
_INK_RADII = {"linf": 0.3, "l2": 2.0, "l1": 10.0}
_TINY_INK_RADII = {"linf": 0.1, "l2": 0.5, "l1": 1.5}


@dataclass(frozen=True)
class ImageStatistics:
    shape: tuple[int, ...]
    mean: list[float]
    std: list[float]
    ink: bool  # grey strokes on a plain ground, such as handwriting
    named_objects: bool  # the classes are known not to be digits or letters

    @classmethod
    def of(cls, data: ImageSet) -> ImageStatistics:
        stride = -(-len(data) * math.prod(data.shape) // _SAMPLED_VALUES)
        pixels = data[::stride].pixels(torch.float32)
        std, mean = torch.std_mean(pixels, (0, 2, 3), correction=0)
        extreme = float(((pixels - 0.5).abs() > 0.4).float().mean())
        tiny = max(data.shape[1:]) < 16  # strokes are mostly blur at this size
        return cls(
            data.shape,
            mean.tolist(),
            std.where(std > 1e-3, 1).tolist(),
            ink=data.shape[0] == 1 and extreme > (0.6 if tiny else 0.85) and float(std[0]) > 0.2,
            named_objects=bool(data.class_names) and not any(map(_is_symbol, data.class_names or ())),
        )

    def threat(self, norm: str) -> Threat:
        radii = {name: geometry.usual_radius for name, geometry in NORMS.items()}
        if self.ink:
            radii |= _TINY_INK_RADII if max(self.shape[1:]) < 16 else _INK_RADII
        if not self.ink and min(self.shape[1:]) > 64:
            radii = radii | {"linf": 4 / 255}  # as on ImageNet
        return Threat(norm, radii[norm_name(norm)])

    def augmentation(self) -> AugmentSettings:
        photos = self.shape[0] == 3 and min(self.shape[1:]) >= 32
        return AugmentSettings(crop=min(self.shape[1:]) // 8 if photos else 0, flip=photos and self.named_objects)


def _is_symbol(name: str) -> bool:
    """Whether a class may change in a mirror: digits, letters, and anything called left or right."""
    words = "".join(c if c.isalnum() else " " for c in name.lower()).split()
    return len(name) < 2 or any(word.isdecimal() or word in _UNMIRRORED_WORDS for word in words)


_UNMIRRORED_WORDS = {
    *("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"),
    *("digit", "letter", "left", "right"),
}
