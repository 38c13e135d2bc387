"""Watch for the two ways in which training fails without an error: collapse and catastrophic overfitting."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from toughen.attacks import ascend, log_odds, step_size
from toughen.data import ImageSet
from toughen.engine import Engine
from toughen.evaluation import (
    ResultWarning,
    collapse_warning,
    is_constant,
    overfitting_warning,
    stored_warning,
    warning_to_store,
)
from toughen.methods import Step
from toughen.runs import Weights
from toughen.threats import Threat
from toughen.utils.distributed import Ranks
from toughen.utils.modules import snapshot

CHECK_INTERVAL = 100  # updates
CHECKED_IMAGES = 128
_PGD_STEPS = 10
_PATIENCE = 3  # failed checks in a row, since both failures sometimes heal


@dataclass
class _LastGood:
    """The fields are keys of a checkpoint."""

    weights: list[Weights] = field(default_factory=list)  # of each model
    weights_update: int = 0  # the update that they are from
    best: float = 0.0  # the highest accuracy under PGD at the full radius
    failures: int = 0  # failed checks since


class _Measurement(NamedTuple):
    """Plain numbers, which the leader can send to the other ranks."""

    is_constant: float = False
    under_pgd: float = 1.0  # the accuracies, or 1 where they are not measured
    under_own_attack: float = 1.0


class _Verdict(NamedTuple):
    under_pgd: float  # the accuracy, or 1 where it is not measured
    failure: Callable[[str], ResultWarning] | None = None  # makes the warning, given what became of the run


class CollapseGuard:
    """Checks the model every `CHECK_INTERVAL` updates and at the last, and restores good weights if it has failed.

    Args:
        engine: Serves the live model.
        models: The live model, then any that follow from it. They are taken back together.
        sample: Training images with all classes evenly, as a rare one may be missing from many batches.
        threat: At the full radius.
        has_weak_attack: Whether the training attack is short enough for catastrophic overfitting.
        draws_unevenly: Whether some classes fill far more of each batch than others, which invites a collapse.
        ranks: The leader checks for all.
    """

    def __init__(
        self,
        engine: Engine,
        models: list[nn.Module],
        sample: ImageSet,
        threat: Threat,
        has_weak_attack: bool,
        draws_unevenly: bool,
        ranks: Ranks,
    ) -> None:
        self.warning: ResultWarning | None = None  # once it is set, training must end
        self.check_seconds = 0.0  # of the latest check
        self._engine = engine
        self._models = models
        self._sample = sample
        self._full_threat = threat
        self._has_weak_attack = has_weak_attack and threat.is_norm
        self._draws_unevenly = draws_unevenly
        self._ranks = ranks
        self._last_good = _LastGood()
        # The clean images, labels and verdicts under the training attack of the latest batches.
        self._recent: deque[tuple[Tensor, Tensor, Tensor]] = deque()

    def watch(self, step: Step, is_right: Tensor, threat: Threat, updates_done: int, is_last: bool) -> None:
        """Note an update, in which the model got the adversarial images `is_right`, and check if that is due."""
        self._remember(step, is_right)
        self.check(threat, updates_done, is_last)

    def check(self, threat: Threat, updates_done: int, is_last: bool) -> None:
        """Check the model if that is due, which it is at the run's end."""
        if updates_done < CHECK_INTERVAL or (updates_done % CHECK_INTERVAL and not is_last):
            return
        last_good = self._last_good
        if last_good.weights_update == updates_done - 1:  # one update, at the schedule's end, after a good check
            return
        started = time.monotonic()
        own = self._examine(threat) if self._ranks.leads else _Measurement()
        verdict = self._judge(_Measurement(*self._ranks.gathered_numbers(*own)[0]))
        if verdict.failure is None:
            self._keep_if_good(verdict.under_pgd, threat, updates_done)
        self.check_seconds = time.monotonic() - started

        if verdict.failure is None or updates_done <= CHECK_INTERVAL:
            last_good.failures = 0
            return
        last_good.failures += 1
        if is_last or (last_good.weights and last_good.failures >= _PATIENCE):
            self.warning = verdict.failure(self._restore(updates_done))

    def _remember(self, step: Step, is_right: Tensor) -> None:
        clean = step.batch.clean
        if step.adversarial_images is clean or not self._has_weak_attack:
            self._recent.clear()
            return
        if self._recent and self._recent[-1][0] is clean:  # a replay of the same batch
            self._recent.pop()
        self._recent.append((clean, step.batch.y, is_right))
        while sum(len(y) for _, y, _ in self._recent) - len(self._recent[0][1]) >= CHECKED_IMAGES:
            self._recent.popleft()

    def _examine(self, threat: Threat) -> _Measurement:
        engine = self._engine
        with engine.pinned():
            if is_constant(engine.scores(self._sample.pixels()).argmax(1), self._sample.labels):
                return _Measurement(is_constant=True)
            if not self._recent:
                return _Measurement()
            x, y, is_right = (torch.cat(column)[-CHECKED_IMAGES:] for column in zip(*self._recent, strict=True))
            step = step_size(None, _PGD_STEPS, threat)
            adversarial = ascend(engine, x, x, log_odds, y, threat, steps=_PGD_STEPS, step=step).points
            under_pgd = float((engine.scores(adversarial).argmax(1) == y).cpu().double().mean())
        return _Measurement(under_pgd=under_pgd, under_own_attack=float(is_right.cpu().double().mean()))

    def _judge(self, measurement: _Measurement) -> _Verdict:
        if measurement.is_constant:
            return _Verdict(0.0, partial(collapse_warning, self._draws_unevenly))
        _, under_pgd, under_own_attack = measurement
        has_fallen = under_pgd < max(under_own_attack / 4, self._last_good.best - 0.2)
        if under_own_attack - under_pgd > 0.25 and has_fallen:
            return _Verdict(under_pgd, partial(overfitting_warning, under_own_attack, under_pgd))
        return _Verdict(under_pgd)

    def _keep_if_good(self, under_pgd: float, threat: Threat, updates_done: int) -> None:
        last_good = self._last_good
        if under_pgd >= last_good.best - 0.1:  # or the slide may already have begun
            last_good.weights = [snapshot(model, self._engine.device) for model in self._models]
            last_good.weights_update = updates_done
        last_good.best = max(last_good.best, under_pgd) if threat == self._full_threat else 0.0

    def _restore(self, updates_done: int) -> str:
        """Go back to the last good weights, and return a phrase that says so."""
        last_good = self._last_good
        if not last_good.weights:
            return "No check found better weights"
        for model, weights in zip(self._models, last_good.weights, strict=True):
            model.load_state_dict(weights)
        return f"At update {updates_done:,}, training ended with the weights of update {last_good.weights_update:,}"

    def state_dict(self) -> dict[str, Any]:
        return {"found": vars(self._last_good), "recent": list(self._recent), **warning_to_store(self.warning)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        device = self._engine.device
        self._last_good = _LastGood(**state["found"])
        self._recent = deque((x.to(device), y.to(device), right.to(device)) for x, y, right in state["recent"])
        self.warning = stored_warning(state)
