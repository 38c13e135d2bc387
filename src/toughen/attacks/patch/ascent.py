"""Gradient ascent on a patch's content, for every attack and for training. It never waits for a GPU."""

from typing import NamedTuple

import torch
from torch import Tensor

from toughen.engine import Engine, Loss
from toughen.threats import Patch, Threat, per_image

PATCH = Patch()
_MOMENTUM = 0.5


class BestContent(NamedTuple):
    """Each patch's best content, and the model's logits for it."""

    content: Tensor
    logits: Tensor


def ascend_content(
    engine: Engine,
    x: Tensor,
    pixels: Tensor,
    content: Tensor,
    loss: Loss,
    target: Tensor,
    *,
    steps: int,
    step: float,
    rank: Loss | None = None,
) -> BestContent:
    """Take signed steps with momentum, whose size falls linearly, and return the best content on the way.

    Args:
        engine: Gives the gradients.
        x: The clean images.
        pixels: The positions that each patch covers.
        content: The first content.
        loss: The loss to maximise.
        target: The second argument of `loss`, for each image.
        steps: The number of steps.
        step: The size of the first, in pixel units.
        rank: Chooses the best content in place of `loss`, and takes the same arguments.
    """
    rank = rank or loss
    velocity = torch.zeros_like(content)
    best: BestContent | None = None

    def keep_better(content: Tensor, logits: Tensor) -> BestContent:
        if best is None:
            return BestContent(content, logits)
        is_worse = rank(logits, target) < rank(best.logits, target)  # false for NaN, which counts as a mistake
        return BestContent(
            best.content.where(per_image(is_worse, content), content), best.logits.where(is_worse[:, None], logits)
        )

    with engine.pinned():
        for done in range(steps):
            answer = engine.gradient(PATCH.paste(x, pixels, content), loss, target)
            best = keep_better(content, answer.logits)
            gradient = PATCH.cut(answer.gradient, pixels)
            size = gradient.abs().mean((1, 2), keepdim=True).clamp(min=torch.finfo(gradient.dtype).tiny)
            velocity = _MOMENTUM * velocity + gradient / size
            content = content.add(velocity.sign(), alpha=step * (1 - done / steps)).clamp_(0, 1)
        return keep_better(content, engine.logits(PATCH.paste(x, pixels, content)))


def ascend_from_best_place(
    engine: Engine, x: Tensor, start: Tensor, loss: Loss, target: Tensor, threat: Threat, *, steps: int
) -> Tensor:
    """Return patched images. The first step chooses each patch's place, and the others improve its content.

    Args:
        engine: Gives the gradients.
        x: The clean images.
        start: Where the first gradient is taken. A random patch there draws the choice towards its own place.
        loss: The loss to maximise.
        target: The second argument of `loss`, for each image.
        threat: A patch.
        steps: The number of gradients.
    """
    side = PATCH.side(threat.eps, x.shape)
    if side == 0:
        return x.clone()
    places, content = PATCH.linear_optimum(x, engine.gradient(start, loss, target).gradient, side)
    pixels = PATCH.pixels(places, side, x)
    if steps > 1:
        content = ascend_content(engine, x, pixels, content, loss, target, steps=steps - 1, step=0.5).content
    return PATCH.paste(x, pixels, content)
