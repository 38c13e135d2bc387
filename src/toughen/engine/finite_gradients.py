"""Gradients where a model has none that is finite, as with a square root, a logarithm or an angle at zero."""

from collections.abc import Sequence

import torch
from torch import Tensor

from toughen.engine.flat_edges import without_outward_entries
from toughen.utils.random import generator

_NUDGE = 1e-3  # a quarter of an 8-bit level


def extreme_images(x: Tensor) -> Tensor:
    """Return black, white, grey and half-black forms of the first image, where such points usually are."""
    image = x[0]
    grey = image.mean(0, keepdim=True).expand_as(image)
    return torch.stack([torch.zeros_like(image), torch.ones_like(image), grey, image * (image > image.median())])


def nudged(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Return images close to `x` in which no pixel is 0 or 1 or equals its neighbours, at the precision `dtype`."""
    shares = torch.empty_like(x[:1]).uniform_(0.5, 1, generator=generator(x.device, "nudge"))
    steps = shares * max(_NUDGE, torch.finfo(dtype).eps)
    return x + steps.where(x < 0.5, -steps)


def drop_non_finite_terms(loss: Tensor) -> None:
    """Make each step of the backward pass from `loss` hand on zero in place of NaN or infinity.

    Otherwise one such term, even from the branch that `torch.where` did not choose, spoils the sum of all.
    """

    def keep_finite(gradients: Sequence[Tensor | None], _: object) -> tuple[Tensor | None, ...]:
        return tuple(None if gradient is None else gradient.nan_to_num(0, 0, 0) for gradient in gradients)

    waiting = [loss.grad_fn]
    seen = set()
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            node.register_hook(keep_finite)
            waiting += [earlier for earlier, _ in node.next_functions]


def mended(gradient: Tensor, nearby_gradient: Tensor, x: Tensor) -> Tensor:
    """Return `gradient`, with that from nearby where it is not finite.

    Such entries are steep. One that points out of [0, 1] would use up an l2 or l1 step for nothing, so it is zero.
    """
    return gradient.where(gradient.isfinite(), without_outward_entries(nearby_gradient, x))
