"""Whether bfloat16 is fine enough for a search within a threat."""

import torch
from torch import Tensor

from toughen.threats import Threat
from toughen.utils.random import generator

_BFLOAT16_SPACING = 1 / 256  # between bright pixel values
_LONG_STEP = 100  # in radii, to end on the edge of the threat


def is_too_fine_for_bfloat16(threat: Threat, like: Tensor) -> bool:
    """Return whether rounding the pixels of images `like` these changes them about as much as the threat may."""
    grey = torch.full((1, *like.shape[1:]), 0.5)
    gradient = torch.randn(grey.shape, generator=generator("cpu", "precision"))
    change = threat.project(grey, threat.step(grey, gradient, _LONG_STEP * threat.eps)) - grey
    return float(change.square().mean().sqrt()) < 1.05 * _BFLOAT16_SPACING
