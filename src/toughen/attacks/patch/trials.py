"""Many patches for each image, and how to make, improve and choose among them."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from toughen.attacks.attack_state import AttackState
from toughen.attacks.losses import log_odds, logit_difference, margin
from toughen.attacks.patch.ascent import PATCH, ascend_content

_MOST_PLACES_AN_AXIS = 10
_PLACES_A_ROUND = _MOST_PLACES_AN_AXIS**2
_MOST_CONTENT_VALUES = 2**25  # of the trials that are screened at a time


@dataclass(frozen=True)
class Trials:
    """Patches under trial. Each tensor has a row for each image of the batch, and a column for each trial."""

    places: Tensor
    content: Tensor
    targets: Tensor  # the wrong class to aim at, or the image's own for any
    margins: Tensor  # minus infinity until the trial has run

    @classmethod
    def join(cls, *groups: Trials) -> Trials:
        """Return all of the groups' trials."""
        fields = zip(*(vars(group).values() for group in groups), strict=True)
        return cls(*(torch.cat(tensors, 1) for tensors in fields))

    def best(self, count: int) -> Trials:
        """Return each image's trials with the highest margins."""
        columns = self.margins.argsort(dim=1, descending=True, stable=True)[:, :count]
        rows = torch.arange(len(columns), device=columns.device)[:, None]
        return Trials(*(tensor[rows, columns] for tensor in vars(self).values()))


class TrialRunner:
    """Makes trials for the images of a state, and runs those of the images that still stand."""

    def __init__(self, state: AttackState) -> None:
        self.state = state
        self.side = PATCH.side(state.threat.eps, state.x.shape)
        rooms = [length - self.side for length in state.x.shape[2:]]
        # An odd stride meets every phase of the model's own strides, between which a patch's effect differs widely.
        self.stride = max(self.side // 2, math.ceil(max(rooms) / (_MOST_PLACES_AN_AXIS - 1))) | 1
        self._places = self._order_places(*rooms)

    def random(self, places: Tensor, targets: Tensor) -> Trials:
        """Return trials with random content."""
        x = self.state.x
        content = x.new_empty(*places.shape, x.shape[1], self.side**2).uniform_(generator=self.state.generator)
        return Trials(places, content, targets, x.new_full(places.shape, -torch.inf))

    def screen_places(self, round_number: int, kept: int, only: Tensor) -> Trials:
        """Give each of one round's places a short run from random content, and return the best trials.

        Args:
            round_number: Round 0 has a lattice of places, and later ones have the others at random.
            kept: How many trials to return for each image.
            only: As in `run`.
        """
        x = self.state.x
        places = self._places[round_number * _PLACES_A_ROUND :][:_PLACES_A_ROUND]
        together = max(1, _MOST_CONTENT_VALUES // (len(x) * x.shape[1] * self.side**2))
        best: list[Trials] = []
        for some in places.split(together):
            trials = self.random(some.expand(len(x), -1), self.state.y[:, None].expand(-1, len(some)))
            best = [Trials.join(*best, self.run(trials, steps=3, step=1.0, only=only)).best(kept)]
        return best[0]

    def linear_optima(self, targets: Tensor) -> Trials:
        """Return for each target the patch that would be best if the model were linear."""
        state = self.state
        trials = self.random(torch.zeros_like(targets), targets)
        index = state.standing()
        if len(index) == 0:
            return trials
        x = state.x[index]
        engine = state.engine.using(float32=True)
        for column, target in enumerate(targets[index].T):
            gradient = engine.gradient(x, self._loss, torch.stack([state.y[index], target], 1)).gradient
            places, content = PATCH.linear_optimum(x, gradient, self.side)
            trials.places[index, column] = places
            trials.content[index, column] = content
        return trials

    def neighbours(self, trials: Trials, distance: int) -> Trials:
        """Return each trial moved in eight directions. What a square covered before keeps its content."""
        x = self.state.x
        steps = (-distance, 0, distance)
        moves = [(down, right) for down in steps for right in steps if down or right]
        places = []
        content = []
        for old_places, old_content in zip(trials.places.unbind(1), trials.content.unbind(1), strict=True):
            patched = PATCH.paste(x, PATCH.pixels(old_places, self.side, x), old_content)
            for down, right in moves:
                places.append(PATCH.shifted(old_places, down, right, self.side, x))
                content.append(PATCH.cut(patched, PATCH.pixels(places[-1], self.side, x)))
        targets = trials.targets.repeat_interleave(len(moves), 1)
        return Trials(
            torch.stack(places, 1), torch.stack(content, 1), targets, x.new_full(targets.shape, -torch.inf)
        )

    def run(
        self, trials: Trials, steps: int, step: float = 0.5, only: Tensor | None = None, float32: bool = False
    ) -> Trials:
        """Improve each trial's content, offer it for a verdict, and return the trials as they then are.

        Args:
            trials: Those to run. An image's later ones are skipped once it is broken.
            steps: The gradient steps of each.
            step: The size of the first step.
            only: Marks the images whose trials to run. By default all are run.
            float32: Whether to search in float32.
        """
        state = self.state
        engine = state.engine.using(float32=float32)
        content = trials.content.clone()
        margins = trials.margins.clone()
        waiting = torch.arange(margins.shape[1], device=margins.device)
        while len(waiting) > 0:
            index = state.standing() if only is None else (only & ~state.broken).nonzero()[:, 0]
            if len(index) == 0:
                break
            together = max(1, engine.chunk // len(index))  # to fill the device once few images are left
            rows, columns = torch.cartesian_prod(index, waiting[:together]).unbind(1)
            waiting = waiting[together:]
            x = state.x[rows]
            pixels = PATCH.pixels(trials.places[rows, columns], self.side, x)
            pairs = torch.stack([state.y[rows], trials.targets[rows, columns]], 1)
            best = ascend_content(
                engine,
                x,
                pixels,
                content[rows, columns],
                self._loss,
                pairs,
                steps=steps,
                step=step,
                rank=self._margin,
            )
            state.offer(rows, PATCH.paste(x, pixels, best.content), best.logits)
            content[rows, columns] = best.content
            margins[rows, columns] = self._margin(best.logits, pairs).to(margins.dtype)
        return replace(trials, content=content, margins=margins)

    def _order_places(self, last_top: int, last_left: int) -> Tensor:
        """Return all places: first those at every `stride` pixels from edge to edge, then the others."""
        x = self.state.x
        tops = torch.arange(last_top + 1, device=x.device)[:, None]
        lefts = torch.arange(last_left + 1, device=x.device)
        is_lattice_row = (tops % self.stride == 0) | (tops == last_top)
        is_lattice_column = (lefts % self.stride == 0) | (lefts == last_left)
        on_lattice = (is_lattice_row & is_lattice_column).flatten()
        priorities = torch.rand(len(on_lattice), generator=self.state.generator, device=x.device) + on_lattice
        places = (tops * x.shape[3] + lefts).flatten()
        return places[priorities.argsort(descending=True)]

    def _loss(self, logits: Tensor, pairs: Tensor) -> Tensor:
        y, target = pairs.unbind(1)
        return self.state.aimed(log_odds)(logits, y).where(y == target, logit_difference(logits, pairs))

    def _margin(self, logits: Tensor, pairs: Tensor) -> Tensor:
        return self.state.aimed(margin)(logits, pairs[:, 0])
