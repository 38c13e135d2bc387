"""From a spec such as "fat+trades+faat" to its parts, and what they need and cost together."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from toughen.methods.adversaries.everyday import EVERYDAY_PGD, part_under
from toughen.methods.base import Addon, Adversary, Objective, Part
from toughen.methods.registry import PARTS, PartRegistry, part_names
from toughen.methods.step import Needs
from toughen.models import LAST_FEATURES
from toughen.threats import Threat
from toughen.utils.errors import ToughenError

# Costs in forward passes. A backward pass costs one for the input's gradient and one for the weights'.
_ATTACK_STEP_COST = 2
_UPDATE_PASS_COST = 3


@dataclass(frozen=True)
class MethodNeeds(Needs):
    """The needs of all parts together, with nothing left open."""

    higher_order: bool = False


@dataclass(frozen=True)
class Method:
    """A training method: one adversary, one objective and any number of add-ons."""

    adversary: Adversary[Any]
    objective: Objective[Any]
    addons: list[Addon[Any]]
    needs: MethodNeeds

    @classmethod
    def build(
        cls, spec: str, settings: Mapping[str, Mapping[str, Any]], threat: Threat, registry: PartRegistry = PARTS
    ) -> Method:
        """Return the method that `spec` names. Its parts are not set up yet.

        Args:
            spec: Names of parts, joined by "+".
            settings: Each part's settings, by the part's name.
            threat: The run's threat, from which some defaults follow.
            registry: The parts that may be named.
        """
        parts: list[Any] = []
        for name in part_names(spec, registry):
            part_type = part_under(threat, registry[name])
            defaults = parts[0].defaults_of_others.get(name, {}) if parts else {}  # the adversary comes first
            part_settings = part_type.settings_type.parse({**defaults, **settings.get(name, {})}, f"{name}.")
            parts.append(part_type(part_settings.completed(threat)))

        adversary, objective, *addons = parts
        for part in parts:
            if part.needs.adversarial_images and not adversary.attacks:
                raise ToughenError(
                    f"{part.name} compares clean and adversarial images, but {adversary.name} makes none; "
                    f"use pgd+{part.name}."
                )
        return cls(adversary, objective, addons, _combined_needs(parts))

    @property
    def parts(self) -> list[Part[Any]]:
        """Return every part, in the order in which their hooks run."""
        return [self.adversary, self.objective, *self.addons]

    @property
    def own_parts(self) -> list[type[Part[Any]]]:
        """Return the classes of the parts that are not built in."""
        return [type(part) for part in self.parts if not _is_built_in(part)]

    @property
    def forward_passes(self) -> int:
        """Return roughly the most that an epoch spends on one image, in forward passes."""
        passes_per_loss = 2 if self.needs.clean_gradient else 1
        losses = 1 + sum(part.extra_passes for part in self.parts)
        attack_cost = _ATTACK_STEP_COST * self.adversary.gradient_steps
        learning_cost = _UPDATE_PASS_COST * passes_per_loss * losses
        return (attack_cost + learning_cost) * self.adversary.replays * self.needs.views


def _is_built_in(part: Part[Any]) -> bool:
    return type(part) in (*PARTS.values(), *EVERYDAY_PGD.values())


def _needs_higher_order(part: Part[Any]) -> bool:
    # A user's subclass inherits a built-in part's needs, but may take any derivative unless it says otherwise.
    if part.needs.higher_order is None:
        return not _is_built_in(part)
    return part.needs.higher_order


def _shared_layer(needs: Sequence[Needs]) -> str:
    """Return the one feature layer of a method, or "" if it needs none. A named layer wins over the default."""
    layers = {need.features for need in needs if need.features}
    named = sorted(layers - {LAST_FEATURES})
    if len(named) > 1:
        raise ToughenError(
            f"The parts of a method share their features, but name {' and '.join(named)}; name one layer."
        )
    if named:
        return named[0]
    return LAST_FEATURES if layers else ""


def _combined_needs(parts: Sequence[Part[Any]]) -> MethodNeeds:
    needs = [part.needs for part in parts]
    return MethodNeeds(
        adversarial_images=any(need.adversarial_images for need in needs),
        clean_gradient=any(need.clean_gradient for need in needs),
        clean_statistics=any(need.clean_statistics for need in needs),
        joined=any(need.joined for need in needs),
        validation=any(need.validation for need in needs),
        views=max(need.views for need in needs),
        features=_shared_layer(needs),
        higher_order=any(_needs_higher_order(part) for part in parts),
    )
