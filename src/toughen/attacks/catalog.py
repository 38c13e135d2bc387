"""Attacks by name: NAME, or NAME-STEPS, then any number of :OPTION=VALUE."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from toughen.attacks.losses import margin
from toughen.attacks.pgd import PgdOptions, fgsm, pgd
from toughen.attacks.search import Search
from toughen.errors import ToughenError, unknown
from toughen.settings import Settings


@dataclass(frozen=True)
class Kind:
    summary: str
    run: Callable[[Search, Any], None]
    options: type[Settings] = Settings

    @property
    def has_steps(self) -> bool:
        return "steps" in self.options.model_fields


ATTACKS = {
    "fgsm": Kind("one gradient step of the whole radius", fgsm),
    "pgd": Kind("projected gradient ascent on the cross-entropy", pgd, PgdOptions),
    "cw": Kind("the same on Carlini and Wagner's margin", partial(pgd, loss=margin), PgdOptions),
}


@dataclass(frozen=True)
class Attack:
    name: str
    kind: Kind
    options: Settings

    def __call__(self, search: Search) -> None:
        with search.engine.pinned():
            self.kind.run(search, self.options)


def parse_attack(spec: str) -> Attack:
    spec = "".join(str(spec).lower().split())
    name, *assignments = spec.split(":")
    options = dict(assignment.partition("=")[::2] for assignment in assignments)
    if name not in ATTACKS and (match := re.fullmatch(r"(.+)-(\d+)", name)) and match[1] in ATTACKS:
        name, options["steps"] = match[1], match[2]
    if name not in ATTACKS:
        raise unknown("attack", name, [key + "-20" * kind.has_steps for key, kind in ATTACKS.items()])
    if options and not ATTACKS[name].options.model_fields:
        raise ToughenError(f"The attack {name} has no steps or options to set; write just {name}.")
    return Attack(spec, ATTACKS[name], ATTACKS[name].options.parse(options))


def parse_attacks(specs: str | Sequence[str]) -> list[Attack]:
    """From a list, or from names joined by commas."""
    specs = specs.split(",") if isinstance(specs, str) else specs
    attacks = {attack.name: attack for attack in (parse_attack(spec) for spec in specs if str(spec).strip())}
    if not attacks:
        raise ToughenError("No attack is named, so robustness cannot be measured; name one, such as pgd-20.")
    return list(attacks.values())
