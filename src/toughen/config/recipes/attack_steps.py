"""A built-in recipe's attack step is a share of its radius, so it follows another radius or adversary."""

from collections.abc import Mapping
from typing import Any

from toughen.methods import PartRegistry, part_names
from toughen.threats import EVERYDAY
from toughen.utils.settings import parse_number


def adapted_step(
    recipe: Mapping[str, Any], changes: Mapping[str, Any], registry: PartRegistry
) -> dict[str, float | None]:
    """Return the setting of the adversary's step, if the user's changes call for another than the recipe's.

    It is None under a threat that is no norm, which has no step to set.

    Args:
        recipe: The settings of the built-in recipes alone.
        changes: All that the user has set on top of those. A step of theirs stays as it is.
        registry: The parts, with the user's own.
    """
    settings = {**recipe, **changes}
    adversary = _adversary(settings, registry)
    key = f"{adversary}.step"
    if key in changes or "eps" not in recipe:
        return {}
    if settings.get("norm") in EVERYDAY:
        return {key: None}
    radius = parse_number(settings["eps"])
    scale = radius / parse_number(recipe["eps"])
    if key in recipe:
        return {} if scale == 1 else {key: scale * parse_number(recipe[key])}

    recipes_key = f"{_adversary(recipe, registry)}.step"
    fields = registry[adversary].settings_type.model_fields
    if recipes_key not in recipe or not {"step", "steps"} <= fields.keys():
        return {}
    step = scale * parse_number(recipe[recipes_key])
    steps = settings.get(f"{adversary}.steps", fields["steps"].default)
    # One step has a size of its own in each method, and several must be able to cross the radius.
    if not isinstance(steps, int) or steps == 1 or steps * step < radius:
        return {}
    return {key: step}


def _adversary(settings: Mapping[str, Any], registry: PartRegistry) -> str:
    return part_names(str(settings.get("method", "pgd")), registry)[0]
