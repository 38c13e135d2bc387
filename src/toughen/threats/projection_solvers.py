"""The one-dimensional equations behind the projections, solved for each row without sorting.

Both are piecewise linear, so Newton's method is exact once it reaches the right piece.
"""

import torch
from torch import Tensor

_MAX_ITERATIONS = 30


def _settled(error: Tensor, budget: Tensor) -> bool:
    """Return whether every row is solved up to rounding."""
    if not error.is_cpu:  # a GPU runs every iteration, since looking would make the host wait
        return False
    return bool((error.abs() <= 16 * torch.finfo(error.dtype).eps * budget).all())


def solve_capped_scale(slope: Tensor, cap: Tensor, budget: Tensor) -> Tensor:
    """Return the t of each row with sum(min(t * slope, cap)) = budget, or else a t that reaches every cap.

    The sum is concave in t, so the iterates rise towards the answer and never pass it.

    Args:
        slope: Shape (n, d), not negative.
        cap: Shape (n, d), not negative.
        budget: Shape (n, 1), as is the result.
    """
    scale = torch.zeros_like(budget)
    missing = budget
    derivative = slope.sum(1, keepdim=True)
    buffer = torch.empty_like(slope)
    for _ in range(_MAX_ITERATIONS):
        newton_step = (missing / derivative).where(derivative > 0, 0)
        scale = (scale + newton_step).clamp_(max=torch.finfo(scale.dtype).max)
        capped = torch.mul(scale, slope, out=buffer).clamp_(max=cap)
        missing = budget - capped.sum(1, keepdim=True)
        if _settled(missing.where(derivative > 0, 0), budget):
            break
        below_cap = torch.lt(capped, cap, out=buffer)
        derivative = below_cap.mul_(slope).sum(1, keepdim=True)
    return scale


def solve_soft_threshold(size: Tensor, cap: Tensor, budget: Tensor) -> Tensor:
    """Return the least t >= 0 of each row with sum(clip(size - t, 0, cap)) <= budget.

    The sum is neither convex nor concave, so bisection replaces a Newton step that leaves the bracket.

    Args:
        size: Shape (n, d), not negative.
        cap: Shape (n, d), not negative.
        budget: Shape (n, 1), as is the result.
    """
    threshold = torch.zeros_like(budget)
    low = threshold
    high = size.amax(1, keepdim=True)
    for _ in range(_MAX_ITERATIONS):
        kept = (size - threshold).clamp_(min=0).clamp_(max=cap)
        excess = kept.sum(1, keepdim=True) - budget
        unclipped_count = (cap - kept).mul_(kept).sign_().sum(1, keepdim=True)
        newton = threshold + excess / unclipped_count
        # A row is done if it fits without a threshold, or if its step is lost in rounding.
        unsolved = ((threshold > 0) | (excess > 0)) & (newton != threshold)
        excess = excess.where(unsolved, 0)
        if _settled(excess, budget):
            break
        low = threshold.where(excess > 0, low)
        high = threshold.where(excess < 0, high)
        guess = newton.where((low < newton) & (newton < high), (low + high) / 2)
        threshold = threshold.where(excess == 0, guess)
    return threshold
