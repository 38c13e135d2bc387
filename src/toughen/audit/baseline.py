"""An earlier result, which a new one is compared with image by image."""

import json
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from statistics import fmean
from typing import Any, Self

from pydantic import TypeAdapter

from toughen.attacks import Attack
from toughen.data import rare_classes
from toughen.evaluation import (
    CLEAN,
    Evaluator,
    GateCheck,
    ImageResult,
    Preprocessing,
    Result,
    image_digests,
    paired_difference,
)
from toughen.threats import Threat
from toughen.utils.errors import ToughenError

type BaselineSource = Result | str | PathLike[str]

_MOST_BYTES = 1 << 30  # four million images
_WRITE_IT_AGAIN = "write it again with `toughen evaluate --json`"


@dataclass(frozen=True)
class Baseline:
    """A result with its images. `name` starts a sentence about it."""

    name: str
    result: Result
    images: Sequence[ImageResult]

    @classmethod
    def of(cls, source: BaselineSource) -> Self:
        """Take a result, or read the JSON file of one."""
        if isinstance(source, Result) and source.verdicts is not None:
            return cls("The baseline", source, source.per_image)
        if not isinstance(source, str | PathLike):
            raise ToughenError(
                "A baseline needs each image's verdict; pass a result of evaluate, or its JSON file."
            )
        name = f"The baseline {source}"
        stored = _read_json(Path(source).expanduser(), name)
        if not isinstance(stored, dict) or "robust_accuracy" not in stored:
            raise ToughenError(f"{name} is not the result of one evaluation; {_WRITE_IT_AGAIN}.")
        if "images" not in stored:
            raise ToughenError(f"{name} does not list its images, as toughen 0.1 did not; {_WRITE_IT_AGAIN}.")
        try:
            result = Result.model_validate(stored)
            images = TypeAdapter(list[ImageResult]).validate_python(stored["images"])
        except ValueError, TypeError, KeyError:
            raise ToughenError(f"{name} is damaged (an entry is missing or wrong); {_WRITE_IT_AGAIN}.") from None
        if not _adds_up(result, images):
            raise ToughenError(f"{name} is damaged (its images do not give its figures); {_WRITE_IT_AGAIN}.")
        return cls(name, result, images)

    def require_same_test(self, evaluator: Evaluator, attacks: Sequence[Attack], threat: Threat) -> None:
        """Refuse an evaluation that would differ from the baseline's in more than the model."""
        difference = (
            self._other_threat(threat)
            or self._other_attacks(attacks, is_transfer=evaluator.source is not None)
            or self._other_preprocessing(evaluator.preprocessing)
            or self._other_images(image_digests(evaluator.test), evaluator.images.labels.tolist())
        )
        if difference is not None:
            raise ToughenError(f"{self.name} {difference}, or write a new baseline.")

    def _other_threat(self, threat: Threat) -> str | None:
        if threat == self.result.threat:
            return None
        return f"is for {self.result.threat}, but this test is for {threat}; give the same --norm and --eps"

    def _other_attacks(self, attacks: Sequence[Attack], is_transfer: bool) -> str | None:
        if is_transfer != ("transfer-attack" in self.result.warning_codes):
            return "and this test differ in whether attacks are crafted on other models; give the same --source"
        names = [attack.name for attack in attacks]
        added = {"square"} if "no-gradient" in self.result.warning_codes else set()  # by the evaluator
        if set(names) | added == self.result.attacks.keys() | added:
            return None
        return f"was attacked by {','.join(self.result.attacks)}, not by {','.join(names)}; give the same --attacks"

    def _other_preprocessing(self, preprocessing: Preprocessing | None) -> str | None:
        # Normalisation follows the attack, and each run has its own, so it counts as part of the model.
        before, now = (one and one.sizing for one in (self.result.preprocessing, preprocessing))
        if before == now:
            return None
        return f"had other preprocessing ({before}) than this test ({now}); give the same size and crop"

    def _other_images(self, digests: Sequence[str], labels: Sequence[int]) -> str | None:
        before = Counter(image.digest for image in self.images)
        now = Counter(digests)
        if before != now:
            return (
                f"has other images ({before.total():,} there and {now.total():,} here, of which "
                f"{(before & now).total():,} are the same); give the same --data and --limit"
            )
        # Two models may spell a class differently, so only which images share one is compared.
        classes_before = _classes((image.digest, image.label) for image in self.images)
        if classes_before != _classes(zip(digests, labels, strict=True)):
            return "has the same images, but some in other classes; restore their labels"
        return None

    def compare(self, result: Result) -> list[GateCheck]:
        """Return whether each accuracy has fallen by more than chance would explain."""
        pairs = list(zip(_in_pairing_order(self.images), _in_pairing_order(result.per_image), strict=True))
        checks = [
            _check_change("Robust accuracy", [(old.robust, new.robust) for old, new in pairs]),
            _check_change("Clean accuracy", [(_is_right(old), _is_right(new)) for old, new in pairs]),
        ]
        rare = rare_classes({name: figures.n for name, figures in result.per_class.items()})
        if rare:  # small gains on a common class could hide the loss of these
            verdicts = [(old.robust, new.robust) for old, new in pairs if new.label in rare]
            checks.append(_check_change("Robust accuracy on the rare classes", verdicts))
        return checks


def _read_json(path: Path, name: str) -> Any:
    try:
        if path.stat().st_size > _MOST_BYTES:
            raise ToughenError(f"{name} is over 1 GB, which is larger than any result; check the path.")
        content = path.read_bytes()
    except OSError as error:
        raise ToughenError(f"{name} cannot be read ({error.strerror}); check the path.") from None
    if not content.strip():
        raise ToughenError(f"{name} is empty, as it is after `>` has pointed at it; {_WRITE_IT_AGAIN}.")
    try:
        return json.loads(content)  # from bytes, it also reads the UTF-16 that PowerShell writes
    except ValueError, RecursionError:
        raise ToughenError(f"{name} is damaged or is not JSON; {_WRITE_IT_AGAIN}.") from None


def _is_right(image: ImageResult) -> bool:
    return image.broken_by != CLEAN


def _adds_up(result: Result, images: Sequence[ImageResult]) -> bool:
    """Return whether the images give the result's count and accuracies."""
    if not images or len(images) != result.n:
        return False
    clean = sum(map(_is_right, images)) / result.n
    robust = sum(image.robust for image in images) / result.n
    return math.isclose(clean, result.clean_accuracy) and math.isclose(robust, result.robust_accuracy)


def _classes(labelled: Iterable[tuple[str, object]]) -> list[list[str]]:
    """Return the digests of each class, in an order that does not depend on the classes' names."""
    members: dict[object, list[str]] = {}
    for digest, label in labelled:
        members.setdefault(label, []).append(digest)
    return sorted(sorted(digests) for digests in members.values())


def _in_pairing_order(images: Sequence[ImageResult]) -> list[ImageResult]:
    return sorted(images, key=lambda image: (image.digest, image.label, image.position))


def _check_change(what: str, verdicts: Sequence[tuple[bool, bool]]) -> GateCheck:
    """Return a check that fails if the whole 95% interval of the paired difference is below zero."""
    before, now = zip(*verdicts, strict=True)
    difference = paired_difference(now, before)
    lost = verdicts.count((True, False))
    gained = verdicts.count((False, True))
    passed = difference.high >= 0
    judgement = "is not clearly below" if passed else "has fallen below"
    reason = (
        f"{what}, {fmean(now):.2%}, {judgement} the baseline's {fmean(before):.2%}: {lost:,} images lost and "
        f"{gained:,} gained (95% interval {100 * difference.low:+.1f} to {100 * difference.high:+.1f} points)."
    )
    return GateCheck(passed=passed, reason=reason)
