"""What a table's columns can show, and where each figure comes from."""

from collections.abc import Callable
from functools import partial
from statistics import mean, median
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import AfterValidator, BeforeValidator, model_validator

from toughen.analysis import ANALYSES
from toughen.attacks import ATTACKS
from toughen.reports import SCORE, MeasuredRun, Measurement, attack_names
from toughen.threats import Threat, ThreatChoice, norm_name
from toughen.utils.errors import ToughenError, unknown
from toughen.utils.plugins import names_a_file
from toughen.utils.settings import NonNegative, Settings


class Metric(NamedTuple):
    """A figure that a column can show."""

    title: str
    kind: str | None  # of the measurement whose result `read` takes; without one, it takes the `MeasuredRun`
    read: Callable[[Any], float]
    decimals: int = 2
    ranked: bool = True  # one of its figures can be called the best


def _over_epochs(summary: Callable[[list[float]], float], key: str, run: MeasuredRun) -> float:
    return summary([epoch[key] for epoch in run.history])


def _analysis_metrics() -> dict[str, Metric]:
    metrics = {}
    for kind, analysis in ANALYSES.items():
        for name, column in analysis.columns.items():
            metrics[name] = Metric(column.title, kind, column.read, column.decimals)
    return metrics


METRICS = {
    "clean": Metric("Clean", SCORE, lambda result: 100 * result.clean_accuracy),
    **_analysis_metrics(),
    "backward-passes": Metric("Backward passes", None, partial(_over_epochs, mean, "backward_passes")),
    "seconds": Metric("Training seconds", None, partial(_over_epochs, sum, "seconds"), decimals=1),
    "epoch-seconds": Metric("Seconds an epoch", None, partial(_over_epochs, median, "seconds")),
    "epochs": Metric("Epochs", None, lambda run: len(run.history), decimals=1, ranked=False),
    "best-epoch": Metric("Chosen epoch", None, lambda run: run.metadata.best_epoch, decimals=1, ranked=False),
}
_ROBUST_ACCURACY = Metric("", SCORE, lambda result: 100 * result.robust_accuracy)


class ThreatSettings(Settings):
    """The keys `norm` and `eps` of a study's file. What is left out is each run's own."""

    norm: Annotated[str, AfterValidator(norm_name)] | None = None
    eps: NonNegative | None = None

    @model_validator(mode="after")
    def _require_valid_threat(self) -> Self:
        if self.norm is not None:
            if self.eps is None:
                raise ToughenError("a norm needs its radius, so add eps")
            Threat(self.norm, self.eps)  # refuses a radius such as 8
        return self

    @property
    def threat(self) -> ThreatChoice:
        """Both keys as one value."""
        return ThreatChoice(self.norm, self.eps)


def _plain(word: Any) -> Any:
    return word.strip().lower() if isinstance(word, str) else word


class Column(ThreatSettings):
    """One entry of `columns`."""

    show: str  # a name in `METRICS`, or attacks joined by commas
    title: str | None = None
    transfer: bool = False  # the attack is crafted on the table's source
    checkpoint: Annotated[Literal["best", "last", "gap"] | None, BeforeValidator(_plain)] = None
    published: str | None = None  # the name of its published figures, if not `show`

    @classmethod
    def read(cls, written: Any) -> Column:
        """Return the column that is written as a name or as a table."""
        column = cls.parse(written if isinstance(written, dict) else {"show": written}, "columns.")
        column = column.model_copy(update={"show": _checked_name(column.show)})
        if column.transfer and not column.is_attack:
            raise ToughenError(f"The column {column.show} is not an attack, so it cannot transfer; drop that key.")
        if column.checkpoint and column.metric.kind is None:
            raise ToughenError(f"The column {column.show} is about the whole run; drop its checkpoint.")
        if column.is_gap and not column.is_accuracy:
            raise ToughenError(f'The column {column.show} is no accuracy, so has no gap; choose "best" or "last".')
        return column

    @property
    def is_gap(self) -> bool:
        """Whether it shows the best checkpoint's accuracy minus the last one's."""
        return self.checkpoint == "gap"

    @property
    def is_attack(self) -> bool:
        """Whether it shows the accuracy under attacks."""
        return self.show not in METRICS

    @property
    def is_accuracy(self) -> bool:
        """Whether it shows an accuracy, clean or under attack."""
        return self.metric.kind == SCORE

    @property
    def uses_tables_threat(self) -> bool:
        """Whether it is measured under a threat that its heading does not state."""
        return self.eps is None and self.metric.kind is not None and self.show != "clean"

    @property
    def metric(self) -> Metric:
        """The figure that it shows."""
        return METRICS.get(self.show, _ROBUST_ACCURACY)

    @property
    def heading(self) -> str:
        """Its title, or else what it shows and under which threat."""
        if self.title:
            return self.title
        heading = self.metric.title or self.show
        if self.eps is not None:
            heading += f" at {Threat(self.norm, self.eps)}" if self.norm else f" at {self.eps:g}"
        if self.transfer:
            heading += ", transferred"
        if self.checkpoint:
            heading += ", best - last" if self.is_gap else f", {self.checkpoint}"
        return heading

    @property
    def published_as(self) -> str | None:
        """The name of the published figure to show beside it. For another threat or checkpoint, state it."""
        if self.published:
            return self.published
        is_plain = self.eps is None and not self.transfer and self.checkpoint in (None, "best")
        return self.show if is_plain else None

    def measurement(self, tables_threat: ThreatChoice, source: str | None) -> Measurement | None:
        """Return what it needs measured, or None if it is read from the run's log.

        Args:
            tables_threat: The threat of all columns that state none.
            source: The name of the run that transfer attacks are crafted on.
        """
        if self.metric.kind is None:
            return None
        return Measurement(
            kind=self.metric.kind,
            attacks=self.show if self.is_attack else "",
            threat=ThreatChoice.combine([tables_threat, self.threat]),
            source=source if self.transfer else None,
        )


def _checked_name(written: str) -> str:
    name = written.strip().lower()
    metric = name.replace("_", "-").replace(" ", "-")
    if metric in METRICS:
        return metric
    if not (name.startswith(tuple(ATTACKS)) or names_a_file(name)):
        raise unknown("column", written, [*METRICS, "cascade", "autoattack", "pgd-20", "cw-20", "fgsm"])
    return attack_names(written)
