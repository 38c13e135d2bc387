"""Square (Andriushchenko et al. 2020): random search that needs only the model's scores.

Square rejects most proposals. So when few images are left, each gets several in one batch, as if the earlier ones
had been rejected already. Those after the first that is accepted are thrown away and do not count as queries,
which makes the search the same as one that asks in turn.
"""

import math
from bisect import bisect_left
from dataclasses import dataclass
from functools import partial
from itertools import groupby

import torch
from pydantic import PositiveInt
from torch import Tensor

from toughen.attacks.active_set import ActiveSet
from toughen.attacks.attack_state import AttackState
from toughen.attacks.host_waits import copy_marked_rows, steps_between_verdicts
from toughen.attacks.losses import margin
from toughen.engine import Engine, Loss
from toughen.threats import SquareRules, SquareSampler

_FIRST_AREA = 0.8  # as a share of the image
_HALVE_AREA_AFTER = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)  # queries
_CALL_COST = 1 / 32  # what any call of the model costs, as a share of the cost of a full chunk


@dataclass
class _Iterates(ActiveSet):
    row: Tensor  # the position in the search's first batch
    x: Tensor
    y: Tensor
    point: Tensor
    margin: Tensor
    is_judged: Tensor  # whether the point has been
    queries_left: Tensor  # for the present size of square
    accepted: Tensor  # of the queries of that size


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
    engine = state.engine.using(float32=True)  # proposals differ by less than low precision can tell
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
        queries_left=torch.zeros_like(index),
        accepted=torch.zeros_like(index),
    )

    interval = steps_between_verdicts(x.device)
    for side, same_side in groupby(queries, partial(_square_side, x=x)):
        budget = len(list(same_side))
        active.queries_left.fill_(budget)
        active.accepted.zero_()
        while len(active := _without_broken(state, active)) > 0:
            most_left = int(active.queries_left.max())
            if most_left == 0:
                break
            ahead = min(_queries_ahead(active, budget, engine.chunk), most_left)
            for _ in range(min(interval, most_left // ahead)):
                _query(engine, loss, sampler, active, side, ahead)

    points[active.row] = active.point
    margins[active.row] = active.margin
    state.judge(index, points)
    return points, margins


def _queries_ahead(active: _Iterates, budget: int, chunk: int) -> int:
    """Return how many proposals each image gets at once, which weighs the cost of calls against wasted ones."""
    images = len(active)
    queries_done = (budget - active.queries_left).sum()
    acceptance = float((active.accepted.sum() + 1) / (queries_done + 4))  # a quarter, before any is known
    cheapest = round(math.sqrt(2 * _CALL_COST * chunk / (images * acceptance)))
    return max(1, min(cheapest, chunk // images))


def _query(engine: Engine, loss: Loss, sampler: SquareSampler, active: _Iterates, side: int, ahead: int) -> None:
    """Make `ahead` proposals for each image, and move it to the first of them that raises its margin."""
    rows = torch.arange(len(active), device=active.x.device)
    repeated = rows.repeat_interleave(ahead)
    points = active.point.index_select(0, repeated)
    proposals = sampler.propose(active.x.index_select(0, repeated), points, side)
    y = active.y[repeated]
    is_in_budget = torch.arange(ahead, device=rows.device) < active.queries_left[:, None]

    if points.is_cpu:  # a proposal that changes nothing counts as a query, but its answer is known
        changes = (proposals - points).abs_().sum((1, 2, 3))
        asked = (is_in_budget.flatten() & (changes > 0)).nonzero()[:, 0]
        margins = active.margin[repeated]
        if len(asked) > 0:
            margins[asked] = loss(engine.logits(proposals.index_select(0, asked)), y[asked])
    else:  # the host would have to wait to learn which those are
        margins = loss(engine.logits(proposals), y)

    improves = is_in_budget & (margins.view(-1, ahead) > active.margin[:, None])
    rejected = (improves.cumsum(1) == 0).sum(1)
    moves = rejected < ahead
    last = rejected.clamp(max=ahead - 1)
    chosen = rows * ahead + last
    copy_marked_rows(active.point, rows, proposals.index_select(0, chosen), moves)
    active.margin = margins[chosen].where(moves, active.margin)
    active.is_judged &= ~moves
    active.accepted += moves
    active.queries_left = (active.queries_left - last - 1).clamp_(min=0)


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
