"""What a table's columns can show, and where each figure comes from."""

from collections.abc import Callable
from statistics import mean, median
from typing import Annotated, Any, NamedTuple, Self

from pydantic import AfterValidator, model_validator

from toughen.attacks import ATTACKS
from toughen.reports.measuring import Measured, Question, attack_names
from toughen.threats import Threat, norm_name
from toughen.utils.errors import ToughenError, unknown
from toughen.utils.settings import NonNegative, Settings


class Measure(NamedTuple):
    title: str
    kind: str | None  # of the question that answers it; without one, the run's own log does
    read: Callable[[Any], float]
    decimals: int = 2


def _logged(key: str, summary: Callable[[list[float]], float]) -> Callable[[Measured], float]:
    return lambda run: summary([line[key] for line in run.history])


MEASURES = {
    "clean": Measure("Clean", "score", lambda score: 100 * score.clean_accuracy),
    "ccd": Measure("CCD, clean", "ccd", lambda record: record.mean, 3),
    "ccd-adversarial": Measure("CCD, PGD-20", "ccd-adversarial", lambda record: record.mean, 3),
    "mixture-clean": Measure("Mixture, clean", "cross-over", lambda record: record.mixture["clean"], 3),
    "mixture-friendly": Measure("Mixture, friendly", "cross-over", lambda record: record.mixture["friendly"], 3),
    "mixture-pgd": Measure("Mixture, PGD-20", "cross-over", lambda record: record.mixture["pgd"], 3),
    "risk": Measure("Adversarial risk", "bound", lambda record: record.risk, 3),
    "bound": Measure("Its bound", "bound", lambda record: record.bound, 3),
    "backward-passes": Measure("Backward passes", None, _logged("backward_passes", mean)),
    "seconds": Measure("Training seconds", None, _logged("seconds", sum), 1),
    "epoch-seconds": Measure("Seconds an epoch", None, _logged("seconds", median)),
    "epochs": Measure("Epochs", None, lambda run: len(run.history), 1),
    "best-epoch": Measure("Chosen epoch", None, lambda run: run.facts.best_epoch, 1),
}
_ROBUST = Measure("", "score", lambda score: 100 * score.robust_accuracy)


def _checked_name(name: str) -> str:
    if (measure := name.strip().lower().replace("_", "-").replace(" ", "-")) in MEASURES:
        return measure
    if not name.strip().lower().startswith(tuple(ATTACKS)):
        raise unknown("column", name, [*MEASURES, "cascade", "autoattack", "pgd-20", "cw-20", "fgsm"])
    return attack_names(name)


class ThreatChoice(Settings):
    """What is left out is each run's own."""

    norm: Annotated[str, AfterValidator(norm_name)] | None = None
    eps: NonNegative | None = None

    @model_validator(mode="after")
    def _is_a_threat(self) -> Self:
        if self.norm and self.eps is None:
            raise ToughenError("a norm needs its radius, so add eps")
        if self.norm and self.eps is not None:
            Threat(self.norm, self.eps)
        return self


class Column(ThreatChoice):
    show: str  # a measure, or attacks joined by commas
    title: str | None = None
    transfer: bool = False  # the attack is crafted on the table's source
    published: str | None = None  # the name of its published figures, if not `show`

    @classmethod
    def read(cls, written: Any) -> Column:
        column = cls.parse(written if isinstance(written, dict) else {"show": written}, "columns.")
        column = column.model_copy(update={"show": _checked_name(column.show)})
        if column.transfer and not column.is_attack:
            raise ToughenError(f"The column {column.show} is not an attack, so it cannot transfer; drop that key.")
        return column

    @property
    def is_attack(self) -> bool:
        return self.show not in MEASURES

    @property
    def measure(self) -> Measure:
        return MEASURES.get(self.show, _ROBUST)

    @property
    def heading(self) -> str:
        threat = f" at {Threat(self.norm, self.eps or 0)}" if self.norm else f" at {self.eps:g}" if self.eps else ""
        return self.title or (self.measure.title or self.show) + threat + ", transferred" * self.transfer

    @property
    def published_as(self) -> str | None:
        """A figure under another threat is not the published one, unless the column says so."""
        return self.published or (self.show if self.eps is None and not self.transfer else None)

    def question(self, usual: ThreatChoice, source: str | None) -> Question | None:
        if self.measure.kind is None:
            return None
        norm, eps = (usual.norm, usual.eps) if self.eps is None else (self.norm or usual.norm, self.eps)
        attacks = self.show if self.is_attack else ""
        return Question(self.measure.kind, attacks, norm, eps, source if self.transfer else None)
