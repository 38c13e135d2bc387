"""What the name that an `Attacker` is given stands for: a training adversary, or an attack of evaluation."""

import re

from toughen.attacks import ATTACKS, Attack, AttackSpec, parse_attack
from toughen.methods import PARTS, Method, part_names
from toughen.threats import Threat
from toughen.utils.errors import ToughenError

_FGSM = "pgd-1:start=clean"
_PART = re.compile(r"(?P<name>[a-z]+)(?:-(?P<steps>\d+))?(?P<options>(?::[^:]+)*)")


def parse_attacker(spec: AttackSpec, threat: Threat) -> Method | Attack:
    """Return the adversary with its objective, or else the attack, that `spec` names.

    PGD and FGSM are both. They run as adversaries, which judge no image and so never wait for a GPU, unless
    they have an option that only the attack knows.

    Args:
        spec: Parts joined by "+", each as NAME or NAME-STEPS with any :OPTION=VALUE; or what `parse_attack` takes.
        threat: The threat to search.
    """
    settings = _settings_by_part(spec) if isinstance(spec, str) else None
    if settings is not None:
        try:
            return _build_method(settings, threat)
        except ToughenError:
            if len(settings) > 1 or not settings.keys() <= ATTACKS.keys():
                raise
    attack = parse_attack(spec, allow_code=True)
    attack.require_fit(threat)
    return attack


def _settings_by_part(spec: str) -> dict[str, dict[str, str]] | None:
    """Return the options of each part that `spec` names, or None if it names anything else."""
    settings = {}
    for item in "".join(spec.lower().split()).split("+"):
        match = _PART.fullmatch(_FGSM if item == "fgsm" else item)
        if match is None or match["name"] not in PARTS:
            return None
        assignments = [option.partition("=") for option in match["options"].split(":")[1:]]
        options = {key: value for key, _, value in assignments}
        if match["steps"]:
            options["steps"] = match["steps"]
        settings[match["name"]] = options
    return settings


def _build_method(settings: dict[str, dict[str, str]], threat: Threat) -> Method:
    spec = "+".join(settings)
    adversary, objective, *addons = part_names(spec)
    if addons:
        raise ToughenError(f"{addons[0]} changes the weights' update, not the attack; leave it out here.")
    if "steps" in settings.get(objective, {}):  # as in "trades-10"
        steps = settings[objective].pop("steps")
        settings.setdefault(adversary, {})["steps"] = steps
    method = Method.build(spec, settings, threat)
    if method.adversary.stored or method.adversary.replays > 1:
        raise ToughenError(f"{adversary} carries state from one update to the next, so it needs toughen.train.")
    return method
