"""What a result comes to, in words that need no knowledge of attacks."""

from enum import Enum

from toughen.evaluation import Result, has_learned, voids_figures

_VULNERABLE_SHARE = 1 / 3  # of the right answers, which is less than hardened models keep at the usual radii
_RESISTANT_SHARE = 0.8
_LEAST_IMAGES_TO_RESIST = 20
MISLOADED_CODES = frozenset({"class-order", "missing-normalisation"})
PARTIAL_ATTACK_CODES = frozenset({"weak-attacks", "targeted-attacks", "transfer-attack"})


class Verdict(Enum):
    """A label, the words that complete "The model ...", and whether that is good news."""

    USELESS = "Does not work", "does not tell these classes apart", "bad"
    INVALID = "Test not valid", "cannot be judged by this test", "unknown"
    VULNERABLE = "Vulnerable", "is vulnerable: an attacker can spoil most of its right answers", "bad"
    UNCONFIRMED = "Not confirmed", "has only faced a weak attack", "unknown"
    UNDECIDED = "Too few images", "was tested on too few images to call it resistant", "unknown"
    PARTLY_RESISTANT = "Partly resistant", "resists this attack on some images, but can still be fooled", "mixed"
    RESISTANT = "Mostly resistant", "resists this attack on most images that it gets right", "good"

    def __init__(self, label: str, predicate: str, tone: str) -> None:
        self.label = label
        self.predicate = predicate
        self.tone = tone

    @classmethod
    def of(cls, result: Result) -> Verdict:
        """Judge by the warnings, and then by the share of the right answers that withstand the attack."""
        if not MISLOADED_CODES.isdisjoint(result.warning_codes):
            return cls.INVALID
        if not has_learned(result.warnings):
            return cls.USELESS
        if any(map(voids_figures, result.warnings)):
            return cls.INVALID
        clean, robust = plain_accuracies(result)
        if clean == 0:  # there were too few images for a warning
            return cls.USELESS
        if is_vulnerable(result):
            return cls.VULNERABLE
        if not PARTIAL_ATTACK_CODES.isdisjoint(result.warning_codes):
            return cls.UNCONFIRMED
        if result.n < _LEAST_IMAGES_TO_RESIST:
            return cls.UNDECIDED
        return cls.RESISTANT if robust >= _RESISTANT_SHARE * clean else cls.PARTLY_RESISTANT

    @property
    def has_figures(self) -> bool:
        """Whether the accuracies say anything about the model's robustness."""
        return self not in (Verdict.USELESS, Verdict.INVALID)


def plain_accuracies(result: Result) -> tuple[float, float]:
    """Return the clean and the robust accuracy. If classes are far apart in size, each counts equally."""
    if result.has_uneven_classes:
        return result.balanced_clean_accuracy, result.balanced_robust_accuracy
    return result.clean_accuracy, result.robust_accuracy


def is_vulnerable(result: Result) -> bool:
    """Return whether the attack spoils most of the right answers."""
    clean, robust = plain_accuracies(result)
    return robust < _VULNERABLE_SHARE * clean


def plain_sentence(result: Result) -> str:
    """Return the result in words that need no knowledge of attacks."""
    if not has_learned(result.warnings):
        return "The model does not tell these classes apart, so its figures are no sign of robustness."
    verdict = Verdict.of(result)
    if verdict is Verdict.INVALID:
        return f"The model {verdict.predicate}, for the reason in the warning."
    subject = "With each class counted equally, the model" if result.has_uneven_classes else "The model"
    clean, robust = plain_accuracies(result)
    attacked = f"{robust:.1%} when an attacker may {result.threat.describe()}"
    if "hardening-failed" in result.warning_codes:
        return f"{subject} is right on {clean:.1%} of the images, but only on {attacked}, so its hardening failed."
    if verdict is Verdict.UNCONFIRMED:
        attacked = f"at most {attacked}"
    return f"{subject} is right on {clean:.1%} of the images, and on {attacked}."
