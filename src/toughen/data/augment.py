"""Random crops and mirrors, drawn for each image and applied to the whole batch on its device."""

from typing import NamedTuple

import torch
from pydantic import NonNegativeInt
from torch import Tensor
from torch.nn.functional import pad

from toughen.utils.settings import Settings


class AugmentSettings(Settings):
    """Which augmentations training uses."""

    crop: NonNegativeInt = 0
    """The pixels of zero padding on each side, before a random crop to the original size."""
    flip: bool = False
    """Whether to mirror half of the images. Turn it on unless a mirror changes the class, as of b and d."""


class CropAndFlip(NamedTuple):
    """The crop and mirror of each image in a batch."""

    padding: int
    corners: Tensor  # (2, n): top and left, on the padded canvas
    mirrored: Tensor | None

    @classmethod
    def draw(cls, settings: AugmentSettings, count: int, generator: torch.Generator) -> CropAndFlip:
        """Draw a crop and a mirror for each of `count` images."""
        device = generator.device
        corners = torch.randint(2 * settings.crop + 1, (2, count), generator=generator, device=device)
        mirrored = torch.rand(count, generator=generator, device=device) < 0.5 if settings.flip else None
        return cls(settings.crop, corners, mirrored)

    def apply(self, images: Tensor) -> Tensor:
        """Return the augmented images."""
        if self.padding:
            images = pad(images, [self.padding] * 4)
        return self.read(images)

    def read(self, canvases: Tensor) -> Tensor:
        """Return the augmented view of images that are already padded."""
        if self.padding:
            windows, chosen = self._windows(canvases)
            canvases = windows[chosen]
        return self._mirror(canvases)

    def write(self, canvases: Tensor, images: Tensor) -> None:
        """Put `images` back where `read` takes them from, in place. What lies outside the view stays."""
        windows, chosen = self._windows(canvases)
        windows[chosen] = self._mirror(images)

    def _windows(self, canvases: Tensor) -> tuple[Tensor, tuple[Tensor | slice, ...]]:
        """Return a view of every possible crop of each canvas, and the index of the drawn ones in it."""
        height = canvases.shape[2] - 2 * self.padding
        width = canvases.shape[3] - 2 * self.padding
        windows = canvases.unfold(2, height, 1).unfold(3, width, 1)
        batch_index = torch.arange(len(canvases), device=canvases.device)
        tops, lefts = self.corners
        return windows, (batch_index, slice(None), tops, lefts)

    def _mirror(self, images: Tensor) -> Tensor:
        if self.mirrored is None:
            return images
        return torch.where(self.mirrored[:, None, None, None], images.flip(3), images)
