"""Small operations on batches of images whose pixels lie in [0, 1]."""

import torch
from torch import Tensor


def per_image(values: Tensor, like: Tensor) -> Tensor:
    """Reshape one value for each image so that it broadcasts against the batch `like`."""
    return values.reshape(-1, *[1] * (like.dim() - 1))


def headroom(x: Tensor, direction: Tensor) -> Tensor:
    """Return how far each pixel of `x` can move along the sign of `direction` before it leaves [0, 1]."""
    limit = torch.gt(direction, 0, out=torch.empty_like(direction))
    return limit.sub_(x).abs_()


def scale_to_unit_peak(delta: Tensor) -> Tensor:
    """Scale each image's `delta` so that its largest entry has size 1. Zero stays zero."""
    peak = delta.flatten(1).abs().amax(1).clamp(min=torch.finfo(delta.dtype).tiny)
    return delta / per_image(peak, delta)
