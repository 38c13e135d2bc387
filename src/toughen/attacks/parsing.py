"""From what a user writes or passes to attacks that are ready to run."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Annotated, Any

from pydantic import Field

from toughen.attacks.definition import Attack, AttackDefinition
from toughen.attacks.loss_option import parse_loss
from toughen.attacks.own_attack import AttackFunction, own_attack, require_attack_function
from toughen.attacks.own_code import OwnFunction, function_name
from toughen.attacks.registry import ATTACKS
from toughen.threats import Patch, Threat
from toughen.utils.errors import ToughenError, unknown
from toughen.utils.plugins import names_a_file
from toughen.utils.settings import Settings

type AttackSpec = str | AttackFunction | Attack
type AttackSpecs = AttackSpec | Sequence[AttackSpec]

TARGET_RULES = ("random", "least-likely")
_MOST_DRAWS = 10_000
_LOSS_IN_A_FILE = re.compile(r":\s*loss\s*=\s*([^=]+?\.py(?::\w+|\s*$))", re.IGNORECASE)


class _SharedOptions(Settings):
    """The options that every built-in attack takes."""

    target: str | None = None
    ila: str | None = None
    eot: Annotated[int, Field(ge=1, le=_MOST_DRAWS)] | None = None


def configure(name: str, **options: Any) -> Attack:
    """Return a built-in attack with options from Python, to pass wherever an attack's name can stand.

    Args:
        name: The attack, such as "pgd-20".
        **options: Any that can follow its name. `loss` may also be a function `loss(logits, y)`, which returns
            one number for each image and is maximised.
    """
    function = options.pop("loss") if callable(options.get("loss")) else None
    written = [f"{key}={value}" for key, value in options.items() if value is not None]
    return _parse_built_in(":".join([name, *written]), allow_code=True, loss_function=function)


def parse_attack(spec: AttackSpec, allow_code: bool = False) -> Attack:
    """Return the attack that `spec` is or names.

    Args:
        spec: NAME, NAME-STEPS or `file.py:name`, then any number of :OPTION=VALUE, as in "pgd-20:restarts=3".
            Or a function `f(model, x, y, threat)`.
        allow_code: Whether to run a file that `spec` names. Never set it for what a run or a recipe stores.
    """
    if isinstance(spec, Attack):
        return spec
    if callable(spec):
        own = OwnFunction.given(spec)
        # A result must not credit a built-in attack, or the clean image, with the function's work.
        is_taken = function_name(spec).lower() in (*ATTACKS, "clean")
        return _own_attack(replace(own, name=f"own_{own.name}") if is_taken else own)
    if not isinstance(spec, str):
        raise ToughenError(
            f"An attack cannot be a {type(spec).__name__}; pass a name, or a function f(model, x, y, threat)."
        )
    if names_a_file(_LOSS_IN_A_FILE.sub("", spec).strip()):
        return _own_attack(OwnFunction.named(spec.strip(), allow_code))
    return _parse_built_in(spec, allow_code)


def parse_attacks(specs: AttackSpecs, allow_code: bool = False) -> list[Attack]:
    """Return the attacks that `specs` holds, each once and under a name of its own.

    Args:
        specs: What `parse_attack` takes: one, a list, or names joined by commas.
        allow_code: As in `parse_attack`.
    """
    listed: list[Any] = [specs]
    if isinstance(specs, str):
        listed = list(specs.split(","))
    elif isinstance(specs, Iterable) and not callable(specs):
        listed = list(specs)

    attacks: dict[str, Attack] = {}
    for position, spec in enumerate(listed):
        is_blank = isinstance(spec, str) and not spec.strip()
        if is_blank or any(spec is earlier for earlier in listed[:position]):
            continue
        attack = parse_attack(spec, allow_code)
        if attack.name in attacks and attack.own_version != attacks[attack.name].own_version:  # two lambdas, say
            attack = replace(attack, name=f"{attack.name}#{position + 1}")
        attacks[attack.name] = attack
    if not attacks:
        raise ToughenError("No attack is named, so robustness cannot be measured; name one, such as cascade.")
    return list(attacks.values())


def quick_attack(threat: Threat, steps: int) -> str:
    """Return the name of PGD with so many steps, or of the cascade if the threat's search takes no gradients."""
    return f"pgd-{steps}" if threat.kind.uses_gradients else "cascade"


def _own_attack(own: OwnFunction) -> Attack:
    require_attack_function(own.function)
    run = partial(own_attack, own.function)
    definition = AttackDefinition(run, "your own", everyday={Patch: run}, takes_target=False)
    return Attack(own.name, definition, Settings(), own=own)


def _parse_built_in(spec: str, allow_code: bool, loss_function: Callable[..., Any] | None = None) -> Attack:
    loss_in_a_file = _LOSS_IN_A_FILE.search(spec)  # its path may hold spaces and colons
    without_spaces = "".join(_LOSS_IN_A_FILE.sub("", spec).split())
    head, *assignments = without_spaces.split(":")
    head = head.lower()
    options: dict[str, Any] = {}
    for assignment in assignments:
        key, _, value = assignment.partition("=")
        options[key.lower()] = value

    name, steps = _split_steps(head)
    if steps is not None:
        options["steps"] = steps
    own_loss = loss_function or (loss_in_a_file[1].strip() if loss_in_a_file else None)
    if own_loss is not None:
        options["loss"] = own_loss
    _require_known(name, options)

    loss = parse_loss(options.pop("loss"), allow_code) if "loss" in options else None
    if loss is not None and own_loss is not None:
        assignments.append(f"loss={loss.name}")
    shared = _SharedOptions.parse({key: options.pop(key) for key in _SharedOptions.model_fields if key in options})
    target = shared.target
    if target is not None and not target.isdecimal() and target not in TARGET_RULES:
        raise unknown("target", target, [*TARGET_RULES, "a class number"])
    ila = "auto" if shared.ila == "" else shared.ila
    definition = ATTACKS[name]
    full_name = ":".join([head, *assignments])
    return Attack(full_name, definition, definition.options.parse(options), target, ila, loss, shared.eot)


def _require_known(name: str, keys: Iterable[str]) -> None:
    """Raise a `ToughenError` if the attack of this name lacks one of these options."""
    definition = ATTACKS[name]
    known = [*definition.options.model_fields, *_SharedOptions.model_fields]
    if definition.takes_loss:
        known.append("loss")
    for key in keys:
        if key in known:
            continue
        if key == "loss":
            raise ToughenError(f"The attack {name} has a fixed loss; set it on pgd-N, apgd-ce, fgsm or mi instead.")
        if key == "steps":
            raise ToughenError(f"The attack {name} has no steps to set; write just {name}.")
        raise unknown("setting", key, known)


def _split_steps(text: str) -> tuple[str, str | None]:
    """Return the registered name in NAME or NAME-STEPS, and the steps if they are given."""
    if text in ATTACKS:
        return text, None
    match = re.fullmatch(r"(.+)-(\d+)", text)
    if match and match[1] in ATTACKS:
        return match[1], match[2]
    usual_spelling = {"pgd": "pgd-20", "cw": "cw-20"}
    raise unknown("attack", text, [usual_spelling.get(name, name) for name in ATTACKS])
