"""The choice of wrong classes for attacks that try the likeliest ones in turn."""

from collections.abc import Iterator

import torch
from torch import Tensor

from toughen.attacks.attack_state import AttackState


def likely_targets(logits: Tensor, y: Tensor, count: int) -> Tensor:
    """Return each image's highest-scoring wrong classes, best first, with shape (n, at most `count`)."""
    wrong_logits = logits.scatter(1, y[:, None], -torch.inf)
    return wrong_logits.topk(min(count, logits.shape[1] - 1)).indices


def target_batches(state: AttackState, count: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the positions of the unbroken images and their (true, target) pairs, for `count` targets in turn.

    Once few images are left, several targets share a batch, since a small batch wastes the device.
    """
    logits = state.engine.using(float32=True).logits(state.x)
    remaining = likely_targets(logits, state.y, count).T
    while len(remaining) > 0:
        index = state.standing()
        if len(index) == 0:
            return
        together = max(1, state.engine.chunk // len(index))
        targets = remaining[:together, index]
        remaining = remaining[together:]
        index = index.repeat(len(targets))
        yield index, torch.stack([state.y[index], targets.flatten()], 1)
