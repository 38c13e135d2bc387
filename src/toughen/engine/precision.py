"""What a search in 16 bits needs: a threat that is not too fine for it, and gradients within its range."""

import torch
from torch import Tensor

from toughen.threats import Threat, per_image
from toughen.utils.random import generator

_BFLOAT16_SPACING = 1 / 256  # between bright pixel values
_LONG_STEP = 100  # in radii, to end on the edge of the threat
_FLOAT16_PEAK = 64  # leaves a factor of 1,000 above, and of a million below


def is_too_fine_for_bfloat16(threat: Threat, like: Tensor) -> bool:
    """Return whether rounding the pixels of images `like` these changes them about as much as the threat may."""
    if not threat.is_norm:  # a patch changes pixels by their whole range, and a grid is scored at full precision
        return False
    grey = torch.full((1, *like.shape[1:]), 0.5)
    gradient = torch.randn(grey.shape, generator=generator("cpu", "precision"))
    change = threat.project(grey, threat.step(grey, gradient, _LONG_STEP * threat.eps)) - grey
    return float(change.square().mean().sqrt()) < 1.05 * _BFLOAT16_SPACING


def scaled_input_gradient(losses: Tensor, logits: Tensor, images: Tensor, for_each_image: bool) -> Tensor:
    """Return the gradient of the losses' sum, with loss scaling, so that it does not underflow in float16.

    Args:
        losses: One for each image.
        logits: What the losses were computed from, in float32.
        images: What the logits were computed from.
        for_each_image: Whether each image may have a scale of its own, as no logit depends on another image.
    """
    (logit_gradient,) = torch.autograd.grad(losses.sum(), logits)
    peak = logit_gradient.flatten(1).abs().amax(1)
    if not for_each_image:
        peak = peak.amax(0, keepdim=True)
    unit = (peak / _FLOAT16_PEAK).clamp(min=torch.finfo(peak.dtype).tiny)
    scaled = logit_gradient / per_image(unit, logit_gradient)
    (gradient,) = torch.autograd.grad(logits, images, scaled, materialize_grads=True)
    return gradient * per_image(unit, gradient)
