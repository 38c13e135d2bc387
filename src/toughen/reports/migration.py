"""Read the scores that toughen 0.1 kept, which had a type of their own and warnings without codes."""

from collections.abc import Mapping
from typing import Any

from toughen.evaluation import AttackResult, ClassResult, Result, ResultWarning, has_learned

_CODES_BY_OPENING = {"The model is constant": "constant-model", "Clean accuracy is near chance": "near-chance"}
# That version left these two warnings to its page, so its files do not hold them.
_WEAK_ATTACKS = ResultWarning(
    "Neither cascade nor autoattack was run. They usually leave less, so this figure may be too high.",
    "weak-attacks",
)
_NEAR_CHANCE = ResultWarning("The model does no better than always naming the commonest class.", "near-chance")


def migrate_score(stored: Mapping[str, Any]) -> Result:
    """Return an old score as a `Result`. The attacks' seconds and passes were not kept, and read as 0."""
    return Result(
        n=stored["n"],
        threat=stored["threat"],
        clean_accuracy=stored["clean_accuracy"],
        robust_accuracy=stored["robust_accuracy"],
        attacks={name: AttackResult(robust_accuracy=share) for name, share in stored["attacks"].items()},
        per_class={row["name"]: ClassResult.model_validate(row) for row in stored["classes"]},
        warnings=_warnings(stored),
        seed=stored["seed"],
        seconds=stored["seconds"],
        path="unknown",
        versions=stored["versions"],
    )


def _warnings(stored: Mapping[str, Any]) -> list[ResultWarning]:
    warnings = [ResultWarning(message, _code_of(message)) for message in stored["warnings"]]
    commonest = max(row["n"] for row in stored["classes"]) / stored["n"]
    beats_commonest = stored["clean_accuracy"] > commonest + 0.02 * (1 - commonest)
    if len(stored["classes"]) > 1 and not beats_commonest and has_learned(warnings):
        warnings.append(_NEAR_CHANCE)
    if stored["attacks"] and stored["attacks"].keys().isdisjoint({"cascade", "autoattack"}):
        warnings.append(_WEAK_ATTACKS)
    return warnings


def _code_of(message: str) -> str:
    for opening, code in _CODES_BY_OPENING.items():
        if message.startswith(opening):
            return code
    return "unknown"
