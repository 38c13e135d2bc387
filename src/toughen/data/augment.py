"""Random crops and mirrors, drawn for each image and applied to the whole batch on its device."""

from typing import NamedTuple

import torch
from pydantic import NonNegativeInt
from torch import Tensor
from torch.nn.functional import pad

from toughen.settings import Settings


class AugmentSettings(Settings):
    crop: NonNegativeInt = 0  # pixels of zero padding on each side, before a crop to the original size
    flip: bool = False


class View(NamedTuple):
    """The crop and mirror of each image in a batch."""

    padding: int
    corners: Tensor  # (2, n): top and left, on the padded canvas
    mirrored: Tensor | None

    @classmethod
    def draw(cls, settings: AugmentSettings, count: int, generator: torch.Generator) -> "View":
        device = generator.device
        corners = torch.randint(2 * settings.crop + 1, (2, count), generator=generator, device=device)
        mirrored = torch.rand(count, generator=generator, device=device) < 0.5 if settings.flip else None
        return cls(settings.crop, corners, mirrored)

    def apply(self, images: Tensor) -> Tensor:
        if self.padding:
            height, width = images.shape[2:]
            windows = pad(images, [self.padding] * 4).unfold(2, height, 1).unfold(3, width, 1)
            each = torch.arange(len(images), device=images.device)
            images = windows[each, :, self.corners[0], self.corners[1]]
        if self.mirrored is not None:
            images = images.flip(3).where(self.mirrored[:, None, None, None], images)
        return images
