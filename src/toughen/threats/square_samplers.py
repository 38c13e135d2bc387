"""The bases of the samplers that make the Square attack's random proposals (Andriushchenko et al. 2020)."""

from abc import ABC, abstractmethod
from functools import lru_cache

import torch
from torch import Tensor

TINY = 1e-12  # keeps a division by a length finite


class SquareSampler(ABC):
    """Draws proposals inside a ball of radius `eps`. As in the authors' code, a batch shares each window."""

    def __init__(self, eps: float, generator: torch.Generator) -> None:
        self.eps = eps
        self.generator = generator
        self._host_generator = generator
        if generator.device.type != "cpu":  # the host would have to wait for each number that a GPU draws
            seed = torch.randint(2**62, (), generator=generator, device=generator.device)
            self._host_generator = torch.Generator().manual_seed(int(seed))

    @abstractmethod
    def start(self, x: Tensor) -> Tensor:
        """Return a random starting point for each clean image of `x`."""

    @abstractmethod
    def propose(self, x: Tensor, points: Tensor, side: int) -> tuple[Tensor, Tensor]:
        """Return the rows that one random change affects, and their changed points.

        Args:
            x: The clean images.
            points: The best points so far, which must not be modified.
            side: The side of the square to change. It may be 0, or larger than the image.
        """

    def random_signs(self, like: Tensor, *shape: int) -> Tensor:
        """Return a tensor of `shape` that holds -1 and 1 at random."""
        return like.new_empty(shape).bernoulli_(0.5, generator=self.generator).mul_(2).sub_(1)

    def random_below(self, bound: int) -> int:
        """Return a random integer from 0 to `bound` - 1."""
        return int(torch.randint(bound, (), generator=self._host_generator))

    def random_window(self, x: Tensor, side: int) -> tuple[slice, ...]:
        """Return the index of a random square that lies inside the images `x`."""
        height, width = x.shape[2:]
        top = self.random_below(height - side + 1)
        left = self.random_below(width - side + 1)
        return slice(None), slice(None), slice(top, top + side), slice(left, left + side)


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

    def propose(self, x: Tensor, points: Tensor, side: int) -> tuple[Tensor, Tensor]:
        count, channels, height, width = x.shape
        odd_side = max(side, 3) | 1
        side = min(odd_side, height, width)
        gaining = self.random_window(x, side)
        losing = self.random_window(x, side)

        delta = points - x
        unused = (self.eps**self.order - self.mass(delta).sum(1, keepdim=True)).clamp(min=0)
        direction = self._unit(self._random_pattern(x, side) + self._unit(delta[gaining]))
        freed = self.mass(delta[losing])
        delta[losing] = 0  # before the next line, so that an overlap of the windows counts once
        freed += self.mass(delta[gaining])
        delta[gaining] = direction * self.window_length(unused, freed, channels)
        return torch.arange(count, device=x.device), self.apply(x, delta)

    def _random_pattern(self, x: Tensor, side: int) -> Tensor:
        pattern = _two_bumps(side, self.order, self.falloff, x.dtype, x.device)
        if self.random_below(2):
            pattern = pattern.T
        return pattern * self.random_signs(x, *x.shape[:2], 1, 1)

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
