"""Square (Andriushchenko et al. 2020): random search that needs only the model's scores."""

import math
from bisect import bisect_left
from dataclasses import dataclass

import torch
from pydantic import PositiveInt
from torch import Tensor

from toughen.attacks.active_set import ActiveSet
from toughen.attacks.attack_state import AttackState
from toughen.attacks.host_waits import copy_marked_rows, steps_between_verdicts
from toughen.attacks.losses import margin
from toughen.threats import SquareRules

_FIRST_AREA = 0.8  # as a share of the image
_HALVE_AREA_AFTER = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)  # queries


@dataclass
class _Iterates(ActiveSet):
    row: Tensor  # the position in the search's first batch
    x: Tensor
    y: Tensor
    point: Tensor
    margin: Tensor
    is_judged: Tensor  # whether the point has been


def square(state: AttackState, *, steps: PositiveInt = 5000) -> None:
    """Attack by changing random squares of the image, and keeping each change that raises the margin.

    Args:
        state: The batch under attack.
        steps: The number of queries for each image.
    """
    index = state.standing()
    if len(index) > 0:
        square_search(state, index, range(steps))


def square_search(
    state: AttackState, index: Tensor, queries: range, start: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Run a part of Square's schedule, and return each image's best point and its margin.

    Args:
        state: The batch under attack, which judges the points.
        index: The positions in `state` of the images to attack.
        queries: The numbers of the queries to make. Later ones change smaller squares.
        start: The points from which to go on, or None for a random start.
    """
    engine = state.engine.using(float32=True)  # proposals differ by less than bfloat16 can tell
    loss = state.aimed(margin)
    sampler = state.threat.rules(SquareRules).sampler(state.threat.eps, state.generator)
    x = state.x[index]
    y = state.y[index]
    points = sampler.start(x) if start is None else start.clone()
    margins = loss(engine.logits(points), y)
    active = _Iterates(
        index=index,
        row=torch.arange(len(index), device=index.device),
        x=x,
        y=y,
        point=points.clone(),
        margin=margins.clone(),
        is_judged=torch.zeros_like(index, dtype=torch.bool),
    )

    interval = steps_between_verdicts(x.device)
    for queries_done, query in enumerate(queries):
        if queries_done % interval == 0:
            active = _without_broken(state, active)
            if len(active) == 0:
                break
        rows, proposal = sampler.propose(active.x, active.point, _square_side(query, x))
        if len(rows) == 0:  # the query changes nothing, but still counts against the budget
            continue
        new_margins = loss(engine.logits(proposal), active.y[rows])
        old_margins = active.margin[rows]
        improved = new_margins > old_margins
        copy_marked_rows(active.point, rows, proposal, improved)
        active.margin[rows] = new_margins.where(improved, old_margins)
        active.is_judged[rows] &= ~improved

    points[active.row] = active.point
    margins[active.row] = active.margin
    state.judge(index, points)
    return points, margins


def _without_broken(state: AttackState, active: _Iterates) -> _Iterates:
    """Judge the new points that have crossed the boundary, and return the rows whose images still stand."""
    crossed = ((active.margin >= 0) & ~active.is_judged).nonzero()[:, 0]
    if len(crossed) == 0:
        return active
    state.judge(active.index[crossed], active.point[crossed])
    active.is_judged.fill_(True)
    return active.without(state.broken[active.index])


def _square_side(query: int, x: Tensor) -> int:
    """Return the side of the square that the schedule sets for this query."""
    height, width = x.shape[2:]
    area_share = _FIRST_AREA / 2 ** bisect_left(_HALVE_AREA_AFTER, query)
    return round(math.sqrt(area_share * height * width))
