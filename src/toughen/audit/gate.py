"""The conditions that a result must meet, as in a CI job."""

from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Self

from toughen.attacks import Attack
from toughen.audit.baseline import Baseline, BaselineSource
from toughen.evaluation import Evaluator, GateCheck, GateResult, Result, voids_figures
from toughen.threats import Threat
from toughen.utils.errors import ToughenError


@dataclass(frozen=True)
class Gate:
    """The least accuracies, as fractions, and an earlier result. Each may be absent."""

    min_robust: float | None
    min_clean: float | None
    baseline: Baseline | None

    @classmethod
    def parse(
        cls, min_robust: float | str | None, min_clean: float | str | None, baseline: BaselineSource | None
    ) -> Self | None:
        """Return the gate that a caller's arguments ask for, or None if they ask for none."""
        if min_robust is None and min_clean is None and baseline is None:
            return None
        return cls(
            None if min_robust is None else _parse_accuracy(min_robust, "--min-robust"),
            None if min_clean is None else _parse_accuracy(min_clean, "--min-clean"),
            None if baseline is None else Baseline.of(baseline),
        )

    def require_fit(self, evaluator: Evaluator, attacks: Sequence[Attack], threat: Threat) -> None:
        """Refuse an evaluation that the gate could not judge, before any time goes into it."""
        if self.baseline is not None:
            self.baseline.require_same_test(evaluator, attacks, threat)

    def judge(self, result: Result) -> GateResult:
        """Check each condition. A figure that says nothing of the model fails, however high it is."""
        checks = [GateCheck(passed=False, reason=str(one)) for one in result.warnings if voids_figures(one)]
        if self.min_robust is not None:
            checks.append(_check_least("Robust accuracy", result.robust_accuracy, self.min_robust))
        if self.min_clean is not None:
            checks.append(_check_least("Clean accuracy", result.clean_accuracy, self.min_clean))
        if self.baseline is not None:
            checks += self.baseline.compare(result)
        return GateResult(checks=checks)


def _parse_accuracy(value: float | str, option: str) -> float:
    """Return the fraction for 0.4 or "40%". A bare 40 is refused, since a bare 1 could then mean two things."""
    text = str(value).strip()
    try:
        number = Decimal(text.removesuffix("%"))  # so that 57.3% is exactly 573 of 1,000 images
        share = number / 100 if text.endswith("%") else number
        if 0 <= share <= 1:
            return float(share)
        if 1 < number <= 100:
            raise ToughenError(f"{option} {text} is above 1; write {number / 100} or {text}%.")
    except ArithmeticError:  # also from comparing NaN
        pass
    raise ToughenError(f"{option} {text} is no accuracy; write a fraction such as 0.4, or 40%.")


def _check_least(what: str, accuracy: float, least: float) -> GateCheck:
    passed = accuracy >= least
    judgement = "reaches" if passed else "is below"
    return GateCheck(passed=passed, reason=f"{what}, {accuracy:.2%}, {judgement} the minimum of {100 * least:g}%.")
