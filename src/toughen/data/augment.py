"""Random crops and mirrors, drawn for each image and applied to the whole batch on its device."""

from typing import NamedTuple

import torch
from pydantic import NonNegativeInt
from torch import Tensor
from torch.nn.functional import pad

from toughen.utils.settings import Settings


class AugmentSettings(Settings):
    crop: NonNegativeInt = 0  # pixels of zero padding on each side, before a crop to the original size
    flip: bool = False


class CropAndFlip(NamedTuple):
    """The crop and mirror of each image in a batch."""

    padding: int
    corners: Tensor  # (2, n): top and left, on the padded canvas
    mirrored: Tensor | None

    @classmethod
    def draw(cls, settings: AugmentSettings, count: int, generator: torch.Generator) -> CropAndFlip:
        device = generator.device
        corners = torch.randint(2 * settings.crop + 1, (2, count), generator=generator, device=device)
        mirrored = torch.rand(count, generator=generator, device=device) < 0.5 if settings.flip else None
        return cls(settings.crop, corners, mirrored)

    def apply(self, images: Tensor) -> Tensor:
        return self.read(pad(images, [self.padding] * 4) if self.padding else images)

    def read(self, canvases: Tensor) -> Tensor:
        """The view of images that are already padded."""
        if self.padding:
            windows, where = self._windows(canvases)
            canvases = windows[where]
        return self._mirror(canvases)

    def write(self, canvases: Tensor, images: Tensor) -> None:
        """The inverse of `read`, in place. What lies outside the view stays."""
        windows, where = self._windows(canvases)
        windows[where] = self._mirror(images)

    def _windows(self, canvases: Tensor) -> tuple[Tensor, tuple[Tensor | slice, ...]]:
        height, width = (side - 2 * self.padding for side in canvases.shape[2:])
        each = torch.arange(len(canvases), device=canvases.device)
        return canvases.unfold(2, height, 1).unfold(3, width, 1), (each, slice(None), *self.corners)

    def _mirror(self, images: Tensor) -> Tensor:
        return images if self.mirrored is None else images.flip(3).where(self.mirrored[:, None, None, None], images)
