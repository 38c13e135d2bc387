"""Tell a label that is missing from a class with an odd name."""

import math
import re
from collections.abc import Collection, Iterable
from typing import Any

from toughen.utils.errors import ToughenError

# What R, pandas, databases and spreadsheets write for no value. "none" in lower case is a common real class.
_NO_VALUE = re.compile(
    r"(?i:n[/.]?a\.?|<na>|-?nan|nat|null|nil|undefined|#(?:n/?a|nv|[a-z/0]+[!?]))|None|\\N|--+|\?\?+"
)
_NO_VALUE_MARKS = ("?", "-", ".", "\N{EN DASH}", "\N{EM DASH}")
_NO_VALUE_NUMBER = re.compile(r"-(1|100|9+)(\.0+)?")
_NEGATIVE_NUMBER = re.compile(r"-\d+(\.\d+)?")


def label_text(label: Any) -> str:
    """Return a label as a CSV file would have it."""
    if label is None:
        return ""
    if isinstance(label, float) and math.isfinite(label) and label.is_integer():
        return str(int(label))
    return str(label).strip()


def missing_labels(labels: Iterable[Any], known_classes: Collection[str] = ()) -> set[str]:
    """Return the `label_text` of those of a source's labels that may stand for no label.

    Args:
        labels: The labels of all splits.
        known_classes: Names that are classes whatever they look like.
    """
    texts = {label_text(label) for label in set(labels)}
    missing = {text for text in texts if not text or _NO_VALUE.fullmatch(text)}

    are_characters = sum(len(text) == 1 and not text.isdecimal() for text in texts) > max(3, len(texts) / 2)
    if not are_characters:
        missing.update(texts.intersection(_NO_VALUE_MARKS))

    numbers = {text for text in texts if _NO_VALUE_NUMBER.fullmatch(text)}
    are_signs = {text.removeprefix("+").removesuffix(".0") for text in texts - missing} == {"-1", "1"}
    has_other_negatives = any(_NEGATIVE_NUMBER.fullmatch(text) for text in texts - numbers)
    if not are_signs and not has_other_negatives:
        missing.update(numbers)
    return missing.difference(known_classes)


def missing_label_error(where: str, label: Any) -> ToughenError:
    """Return the error for a missing label. `where` is a line or a row, and starts the sentence."""
    text = label_text(label)
    if not text:
        return ToughenError(f"{where} has no label; label it or remove it.")
    return ToughenError(
        f"{where} has the label {text!r}, which usually means no label; label it or remove it, "
        "or if that is a class, give the class another name or number."
    )
