"""From a spec such as "fat+trades+faat" to its parts, and what they need together."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from toughen.methods.base import Addon, Adversary, Objective, Part
from toughen.methods.registry import PARTS, PartRegistry, part_names
from toughen.methods.step import Needs
from toughen.models import LAST_FEATURES
from toughen.threats import Threat
from toughen.utils.errors import ToughenError


@dataclass(frozen=True)
class Method:
    adversary: Adversary[Any]
    objective: Objective[Any]
    addons: list[Addon[Any]]
    needs: Needs

    @classmethod
    def build(
        cls, spec: str, settings: Mapping[str, Mapping[str, Any]], threat: Threat, catalog: PartRegistry = PARTS
    ) -> Method:
        parts: list[Any] = [
            catalog[name](catalog[name].settings_type.parse(settings.get(name, {}), f"{name}.").completed(threat))
            for name in part_names(spec, catalog)
        ]
        adversary, objective, *addons = parts
        for part in parts:
            if part.needs.adversarial_images and not adversary.attacks:
                raise ToughenError(
                    f"{part.name} compares clean and adversarial images, but {adversary.name} makes none; "
                    f"use pgd+{part.name}."
                )
        return cls(adversary, objective, addons, _together([part.needs for part in parts]))

    @property
    def parts(self) -> list[Part[Any]]:
        return [self.adversary, self.objective, *self.addons]

    @property
    def work(self) -> int:
        """Roughly, the most that an epoch spends on one image, in forward passes."""
        learned = 1 + self.needs.clean_gradient
        probed = 1 + any(addon.name == "awp" for addon in self.addons)
        return (
            (2 * self.adversary.gradient_steps + 3 * learned * probed) * self.adversary.replays * self.needs.views
        )

    @property
    def has_own_parts(self) -> bool:
        return any(type(part) not in PARTS.values() for part in self.parts)


def _together(needs: list[Needs]) -> Needs:
    most = {name: max(getattr(it, name) for it in needs) for name in asdict(Needs())}
    named = sorted({it.features for it in needs} - {"", LAST_FEATURES})
    if named[1:]:
        raise ToughenError(
            f"The parts of a method share their features, but name {' and '.join(named)}; name one layer."
        )
    return replace(Needs(**most), features=named[0] if named else most["features"])
