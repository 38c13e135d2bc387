"""A patch: a square anywhere in the image, with any content (Brown et al. 2017).

A place is the position of the square's top left pixel in the flattened image. The content of n squares has the
shape (n, channels, side * side).
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d

from toughen.threats.kind import ThreatKind
from toughen.threats.pixels import headroom


class Patch(ThreatKind):
    """The size is a share of the image's area, and the square is the largest that has no more."""

    usual_radius = 0.03
    sentence = "cover {} of the image's area with a square of any content, anywhere"
    size_name = "share of the area"

    def objection(self, size: float, shape: Sequence[int] | None) -> str | None:
        if size >= 1:
            return "covers the whole image; give a share of its area, such as 0.03 for 3%."
        if shape is None or size == 0:
            return None
        height, width = shape[-2:]
        side = self.side(size, shape)
        if side == 0:
            return f"is less than one pixel of a {width}x{height} image; use 1/{height * width} or more."
        if side > min(height, width):
            largest = f"{min(height, width)}/{max(height, width)}"
            return f"is a square that does not fit into a {width}x{height} image; use {largest} or less."
        return None

    def side(self, size: float, shape: Sequence[int]) -> int:
        """Return the square's side in pixels, for an image or a batch of this shape."""
        return math.isqrt(int(size * shape[-2] * shape[-1] + 1e-6))

    def sample(self, x: Tensor, size: float, generator: torch.Generator) -> Tensor:
        side = self.side(size, x.shape)
        if side == 0:
            return x.clone()
        content = x.new_empty(*x.shape[:2], side * side).uniform_(generator=generator)
        return self.paste(x, self.pixels(self.random_places(x, side, generator), side, x), content)

    def project(self, x: Tensor, candidate: Tensor, size: float, /) -> Tensor:
        side = self.side(size, x.shape)
        if side == 0:
            return x.clone()
        clipped = candidate.clamp(0, 1)
        gain = (candidate - x).square() - (candidate - clipped).square()
        pixels = self.pixels(self.best_places(gain, side), side, x)
        return self.paste(x, pixels, self.cut(clipped, pixels))

    def allows(self, x: Tensor, candidate: Tensor, size: float) -> Tensor:
        # Blending with a mask, as x + mask * (patch - x), may leave a rounding error outside the square.
        is_same = (candidate - x).abs() <= 2 * torch.finfo(candidate.dtype).eps
        changed = ~is_same.all(1)
        side = self.side(size, x.shape)
        return (_extent(changed.any(2)) <= side) & (_extent(changed.any(1)) <= side)

    def long_step(self, x: Tensor, point: Tensor, gradient: Tensor, size: float) -> Tensor:
        side = self.side(size, x.shape)
        if side == 0:
            return x.clone()
        places, content = self.linear_optimum(x, gradient, side)
        return self.paste(x, self.pixels(places, side, x), content)

    def linear_optimum(self, x: Tensor, gradient: Tensor, side: int) -> tuple[Tensor, Tensor]:
        """Return the places and the content that maximise a linear loss with this gradient."""
        places = self.best_places(gradient.abs() * headroom(x, gradient), side)
        return places, (self.cut(gradient, self.pixels(places, side, x)) > 0).to(x.dtype)

    def random_places(self, x: Tensor, side: int, generator: torch.Generator) -> Tensor:
        """Return a uniformly random place for each image."""
        height, width = x.shape[2:]
        top = torch.randint(height - side + 1, (len(x),), generator=generator, device=x.device)
        left = torch.randint(width - side + 1, (len(x),), generator=generator, device=x.device)
        return top * width + left

    def best_places(self, gain: Tensor, side: int) -> Tensor:
        """Return for each image the place of the square with the largest sum of `gain`, which is shaped like it."""
        means = avg_pool2d(avg_pool2d(gain.sum(1, keepdim=True), (side, 1), 1), (1, side), 1)
        best = means.flatten(1).argmax(1)
        columns = means.shape[3]
        return best // columns * gain.shape[3] + best % columns

    def shifted(self, places: Tensor, down: Tensor | int, right: Tensor | int, side: int, like: Tensor) -> Tensor:
        """Return the places moved by so many pixels, as far as the squares stay inside images `like` these."""
        height, width = like.shape[2:]
        top = (places // width + down).clamp(0, height - side)
        left = (places % width + right).clamp(0, width - side)
        return top * width + left

    def pixels(self, places: Tensor, side: int, like: Tensor) -> Tensor:
        """Return the positions that each square covers in images `like` these, in the shape of its content."""
        steps = torch.arange(side, device=places.device)
        offsets = (steps[:, None] * like.shape[3] + steps).flatten()
        return (places[:, None] + offsets)[:, None].expand(-1, like.shape[1], -1)

    def cut(self, images: Tensor, pixels: Tensor) -> Tensor:
        """Return the content of each image's square."""
        return images.flatten(2).gather(2, pixels)

    def paste(self, x: Tensor, pixels: Tensor, content: Tensor) -> Tensor:
        """Return a copy of `x` with `content` in each image's square."""
        return x.flatten(2).scatter(2, pixels, content).view(x.shape)


def _extent(marked: Tensor) -> Tensor:
    """Return the length from each row's first marked entry to its last, which is not positive if there is none."""
    length = marked.shape[1]
    positions = torch.arange(length, device=marked.device)
    return positions.where(marked, -1).amax(1) - positions.where(marked, length).amin(1) + 1
