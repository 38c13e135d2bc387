"""What the two formats have in common: a graph with one input, and what that input is."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from toughen.utils.errors import ToughenError

_CHANNEL_COUNTS = (1, 3, 4)


@dataclass(frozen=True)
class GraphInput:
    """The images that a graph takes. A size that the graph leaves open is None."""

    sizes: tuple[int | None, ...]
    dtype: torch.dtype

    @classmethod
    def checked(cls, sizes: Sequence[int | None], dtype: torch.dtype | str, path: Path) -> GraphInput:
        """Return the input, or raise if it cannot be a batch of images."""
        if not isinstance(dtype, torch.dtype) or not (dtype.is_floating_point or dtype == torch.uint8):
            raise ToughenError(f"{path} takes {dtype}; export a model that takes pixels, as floats or as uint8.")
        if len(sizes) not in (2, 3, 4):
            raise ToughenError(f"{path} takes a tensor with {len(sizes)} axes; export a model for image batches.")
        return cls(tuple(sizes), dtype)

    @property
    def layout(self) -> str:
        """The meaning of the axes, such as "NHWC". The F of "NF" stands for all of an image's values."""
        match self.sizes:
            case (_, first, _, last):
                return "NHWC" if last in _CHANNEL_COUNTS and first not in _CHANNEL_COUNTS else "NCHW"
            case (3, _, _):
                return "CHW"
            case (_, _, 3):
                return "HWC"
            case (_, _, _):
                return "NHW"
        return "NF"

    @property
    def batch(self) -> int | None:
        """The one batch size that the graph takes, if it is fixed."""
        return self.size("N") if "N" in self.layout else 1

    @property
    def shape(self) -> tuple[int | None, int | None, int | None]:
        """The (channels, height, width) of an image."""
        return 1 if self.layout == "NHW" else self.size("C"), self.size("H"), self.size("W")

    def size(self, axis: str) -> int | None:
        """Return the size of the axis with this letter, or None if it is open or there is none."""
        return dict(zip(self.layout, self.sizes, strict=True)).get(axis)

    def arrange(self, x: Tensor) -> Tensor:
        """Return NCHW pixels in the graph's layout and units. They stay floats, and keep their gradient."""
        if self.dtype == torch.uint8:
            x = 255 * x
            x = x.detach().round() + (x - x.detach())
        else:
            x = x.to(self.dtype)
        if self.size("C") == 3 and x.shape[1] == 1:
            x = x.expand(-1, 3, -1, -1)
        if self.layout == "NF":
            return x.flatten(1)
        if self.layout == "NHW":
            return x[:, 0]
        return x.permute(0, 2, 3, 1).contiguous() if self.layout.endswith("C") else x

    def unbatched(self, x: Tensor) -> Tensor:
        """Return an arranged batch of one without its first axis, if the graph takes single images."""
        return x if "N" in self.layout else x[0]


class Copy(NamedTuple):
    """A torch module that may stand in for a graph."""

    module: nn.Module
    takes_any_batch: bool  # even if the graph does not
    is_rounded: bool = False  # it computes in 8 or 16 bits, where two runtimes round differently at every layer


class Graph(nn.Module, ABC):
    """A file's graph as its own runtime runs it, from an arranged batch to the outputs by name.

    Attributes:
        input: What it takes.
        metadata: The JSON of toughen's exports, if it has that.
        is_differentiable: Whether it gives gradients itself.
    """

    input: GraphInput
    metadata: str | bytes | None
    is_differentiable = False

    @abstractmethod
    def copies(self) -> Iterator[Copy]:
        """Yield torch modules that may compute the same, the fastest first."""
