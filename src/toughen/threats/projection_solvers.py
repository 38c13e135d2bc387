"""The one-dimensional equations behind the projections, solved for each row without sorting.

Both are piecewise linear, so Newton's method is exact once it reaches the right piece.
"""

import torch
from torch import Tensor

_MOST_ROUNDS = 30


def _settled(excess: Tensor, budget: Tensor) -> bool:
    # Looking costs nothing on a CPU. A GPU runs every round instead of making the host wait.
    return excess.is_cpu and bool((excess.abs() <= 16 * torch.finfo(excess.dtype).eps * budget).all())


def fill_level(slope: Tensor, cap: Tensor, budget: Tensor) -> Tensor:
    """The t of each row with sum(min(t * slope, cap)) = budget, or a t that fills every cap.

    `slope` and `cap` are (n, d) and not negative; `budget` and the result are (n, 1).
    The sum is concave in t, so the iterates rise towards the answer and never pass it.
    """
    level, missing, work = torch.zeros_like(budget), budget, torch.empty_like(slope)
    rate = slope.sum(1, keepdim=True)
    for _ in range(_MOST_ROUNDS):
        level = (level + (missing / rate).where(rate > 0, 0)).clamp_(max=torch.finfo(level.dtype).max)
        missing = budget - torch.mul(level, slope, out=work).clamp_(max=cap).sum(1, keepdim=True)
        if _settled(missing.where(rate > 0, 0), budget):
            break
        rate = torch.lt(work, cap, out=work).mul_(slope).sum(1, keepdim=True)
    return level


def shrink_level(size: Tensor, cap: Tensor, budget: Tensor) -> Tensor:
    """The least t >= 0 of each row with sum(clip(size - t, 0, cap)) <= budget. Shapes as above."""
    level = low = torch.zeros_like(budget)
    high = size.amax(1, keepdim=True)
    for _ in range(_MOST_ROUNDS):
        kept = (size - level).clamp_(min=0).clamp_(max=cap)
        excess = kept.sum(1, keepdim=True) - budget
        rate = (cap - kept).mul_(kept).sign_().sum(1, keepdim=True)
        newton = level + excess / rate
        excess = excess.where(((level > 0) | (excess > 0)) & (newton != level), 0)
        if _settled(excess, budget):
            break
        low, high = level.where(excess > 0, low), level.where(excess < 0, high)
        guess = newton.where((low < newton) & (newton < high), (low + high) / 2)
        level = level.where(excess == 0, guess)
    return level
