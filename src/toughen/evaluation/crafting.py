"""One attack on one block of images, with all that can go around it: a target, a source model, ILA."""

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from toughen.attacks import Attack, AttackState, intermediate_level, log_odds
from toughen.engine import Engine
from toughen.threats import Threat
from toughen.utils.errors import ToughenError
from toughen.utils.random import seeded


@dataclass(frozen=True)
class Attacker:
    engine: Engine  # gives the verdicts
    source: Engine | None  # if set, the attack sees this model alone
    threat: Threat
    seed: int

    def signature(self, x: Tensor, y: Tensor) -> list[Tensor]:
        """How the attacked model answers a few images, forwards and backwards."""
        with seeded(x.device, self.seed, "signature"):
            logits, _, gradient = (self.source or self.engine).gradient(x[:4], log_odds, y[:4])
        return [logits, gradient.sign()]

    def ask(self, x: Tensor, y: Tensor) -> Tensor:
        """The model's scores. A random model makes the same draw whenever a block with these labels comes, or
        each further attack would be another chance to lose by luck.
        """
        with seeded(x.device, self.seed, "verdict", y.tolist()):
            return self.engine.scores(x)

    def search(
        self,
        attack: Attack,
        x: Tensor,
        y: Tensor,
        generator: torch.Generator,
        *,
        skipped: Tensor | None = None,
        target: Tensor | None = None,
        stop_early: bool = True,
    ) -> AttackState:
        attack.require_fit(self.threat, target is not None)
        if target is None and attack.target:
            target = self._targets(attack.target, x, y, generator)
        goal = y if target is None else target
        verdict = AttackState(
            self.engine, x, goal, self.threat, generator, target is not None, stop_early, stage=attack.name
        )
        skipped = verdict.broken.clone() if skipped is None else skipped
        # An image of the target class has nowhere to go, and is not broken by staying where it is.
        exempt = ~skipped & (goal == y) & verdict.targeted
        verdict.broken |= skipped | exempt
        if self.source is None and attack.ila is None:
            attack(verdict)
        elif len(index := verdict.standing()):
            blind = replace(verdict, engine=self.source or self.engine, stop_early=False)
            blind.broken |= verdict.broken
            attack(blind)
            found = blind.found[index]
            verdict.judge(
                index, found if attack.ila is None else intermediate_level(blind, index, found, attack.ila)
            )
        verdict.conclude(partial(self.ask, y=y))
        verdict.broken &= ~exempt
        return verdict

    def _targets(self, rule: str, x: Tensor, y: Tensor, generator: torch.Generator) -> Tensor:
        classes = self.engine.classes
        if rule == "random":
            return (y + torch.randint(1, classes, y.shape, generator=generator, device=y.device)) % classes
        if rule == "least-likely":
            return (self.source or self.engine).logits(x).scatter(1, y[:, None], torch.inf).argmin(1)
        if int(rule) >= classes:
            raise ToughenError(f"The target {rule} is out of range; the model's classes are 0 to {classes - 1}.")
        return torch.full_like(y, int(rule))
