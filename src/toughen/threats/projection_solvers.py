"""The one-dimensional equations behind the projections, solved for each row.

Both are piecewise linear. A CPU takes Newton's method, which is exact once it reaches the right piece, and
faster there than a sort. A GPU sorts the pieces, because it cannot see when to stop without a host wait.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

_MAX_ITERATIONS = 30


def _settled(error: Tensor, budget: Tensor) -> bool:
    """Return whether every row is solved up to rounding."""
    return bool((error.abs() <= 16 * torch.finfo(error.dtype).eps * budget).all())


def solve_capped_scale(slope: Tensor, cap: Tensor, budget: Tensor) -> Tensor:
    """Return the t of each row with sum(min(t * slope, cap)) = budget, or else a t that reaches every cap.

    Args:
        slope: Shape (n, d), not negative.
        cap: Shape (n, d), not negative.
        budget: Shape (n, 1), as is the result.
    """
    solve = _capped_scale_by_newton if slope.is_cpu else _capped_scale_by_sorting
    return solve(slope, cap, budget)


def _capped_scale_by_sorting(slope: Tensor, cap: Tensor, budget: Tensor) -> Tensor:
    """The sum is the least of the lines that continue its pieces, so t is the largest of their solutions."""
    order = (cap / slope).argsort(dim=1)  # in which the entries reach their caps; those without slope come last
    cap = cap.gather(1, order)
    capped_sum = pad(cap, (1, -1)).cumsum(1)
    free_slope = slope.gather(1, order.flip(1)).cumsum(1).flip(1)
    solutions = ((budget - capped_sum) / free_slope).nan_to_num_()  # the last lines may be flat
    return solutions.amax(1, keepdim=True)


def _capped_scale_by_newton(slope: Tensor, cap: Tensor, budget: Tensor) -> Tensor:
    """The sum is concave in t, so the iterates rise towards the answer and never pass it."""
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
    """Return a t >= 0 for each row at which sum(clip(size - t, 0, cap)) is largest within the budget.

    Args:
        size: Shape (n, d), not negative.
        cap: Shape (n, d), not negative.
        budget: Shape (n, 1), as is the result.
    """
    solve = _soft_threshold_by_newton if size.is_cpu else _soft_threshold_by_sorting
    return solve(size, cap, budget)


def _soft_threshold_by_sorting(size: Tensor, cap: Tensor, budget: Tensor) -> Tensor:
    """As t falls, an entry starts to grow at t = size and stops at t = size - cap (Croce and Hein 2021)."""
    kinks, order = torch.cat([size, size - cap], 1).sort(dim=1, descending=True)
    growing = (size.shape[1] - 0.5 - order).sign_().cumsum(1)  # the entries that grow below each kink
    sum_at_next_kink = (kinks[:, :-1] - kinks[:, 1:]).mul_(growing[:, :-1]).cumsum(1)
    piece = torch.searchsorted(sum_at_next_kink, budget, right=True)
    missing = budget - pad(sum_at_next_kink, (1, 0)).gather(1, piece)
    # The piece is flat past the last kink, or where a GPU's parallel sum has wavered. Any t on it will do.
    slope = growing.gather(1, piece).clamp_(min=1)
    return kinks.gather(1, piece).addcdiv_(missing, slope, value=-1).clamp_(min=0)


def _soft_threshold_by_newton(size: Tensor, cap: Tensor, budget: Tensor) -> Tensor:
    """The sum is neither convex nor concave, so bisection replaces a step that leaves the bracket."""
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
