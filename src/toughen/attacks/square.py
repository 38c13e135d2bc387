"""Square (Andriushchenko et al. 2020): random search that needs only the model's scores."""

import math
from bisect import bisect_left
from dataclasses import dataclass
from functools import lru_cache

import torch
from pydantic import PositiveInt
from torch import Tensor

from toughen.attacks.active_set import Rows
from toughen.attacks.attack_state import AttackState
from toughen.attacks.losses import margin
from toughen.threats import Threat
from toughen.utils.settings import Settings

_FIRST_AREA, _HALVINGS = 0.8, (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)
_TINY = 1e-12


class SquareOptions(Settings):
    steps: PositiveInt = 5000  # queries


@dataclass
class _State(Rows):
    row: Tensor
    x: Tensor
    y: Tensor
    point: Tensor
    margin: Tensor


@lru_cache(maxsize=64)
def _bumps(side: int, order: float) -> Tensor:
    """A positive upper and a negative lower half, each falling off from its centre. Its norm is 1."""

    def bump(height: int) -> Tensor:
        rings = max(height // 2, side // 2) + 1
        weights = torch.arange(1, rings + 1, dtype=torch.float64) ** (-2 if order == 2 else -4)
        rows, columns = ((torch.arange(length) - length // 2).abs() for length in (height, side))
        values = weights.flip(0).cumsum(0).flip(0)[torch.maximum(rows[:, None], columns)]
        return values.div_(values.norm(order))

    pattern = torch.cat([bump(side // 2), -bump(side - side // 2)])
    return pattern.div_(pattern.norm(order))


class _Proposer:
    """As in the authors' code, the images of a batch share each query's windows."""

    def __init__(self, threat: Threat, generator: torch.Generator) -> None:
        self.threat, self.order, self.generator = threat, threat.geometry.order, generator

    def start(self, x: Tensor) -> Tensor:
        count, channels, height, width = x.shape
        if self.threat.norm == "linf":
            return (x + self.threat.eps * self._signs(x, count, channels, 1, width)).clamp_(0, 1)
        side, delta = max(min(height, width) // 5, 1), torch.zeros_like(x)
        for top in range(height % side // 2, height - side + 1, side):
            for left in range(width % side // 2, width - side + 1, side):
                delta[:, :, top : top + side, left : left + side] = self._pattern(x, side)
        return self._onto_sphere(x, delta)

    def propose(self, x: Tensor, point: Tensor, query: int) -> tuple[Tensor, Tensor]:
        """The rows that the proposal changes, and their new points."""
        _, channels, height, width = x.shape
        side = round(math.sqrt(_FIRST_AREA / 2 ** bisect_left(_HALVINGS, query) * height * width))
        if self.threat.norm == "linf":
            window = self._window(x, min(max(side, 1), height, width))
            patch = (x[window] + self.threat.eps * self._signs(x, channels, 1, 1)).clamp_(0, 1)
            # A query that changes nothing has a known answer. It still counts against the budget.
            rows = (patch - point[window]).abs_().sum((1, 2, 3)).nonzero()[:, 0]
            proposal = point.index_select(0, rows)
            proposal[window] = patch.index_select(0, rows)
            return rows, proposal
        side = min(max(side, 3) | 1, height, width)
        delta, gaining, losing = point - x, self._window(x, side), self._window(x, side)
        spare = (self.threat.eps**self.order - self._mass(delta).sum(1, keepdim=True)).clamp(min=0)
        direction = self._unit(self._pattern(x, side) + self._unit(delta[gaining]))
        freed = self._mass(delta[losing])
        delta[losing] = 0
        freed += self._mass(delta[gaining])
        length = (spare / channels + freed).sqrt() if self.order == 2 else spare + channels * freed
        delta[gaining] = direction * length
        return torch.arange(len(x), device=x.device), self._onto_sphere(x, delta)

    def _signs(self, like: Tensor, *shape: int) -> Tensor:
        return like.new_empty(shape).bernoulli_(0.5, generator=self.generator).mul_(2).sub_(1)

    def _below(self, bound: int) -> int:
        return int(torch.randint(bound, (), generator=self.generator, device=self.generator.device))

    def _window(self, x: Tensor, side: int) -> tuple[slice, ...]:
        top, left = (self._below(length - side + 1) for length in x.shape[2:])
        return slice(None), slice(None), slice(top, top + side), slice(left, left + side)

    def _pattern(self, x: Tensor, side: int) -> Tensor:
        bumps = _bumps(side, self.order).to(x)
        return (bumps.T if self._below(2) else bumps) * self._signs(x, *x.shape[:2], 1, 1)

    def _mass(self, delta: Tensor) -> Tensor:
        """Each channel's norm, to the power of the order."""
        if self.order == 1:
            return delta.abs().sum((2, 3), keepdim=True)
        lengths: Tensor = torch.linalg.vector_norm(delta, dim=(2, 3), keepdim=True)
        return lengths.square_()

    def _unit(self, delta: Tensor) -> Tensor:
        return delta / (self._mass(delta) ** (1 / self.order) + _TINY)

    def _onto_sphere(self, x: Tensor, delta: Tensor) -> Tensor:
        if self.order == 1:
            return self.threat.project(x, x + delta)
        scale = self.threat.eps / (self._mass(delta).sum(1, keepdim=True).sqrt() + _TINY)
        return x.addcmul(delta, scale).clamp_(0, 1)


def wander(
    search: AttackState, index: Tensor, queries: range, start: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Make these queries of the schedule, from `start` or afresh. Returns the best points and their margins."""
    # Proposals differ by less than bfloat16 can tell.
    engine, closeness = search.engine.using(float32=True), search.aimed(margin)
    proposer, x, y = _Proposer(search.threat, search.generator), search.x[index], search.y[index]
    points = proposer.start(x) if start is None else start.clone()
    margins = closeness(engine.logits(points), y)
    state = _State(index, torch.arange(len(index), device=index.device), x, y, points.clone(), margins.clone())
    crossed = (state.margin >= 0).nonzero()[:, 0]
    for query in queries:
        if len(crossed):
            search.judge(state.index[crossed], state.point[crossed])
            state = state.without(search.broken[state.index])
            if len(state) == 0:
                break
        rows, proposal = proposer.propose(state.x, state.point, query)
        tried = closeness(engine.logits(proposal), state.y[rows]) if len(rows) else state.margin[rows]
        better = (tried > state.margin[rows]).nonzero()[:, 0]
        rows, tried = rows[better], tried[better]
        state.point.index_copy_(0, rows, proposal.index_select(0, better))
        state.margin[rows], crossed = tried, rows[tried >= 0]
    points[state.row], margins[state.row] = state.point, state.margin
    search.judge(index, points)
    return points, margins


def square(search: AttackState, options: SquareOptions) -> None:
    if len(index := search.standing()):
        wander(search, index, range(options.steps))
