"""From a spec such as "fat+trades+faat" to its parts."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from toughen.errors import ToughenError, unknown
from toughen.methods.addons.faat import Faat
from toughen.methods.adversaries.fat import Fat
from toughen.methods.adversaries.natural import Natural
from toughen.methods.adversaries.pgd import Pgd
from toughen.methods.objectives.ce import CrossEntropy
from toughen.methods.objectives.trades import Trades
from toughen.methods.parts import Addon, Adversary, Objective, Part
from toughen.threats import Threat

_BUILT_IN: list[type[Part[Any]]] = [Natural, Pgd, Fat, CrossEntropy, Trades, Faat]
PARTS = {part.name: part for part in _BUILT_IN}
KINDS: dict[str, type[Part[Any]]] = {"adversary": Adversary, "objective": Objective, "add-on": Addon}


def part_names(spec: str) -> list[str]:
    """The adversary, the objective, then the add-ons, with the defaults filled in."""
    names = [name.strip().lower() for name in spec.split("+")]
    for name in names:
        if name not in PARTS:
            raise unknown("method", name, PARTS)
    chosen = {kind: sorted({name for name in names if issubclass(PARTS[name], KINDS[kind])}) for kind in KINDS}
    for kind, default in (("adversary", Pgd), ("objective", CrossEntropy)):
        if len(chosen[kind]) > 1:
            raise ToughenError(f"A method has one {kind}, but {spec} names {' and '.join(chosen[kind])}; keep one.")
        chosen[kind] = chosen[kind] or [default.name]
    return [name for group in chosen.values() for name in group]


@dataclass(frozen=True)
class Method:
    adversary: Adversary[Any]
    objective: Objective[Any]
    addons: list[Addon[Any]]

    @classmethod
    def build(cls, spec: str, settings: Mapping[str, Mapping[str, Any]], threat: Threat) -> "Method":
        parts: list[Any] = [
            PARTS[name](PARTS[name].settings_type.parse(settings.get(name, {}), f"{name}.").completed(threat))
            for name in part_names(spec)
        ]
        adversary, objective, *addons = parts
        for part in parts:
            if part.needs.adversarial_images and not adversary.attacks:
                raise ToughenError(
                    f"{part.name} compares clean and adversarial images, but {adversary.name} makes none; "
                    f"use {Pgd.name}+{part.name}."
                )
        return cls(adversary, objective, addons)

    @property
    def parts(self) -> list[Part[Any]]:
        return [self.adversary, self.objective, *self.addons]

    @property
    def feature_layer(self) -> str | None:
        return next((part.needs.features for part in self.parts if part.needs.features), None)

    @property
    def learns_from_clean(self) -> bool:
        return any(part.needs.clean_gradient for part in self.parts)
