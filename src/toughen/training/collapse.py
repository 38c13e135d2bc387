"""Watch for the two ways in which adversarial training fails without an error."""

import time
from collections import deque
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from toughen.attacks import ascend, log_odds, step_size
from toughen.data import ImageSet
from toughen.engine import Engine
from toughen.methods import Step
from toughen.threats import Threat
from toughen.utils.distributed import Ranks
from toughen.utils.modules import snapshot

INTERVAL = 100  # updates
IMAGES, _STEPS = 128, 10
_PATIENCE = 3  # failed checks in a row, since both failures sometimes heal
_COLLAPSE = "The model collapsed: it gives nearly every image one class"
_COLLAPSE_FIX = "lower the learning rate or the radius, or lengthen eps_warmup"
_OVERFITTING = "Catastrophic overfitting: the model resists its training attack ({:.0%}) but not PGD ({:.0%})"
_OVERFITTING_FIX = "use nfgsm or more attack steps, or lower the learning rate"


@dataclass
class _Findings:
    weights: list[dict[str, Tensor]] = field(default_factory=list)  # the last good ones
    weights_update: int = 0
    best: float = 0.0  # accuracy under PGD at the full radius
    failures: int = 0


def is_collapsed(predicted: Tensor, labels: Tensor) -> bool:
    """Whether nearly all images get one class, though their labels differ."""
    favourite = predicted.mode().values
    others = int((labels != favourite).sum())
    return others > 0 and int((predicted != favourite).sum()) <= others / 25


class Guard:
    """Checks every `INTERVAL` updates, and at the last.

    `models` are the live model, then any that follow from it. They are taken back together. `sample` has all
    classes evenly, as a rare one may be missing from many batches.
    """

    def __init__(
        self,
        engine: Engine,
        models: list[nn.Module],
        sample: ImageSet,
        threat: Threat,
        weak_attack: bool,
        ranks: Ranks,
    ) -> None:
        self._engine, self._models, self._sample = engine, models, sample
        self._threat, self._weak_attack, self._ranks = threat, weak_attack, ranks
        self._recent: deque[tuple[Tensor, Tensor, Tensor]] = deque()
        self._found = _Findings()
        self.warning: str | None = None  # once it is set, training must end
        self.seconds = 0.0  # that the latest check took

    def watch(self, step: Step, right: Tensor, threat: Threat, updates: int, last: bool) -> None:
        """`right` tells which of the step's adversarial images the model got right."""
        if step.adversarial_images is step.batch.clean or not self._weak_attack:
            self._recent.clear()
        else:
            if self._recent and self._recent[-1][0] is step.batch.clean:  # a replay
                self._recent.pop()
            self._recent.append((step.batch.clean, step.batch.y, right))
            while sum(len(y) for _, y, _ in self._recent) - len(self._recent[0][1]) >= IMAGES:
                self._recent.popleft()
        if updates < INTERVAL or (updates % INTERVAL and not last):
            return
        if self._found.weights_update == updates - 1:  # one update, at the schedule's end, after a good check
            return
        started = time.monotonic()
        found, problem = self._found, self._check(threat, updates)
        self.seconds = time.monotonic() - started
        found.failures = found.failures + 1 if problem and updates > INTERVAL else 0
        if problem and found.failures and (last or (found.weights and found.failures >= _PATIENCE)):
            outcome = "No check found better weights"
            if found.weights:
                outcome = (
                    f"At update {updates:,}, training ended with the weights of update {found.weights_update:,}"
                )
                for model, weights in zip(self._models, found.weights, strict=True):
                    model.load_state_dict(weights)
            self.warning = f"{problem[0]}. {outcome}; {problem[1]}."

    def _check(self, threat: Threat, updates: int) -> tuple[str, str] | None:
        """The problem and its fix, if there is one."""
        found, (problem, robust) = self._found, self._ranks.on_leader(partial(self._examine, threat))
        if problem:
            return problem
        if robust >= found.best - 0.1:  # or the slide may already have begun
            found.weights, found.weights_update = (
                [snapshot(it, self._engine.device) for it in self._models],
                updates,
            )
        found.best = max(found.best, robust) if threat == self._threat else 0.0
        return None

    def _examine(self, threat: Threat) -> tuple[tuple[str, str] | None, float]:
        """Also the accuracy under PGD, if that is measured."""
        engine, found, robust = self._engine, self._found, 1.0
        with engine.pinned():
            if is_collapsed(engine.scores(self._sample.pixels()).argmax(1), self._sample.labels):
                return (_COLLAPSE, _COLLAPSE_FIX), 0.0
            if self._recent:
                x, y, right = (torch.cat(column)[-IMAGES:] for column in zip(*self._recent, strict=True))
                points = ascend(
                    engine, x, x, log_odds, y, threat, steps=_STEPS, step=step_size(None, _STEPS, threat)
                ).points
                own, robust = (float(it.double().mean()) for it in (right, engine.scores(points).argmax(1) == y))
                if own - robust > 0.25 and robust < max(own / 4, found.best - 0.2):
                    return (_OVERFITTING.format(own, robust), _OVERFITTING_FIX), robust
        return None, robust

    def state_dict(self) -> dict[str, Any]:
        return {"found": vars(self._found), "recent": list(self._recent), "warning": self.warning}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._found, self.warning = _Findings(**state["found"]), state["warning"]
        device = self._engine.device
        self._recent = deque((x.to(device), y.to(device), right.to(device)) for x, y, right in state["recent"])
