"""Gradients for a model that has none on black or white pixels, as when it clamps its input to [0, 1]."""

from collections.abc import Callable

import torch
from torch import Tensor

from toughen.utils.random import generator

_INSETS = (1e-6, 2e-5, 2e-4, 2e-3)  # the larger ones get past a clamp to [0.001, 0.999] and the like
_LEAST_SHARE_OF_PIXELS = 0.25  # one channel of three is enough
_JUMP = 0.25  # of a pixel's gradient


def speckled_images(like: Tensor) -> Tensor:
    """Return noise with scattered black and white pixels.

    In a whole black area, an ordinary ReLU network may have no gradient either.
    """
    noise = torch.empty_like(like).uniform_(generator=generator(like.device, "speckles"))
    return noise.masked_fill(noise < 0.25, 0).masked_fill(noise > 0.75, 1)


def find_inset(gradient_at: Callable[[Tensor], Tensor], x: Tensor) -> float | None:
    """Return how far inside [0, 1] the gradient must be taken: usually 0, and None if there is no gradient at all.

    Args:
        gradient_at: Maps images to the model's gradient.
        x: Images from `speckled_images`.
    """
    at_edge = gradient_at(x)
    interior = (x > 0) & (x < 1)
    edges = [x == 0, x == 1]
    needed = 0.0
    for step in _INSETS:
        inset = max(step, torch.finfo(x.dtype).eps)
        inside = gradient_at(x.clamp(inset, 1 - inset))
        if not (inside.any() or at_edge.any()):
            return None
        usable = (inside != 0) & inside.isfinite() & at_edge.isfinite()
        signs_of_a_kink = [at_edge == 0]
        if step == _INSETS[0]:  # a clamp on one of several paths takes away only a part of the gradient
            signs_of_a_kink.append((inside - at_edge).abs() > _JUMP * inside.abs())

        still_flat = []
        for edge in edges:
            if any(_is_typical(sign, edge & usable, interior & usable) for sign in signs_of_a_kink):
                needed = inset
            elif _is_typical(inside == 0, edge, interior) or not inside[edge].any():
                still_flat.append(edge)
        edges = still_flat
        if not edges:
            break
    return needed


def without_outward_entries(gradient: Tensor, x: Tensor) -> Tensor:
    """Return `gradient` with zero where it points out of [0, 1], which would waste an l2 or l1 step."""
    points_out = ((x <= 0) & (gradient < 0)) | ((x >= 1) & (gradient > 0))
    return gradient.masked_fill(points_out, 0)


def _is_typical(marked: Tensor, edge: Tensor, interior: Tensor) -> bool:
    """Return whether many of the `edge` pixels are marked, and hardly any of the `interior` ones."""
    share = marked[edge].float().mean()
    return bool(share > _LEAST_SHARE_OF_PIXELS and marked[interior].float().mean() < share / 10)
