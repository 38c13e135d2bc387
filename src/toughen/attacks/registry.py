"""Attacks by name: NAME, or NAME-STEPS, then any number of :OPTION=VALUE."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from pydantic import PositiveInt

from toughen.attacks.apgd import ApgdOptions, TargetedOptions, apgd_ce, apgd_targeted
from toughen.attacks.attack_state import AttackState
from toughen.attacks.autoattack import autoattack
from toughen.attacks.carlini import L2Options, LinfOptions, carlini_l2, carlini_linf
from toughen.attacks.cascade import cascade
from toughen.attacks.fab import fab_targeted
from toughen.attacks.losses import margin
from toughen.attacks.pgd import PgdOptions, fgsm, pgd
from toughen.attacks.square import SquareOptions, square
from toughen.attacks.transfer import DiverseOptions, MomentumOptions, VarianceOptions, momentum_attack
from toughen.threats import NORMS, Threat
from toughen.utils.errors import ToughenError, unknown
from toughen.utils.settings import Settings

TARGET_RULES = ("random", "least-likely")


class _HundredSteps(PgdOptions):
    steps: PositiveInt = 100


@dataclass(frozen=True)
class Kind:
    summary: str
    run: Callable[[AttackState, Any], None]
    options: type[Settings] = Settings
    norms: tuple[str, ...] = tuple(NORMS)
    takes_target: bool = True

    @property
    def has_steps(self) -> bool:
        return "steps" in self.options.model_fields


_margin_pgd = partial(pgd, loss=margin)
ATTACKS = {
    "cascade": Kind("the default: as strong as AutoAttack, in a fraction of its time", cascade, takes_target=False),
    "autoattack": Kind("the standard apgd-ce, apgd-t, fab-t and square", autoattack, takes_target=False),
    "fgsm": Kind("one gradient step of the whole radius", fgsm),
    "pgd": Kind("projected gradient ascent on the cross-entropy", pgd, PgdOptions),
    "cw": Kind("the same on Carlini and Wagner's margin", _margin_pgd, PgdOptions),
    "cw-inf": Kind("cw-100 under l-inf, as the FAAT paper names it", _margin_pgd, _HundredSteps, ("linf",)),
    "cw-l2": Kind("Carlini and Wagner's least l2 perturbation", carlini_l2, L2Options, ("l2",)),
    "cw-min-inf": Kind("Carlini and Wagner's least l-inf perturbation", carlini_linf, LinfOptions, ("linf",)),
    "apgd-ce": Kind("Auto-PGD on the cross-entropy", apgd_ce, ApgdOptions),
    "apgd-t": Kind("Auto-PGD towards each likely wrong class", apgd_targeted, TargetedOptions, takes_target=False),
    "fab-t": Kind("FAB towards each likely wrong class", fab_targeted, TargetedOptions, takes_target=False),
    "square": Kind("random search on the scores, without gradients", square, SquareOptions),
    "mi": Kind("for transfer: with momentum", momentum_attack, MomentumOptions),
    "di": Kind("for transfer: with diverse inputs", momentum_attack, DiverseOptions),
    "vmi": Kind("for transfer: with momentum and variance tuning", momentum_attack, VarianceOptions),
}


@dataclass(frozen=True)
class Attack:
    name: str
    kind: Kind
    options: Settings
    target: str | None = None  # a class number, or one of `TARGET_RULES`
    ila: str | None = None  # the layer that refines the attack's images, or "auto"

    def require_fit(self, threat: Threat, targeted: bool = False) -> None:
        if threat.norm not in self.kind.norms:
            raise ToughenError(
                f"{self.name} is defined for {self.kind.norms[0]} only, but the threat is {threat}; "
                "change the norm or the attack."
            )
        if (targeted or self.target) and not self.kind.takes_target:
            raise ToughenError(f"{self.name} chooses its own targets; aim pgd-N, apgd-ce or square instead.")

    def __call__(self, search: AttackState) -> None:
        search.stage = self.name
        with search.engine.pinned():
            self.kind.run(search, self.options)


def parse_attack(spec: str) -> Attack:
    name, *assignments = "".join(str(spec).split()).split(":")
    options = {key.lower(): value for key, _, value in (assignment.partition("=") for assignment in assignments)}
    spec, name = ":".join([name.lower(), *assignments]), name.lower()
    ila, target = options.pop("ila", None), options.pop("target", None)
    if name not in ATTACKS and (match := re.fullmatch(r"(.+)-(\d+)", name)) and match[1] in ATTACKS:
        name, options["steps"] = match[1], match[2]
    if name not in ATTACKS:
        raise unknown("attack", name, [key + "-20" * (key in ("pgd", "cw")) for key in ATTACKS])
    if options and not ATTACKS[name].options.model_fields:
        raise ToughenError(f"The attack {name} has no steps or options to set; write just {name}.")
    if target is not None and not target.isdecimal() and target not in TARGET_RULES:
        raise unknown("target", target, [*TARGET_RULES, "a class number"])
    return Attack(spec, ATTACKS[name], ATTACKS[name].options.parse(options), target, "auto" if ila == "" else ila)


def parse_attacks(specs: str | Sequence[str]) -> list[Attack]:
    """From a list, or from names joined by commas."""
    specs = specs.split(",") if isinstance(specs, str) else specs
    attacks = {attack.name: attack for attack in (parse_attack(spec) for spec in specs if str(spec).strip())}
    if not attacks:
        raise ToughenError("No attack is named, so robustness cannot be measured; name one, such as cascade.")
    return list(attacks.values())
