"""The bases of the samplers that make the Square attack's random proposals (Andriushchenko et al. 2020)."""

from abc import ABC, abstractmethod
from functools import lru_cache

import torch
from torch import Tensor

TINY = 1e-12  # keeps a division by a length finite


class SquareSampler(ABC):
    """Draws proposals inside a ball of radius `eps`. Each row gets its own, so an image may fill several rows."""

    def __init__(self, eps: float, generator: torch.Generator) -> None:
        self.eps = eps
        self.generator = generator

    @abstractmethod
    def start(self, x: Tensor) -> Tensor:
        """Return a random starting point for each clean image of `x`."""

    @abstractmethod
    def propose(self, x: Tensor, points: Tensor, side: int) -> Tensor:
        """Return each point with one random change.

        Args:
            x: The clean images.
            points: The best points so far, which must not be modified.
            side: The side of the square to change. It may be 0, or larger than the image.
        """

    def random_signs(self, like: Tensor, *shape: int) -> Tensor:
        """Return a tensor of `shape` that holds -1 and 1 at random."""
        return like.new_empty(shape).bernoulli_(0.5, generator=self.generator).mul_(2).sub_(1)

    def random_windows(self, x: Tensor, side: int) -> tuple[Tensor, ...]:
        """Return the index of one random square in each image of `x`. It selects (n, channels, side, side)."""
        count, channels, height, width = x.shape
        offsets = torch.arange(side, device=x.device)
        tops, lefts = (
            torch.randint(length - side + 1, (count, 1, 1, 1), generator=self.generator, device=x.device)
            for length in (height, width)
        )
        images = torch.arange(count, device=x.device).view(-1, 1, 1, 1)
        every_channel = torch.arange(channels, device=x.device).view(-1, 1, 1)
        return images, every_channel, tops + offsets[:, None], lefts + offsets


class MassMovingSampler(SquareSampler):
    """Moves the perturbation's mass from one window to another, for norms in which pixels share one budget."""

    order: float
    falloff: int  # how steeply the pattern falls from its centre

    @abstractmethod
    def mass(self, delta: Tensor) -> Tensor:
        """Return each channel's norm to the power of the order, with shape (n, channels, 1, 1)."""

    @abstractmethod
    def window_length(self, unused: Tensor, freed: Tensor, channels: int) -> Tensor:
        """Return each channel's norm in the new window, from the image's unused mass and the channel's freed."""

    @abstractmethod
    def apply(self, x: Tensor, delta: Tensor) -> Tensor:
        """Return `x` plus `delta`, brought inside the ball and [0, 1]."""

    def start(self, x: Tensor) -> Tensor:
        height, width = x.shape[2:]
        side = max(min(height, width) // 5, 1)
        delta = torch.zeros_like(x)
        for top in range(height % side // 2, height - side + 1, side):
            for left in range(width % side // 2, width - side + 1, side):
                delta[:, :, top : top + side, left : left + side] = self._random_pattern(x, side)
        return self.apply(x, delta)

    def propose(self, x: Tensor, points: Tensor, side: int) -> Tensor:
        _, channels, height, width = x.shape
        odd_side = max(side, 3) | 1
        side = min(odd_side, height, width)
        gaining = self.random_windows(x, side)
        losing = self.random_windows(x, side)

        delta = points - x
        unused = (self.eps**self.order - self.mass(delta).sum(1, keepdim=True)).clamp(min=0)
        direction = self._unit(self._random_pattern(x, side) + self._unit(delta[gaining]))
        freed = self.mass(delta[losing])
        delta[losing] = 0  # before the next line, so that an overlap of the windows counts once
        freed += self.mass(delta[gaining])
        delta[gaining] = direction * self.window_length(unused, freed, channels)
        return self.apply(x, delta)

    def _random_pattern(self, x: Tensor, side: int) -> Tensor:
        pattern = _two_bumps(side, self.order, self.falloff, x.dtype, x.device)
        is_upright = self.random_signs(x, len(x), 1, 1, 1) > 0
        return pattern.where(is_upright, pattern.T) * self.random_signs(x, *x.shape[:2], 1, 1)

    def _unit(self, delta: Tensor) -> Tensor:
        return delta / (self.mass(delta) ** (1 / self.order) + TINY)


@lru_cache(maxsize=64)
def _two_bumps(side: int, order: float, falloff: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return a square of norm 1 with a positive bump in its upper half and a negative one in its lower."""
    upper = _bump(side // 2, side, order, falloff)
    lower = _bump(side - side // 2, side, order, falloff)
    pattern = torch.cat([upper, -lower])
    return pattern.div_(pattern.norm(order)).to(dtype).to(device)


def _bump(height: int, width: int, order: float, falloff: int) -> Tensor:
    """Return a rectangle of norm 1 whose values fall from its centre, ring by ring."""
    ring_count = max(height // 2, width // 2) + 1
    increments = torch.arange(1, ring_count + 1, dtype=torch.float64) ** -falloff
    ring_values = increments.flip(0).cumsum(0).flip(0)
    row_distance = (torch.arange(height) - height // 2).abs()
    column_distance = (torch.arange(width) - width // 2).abs()
    values = ring_values[torch.maximum(row_distance[:, None], column_distance)]
    return values.div_(values.norm(order))
