"""The attacks by name. To add one, write its function in a file of its own and list it here."""

import re
from collections.abc import Sequence
from functools import partial

from toughen.attacks.apgd import apgd_ce, apgd_targeted
from toughen.attacks.autoattack import autoattack
from toughen.attacks.carlini import carlini_l2, carlini_linf
from toughen.attacks.cascade import cascade
from toughen.attacks.definition import Attack, AttackDefinition
from toughen.attacks.fab import fab_targeted
from toughen.attacks.pgd import fgsm, margin_pgd, pgd
from toughen.attacks.square import square
from toughen.attacks.transfer import momentum_attack
from toughen.threats import ApgdRules, CascadeRules, FabRules, SquareRules
from toughen.utils.errors import ToughenError, unknown

TARGET_RULES = ("random", "least-likely")

ATTACKS = {
    "cascade": AttackDefinition(
        cascade,
        "the default: as strong as AutoAttack, in a fraction of its time",
        needs=(CascadeRules, ApgdRules, SquareRules),
        takes_target=False,
        is_thorough=True,
    ),
    "autoattack": AttackDefinition(
        autoattack,
        "the standard apgd-ce, apgd-t, fab-t and square",
        needs=(ApgdRules, FabRules, SquareRules),
        takes_target=False,
        is_thorough=True,
    ),
    "fgsm": AttackDefinition(fgsm, "one gradient step of the whole radius"),
    "pgd": AttackDefinition(pgd, "projected gradient ascent on the cross-entropy"),
    "cw": AttackDefinition(margin_pgd, "the same on Carlini and Wagner's margin"),
    "cw-inf": AttackDefinition(
        partial(margin_pgd, steps=100), "cw-100 under l-inf, as the FAAT paper names it", only_norm="linf"
    ),
    "cw-l2": AttackDefinition(carlini_l2, "Carlini and Wagner's least l2 perturbation", only_norm="l2"),
    "cw-min-inf": AttackDefinition(carlini_linf, "Carlini and Wagner's least l-inf perturbation", only_norm="linf"),
    "apgd-ce": AttackDefinition(apgd_ce, "Auto-PGD on the cross-entropy", needs=(ApgdRules,)),
    "apgd-t": AttackDefinition(
        apgd_targeted, "Auto-PGD towards each likely wrong class", needs=(ApgdRules,), takes_target=False
    ),
    "fab-t": AttackDefinition(
        fab_targeted, "FAB towards each likely wrong class", needs=(FabRules,), takes_target=False
    ),
    "square": AttackDefinition(square, "random search on the scores, without gradients", needs=(SquareRules,)),
    "mi": AttackDefinition(momentum_attack, "for transfer: with momentum"),
    "di": AttackDefinition(
        partial(momentum_attack, momentum=0.0, diversity=0.5), "for transfer: with diverse inputs"
    ),
    "vmi": AttackDefinition(
        partial(momentum_attack, neighbours=20), "for transfer: with momentum and variance tuning"
    ),
}


def parse_attack(spec: str) -> Attack:
    """Return the attack that `spec` names.

    Args:
        spec: NAME or NAME-STEPS, then any number of :OPTION=VALUE, as in "pgd-20:restarts=3".
    """
    without_spaces = "".join(str(spec).split())
    head, *assignments = without_spaces.split(":")
    head = head.lower()
    options = {}
    for assignment in assignments:
        key, _, value = assignment.partition("=")
        options[key.lower()] = value

    name, steps = _split_steps(head)
    definition = ATTACKS[name]
    if steps is not None:
        options["steps"] = steps
    target = options.pop("target", None)
    ila = options.pop("ila", None)
    if ila == "":
        ila = "auto"

    if options and not definition.options.model_fields:
        raise ToughenError(f"The attack {name} has no steps or options to set; write just {name}.")
    if target is not None and not target.isdecimal() and target not in TARGET_RULES:
        raise unknown("target", target, [*TARGET_RULES, "a class number"])
    return Attack(":".join([head, *assignments]), definition, definition.options.parse(options), target, ila)


def parse_attacks(specs: str | Sequence[str]) -> list[Attack]:
    """Return the attacks that `specs` names, each once.

    Args:
        specs: What `parse_attack` takes, as a list or joined by commas.
    """
    if isinstance(specs, str):
        specs = specs.split(",")
    attacks = {}
    for spec in specs:
        if str(spec).strip():
            attack = parse_attack(spec)
            attacks[attack.name] = attack
    if not attacks:
        raise ToughenError("No attack is named, so robustness cannot be measured; name one, such as cascade.")
    return list(attacks.values())


def _split_steps(text: str) -> tuple[str, str | None]:
    """Return the registered name in NAME or NAME-STEPS, and the steps if they are given."""
    if text in ATTACKS:
        return text, None
    match = re.fullmatch(r"(.+)-(\d+)", text)
    if match and match[1] in ATTACKS:
        return match[1], match[2]
    usual_spelling = {"pgd": "pgd-20", "cw": "cw-20"}
    raise unknown("attack", text, [usual_spelling.get(name, name) for name in ATTACKS])
