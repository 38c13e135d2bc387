"""The attack on a threat that has a grid: try every setting."""

import torch

from toughen.attacks.attack_state import AttackState
from toughen.attacks.losses import margin
from toughen.threats import Grid, per_image
from toughen.utils.mps import widened


def grid_search(state: AttackState) -> None:
    """Score each form of each image on the user's own module, so that the worst of the grid is exact.

    Args:
        state: The batch under attack.
    """
    grid = state.threat.kind
    assert isinstance(grid, Grid)
    state.stage = "grid"
    engine = state.engine
    scores_of = engine.logits if state.is_random else engine.scores  # only `logits` averages over draws
    worst = state.x.clone()
    worst_margins = widened(torch.full_like(state.x[:, 0, 0, 0], -torch.inf))
    for setting in grid.settings(state.threat.eps):
        index = state.standing()
        if len(index) == 0:
            return
        forms = grid.transform(state.x[index], setting)
        scores = scores_of(forms)
        margins = state.aimed(margin)(widened(scores), state.y[index]).nan_to_num(torch.inf)
        is_worse = margins > worst_margins[index]
        worst[index] = forms.where(per_image(is_worse, forms), worst[index])
        worst_margins[index] = margins.where(is_worse, worst_margins[index])
        if state.stop_early:
            crossed = (margins >= 0).nonzero()[:, 0]
            if len(crossed) > 0:
                state.judge(index[crossed], forms[crossed])
    index = state.standing()
    if len(index) > 0:
        state.judge(index, worst[index])
