"""How the cascade spends its budget.

A task is an image and a wrong class to push it towards. Its remaining margin is the share of the clean logit
difference that no attack has removed yet: 1 is no progress, and 0 is misclassified. Each round runs the tasks
whose remaining margin is under a threshold, and raises that threshold if its attack gains more than expected.
So a nearly linear model needs few long runs, and one with misleading gradients gets many.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from toughen.attacks.apgd import run_apgd, run_apgd_from_random_start
from toughen.attacks.attack_state import AttackState
from toughen.attacks.cascade.annealing import run_annealed_pgd
from toughen.attacks.losses import log_odds, logit_difference, margin, remaining_share
from toughen.attacks.targets import likely_and_near_targets
from toughen.engine import Loss

WITHIN_REACH = 0.1  # a remaining margin so small that the best point is kept for refining
_TARGETS = 9
_SAFETY_FACTOR = 1.5  # the threshold rises to this multiple of the largest gain seen
_MIN_BATCH = 512
_SPOT_CHECKS = 6
_MIN_STEPS_FOR_RANDOM_START = 20  # a shorter run cannot recover from one


class Round(NamedTuple):
    """One round of targeted APGD, or of annealed PGD."""

    steps: int
    threshold: float  # tasks with at most this remaining margin always run
    loss: Loss = logit_difference
    float32: bool = False
    spot_checks: int = _SPOT_CHECKS  # other tasks that run too, to catch gains that the close ones do not show
    restarts: int = 1
    annealed: bool = False
    every_image: bool = False  # whether each image's closest task runs, however far it is


class Scheduler:
    """Tracks the remaining margin of each task, and chooses the tasks of each round.

    Each image has an untargeted task, and then one for each likely wrong class.

    Args:
        state: The batch under attack.
        images: The positions in `state` of the images to attack.
        attacked_logits: Their logits under an untargeted attack that has run already.
    """

    def __init__(self, state: AttackState, images: Tensor, attacked_logits: Tensor) -> None:
        y = state.y[images]
        clean_logits = state.engine.using(float32=True).logits(state.x[images])
        targets = torch.cat([y[:, None], likely_and_near_targets(state, images, clean_logits, _TARGETS)], 1)
        tasks_per_image = targets.shape[1]
        self.pairs = torch.stack([y[:, None].expand_as(targets), targets], 2).flatten(0, 1)
        self.state = state
        self._tasks_per_image = tasks_per_image
        self.index = images.repeat_interleave(tasks_per_image, 0)  # of each task's image
        clean_margins = _task_margin(clean_logits.repeat_interleave(tasks_per_image, 0), self.pairs)
        self.clean_margins = clean_margins.clamp(max=-1e-12)
        self.remaining = torch.ones_like(clean_margins)
        self._ran_last_round = torch.ones_like(self.index, dtype=torch.bool)

        untargeted = slice(0, None, tasks_per_image)
        self.clean_margin_by_image = self.clean_margins.new_zeros(len(state.x))
        self.clean_margin_by_image[images] = self.clean_margins[untargeted]
        self.remaining[untargeted] = remaining_share(margin(attacked_logits, y), self.clean_margins[untargeted])

    def run_round(self, plan: Round, images: Tensor) -> None:
        """Attack the tasks that the round might break, closest first.

        Args:
            plan: How to attack, and up to which remaining margin.
            images: A mask of the state's images that the round is for.
        """
        included = images[self.index]
        threshold = plan.threshold
        before = self.remaining.clone()
        chosen = self._closest_tasks() if plan.every_image else torch.zeros_like(included)
        # A round in float32 repeats the one before, so its spot checks can only show what low precision has cost.
        if self.state.engine.is_low_precision or not plan.float32:
            chosen |= self._choose_spot_checks(included & (before > threshold) & ~chosen, plan.spot_checks)
        ran = torch.zeros_like(chosen)
        batch_size = max(_MIN_BATCH, len(self.state.x)) // plan.restarts
        while True:
            wanted = included & ((before <= threshold) | chosen)
            due = (wanted & ~ran & self._unbroken()).nonzero()[:, 0]
            if len(due) == 0:
                break
            tasks = due[before[due].argsort(stable=True)[:batch_size]]
            ran[tasks] = True
            self.remaining[tasks] = torch.minimum(before[tasks], self._attack(plan, tasks))
            # A task that skipped the last round also gains what that round would have, so it does not count.
            gains = (before - self.remaining)[tasks] * self._ran_last_round[tasks]
            threshold = max(threshold, _SAFETY_FACTOR * float(gains.max()))
        self._ran_last_round = ran.where(included, self._ran_last_round)

    def remaining_by_image(self) -> Tensor:
        """Return the smallest remaining margin of each image in the state."""
        no_progress = self.remaining.new_ones(len(self.state.x))
        return no_progress.scatter_reduce_(0, self.index, self.remaining, "amin")

    def _attack(self, plan: Round, tasks: Tensor) -> Tensor:
        """Attack the tasks, and return the remaining margin of each."""
        state = self.state
        state.stage = f"annealed-{plan.steps}" if plan.annealed else f"apgd-t-{plan.steps}"
        engine = state.engine.using(float32=plan.float32)
        loss = _task_loss(plan.loss, log_odds)
        rows = tasks.repeat(plan.restarts)  # in one batch, since a step on a few images is mostly overhead
        index = self.index[rows]
        pairs = self.pairs[rows]
        if plan.annealed:
            best = run_annealed_pgd(state, engine, index, loss, pairs, plan.steps)
        elif plan.steps < _MIN_STEPS_FOR_RANDOM_START:
            best = run_apgd(state, engine, index, state.x[index], loss, pairs, plan.steps)
        else:
            best = run_apgd_from_random_start(state, engine, index, loss, pairs, plan.steps)
        remaining = remaining_share(_task_margin(best.float32_logits(engine), pairs), self.clean_margins[rows])
        within_reach = remaining <= WITHIN_REACH
        state.judge(index[within_reach], best.points[within_reach])  # stores the point, for refining
        return remaining.view(plan.restarts, -1).amin(0)

    def _unbroken(self) -> Tensor:
        return ~self.state.broken[self.index]

    def _closest_tasks(self) -> Tensor:
        """Return a mask of the one task of each image that has the least remaining margin."""
        by_image = self.remaining.view(-1, self._tasks_per_image)
        return (
            torch.arange(self._tasks_per_image, device=by_image.device) == by_image.argmin(1)[:, None]
        ).flatten()

    def _choose_spot_checks(self, skipped: Tensor, count: int) -> Tensor:
        """Return a mask of `count` random tasks that ran in the last round, but are `skipped` in this one."""
        candidates = (self._ran_last_round & skipped & self._unbroken()).nonzero()[:, 0]
        shuffle = torch.randperm(len(candidates), generator=self.state.generator, device=candidates.device)
        return torch.zeros_like(self._ran_last_round).index_fill(0, candidates[shuffle[:count]], True)


def _task_loss(targeted: Loss, untargeted: Loss) -> Loss:
    """Return a loss of (true, target) pairs, in which a pair of equal classes marks an untargeted task."""

    def loss(logits: Tensor, pairs: Tensor) -> Tensor:
        y, target = pairs.unbind(1)
        return targeted(logits, pairs).where(target != y, untargeted(logits, y))

    return loss


_task_margin = _task_loss(logit_difference, margin)
