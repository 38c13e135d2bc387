"""Every figure by name, and what it is drawn from."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from toughen.analysis import ANALYSES, CenterDistance, CrossOver, Embedding, Examples, RadiusCurve, RiskBound
from toughen.audit import Advisor
from toughen.evaluation import Result
from toughen.reports.charts.accuracy import bound_chart, center_distance_chart, class_chart, radius_chart
from toughen.reports.charts.base import Chart
from toughen.reports.charts.features import cross_over_chart, embedding_chart, gallery_chart
from toughen.reports.charts.tables import bars_chart, lines_chart, radar_chart
from toughen.reports.charts.training import Log, backward_passes_chart, discriminator_chart, training_chart
from toughen.reports.measured import Measured
from toughen.reports.measurement import SCORE, Measurement


@dataclass(frozen=True)
class RunFigure:
    """A chart of several runs. `draw` takes a value of `data_type` for each run's name."""

    draw: Callable[[Mapping[str, Any]], Chart]
    data_type: type

    @property
    def kinds(self) -> tuple[str, ...]:
        """The kinds of measurement that it is drawn from. A chart of the runs' logs has none."""
        if self.data_type is Result:
            return (SCORE,)
        return tuple(name for name, kind in ANALYSES.items() if kind.result_type is self.data_type)


RUN_FIGURES = {  # in the order of the report
    "radius": RunFigure(radius_chart, RadiusCurve),
    "classes": RunFigure(class_chart, Result),
    "gallery": RunFigure(gallery_chart, Examples),
    "tsne": RunFigure(embedding_chart, Embedding),
    "ccd": RunFigure(center_distance_chart, CenterDistance),
    "cross-over": RunFigure(cross_over_chart, CrossOver),
    "bound": RunFigure(bound_chart, RiskBound),
    "backward-passes": RunFigure(backward_passes_chart, Log),
    "training": RunFigure(training_chart, Log),
    "discriminator": RunFigure(discriminator_chart, Log),
}
FIGURE_KINDS = tuple(kind for figure in RUN_FIGURES.values() for kind in figure.kinds if kind != SCORE)
TABLE_FIGURES = {"radar": radar_chart, "bars": bars_chart, "lines": lines_chart}


@dataclass
class Entry:
    """A model under a name, with the score that it is judged by.

    Attributes:
        chosen: The measurements that a report has fitted to its time, or added for its opening, by kind.
        advisor: Knows how a command would name the model and its test.
    """

    name: str
    run: Measured
    headline: Measurement
    other_seeds: list[Measured] = field(default_factory=list)
    chosen: dict[str, Measurement] = field(default_factory=dict)
    advisor: Advisor = field(default_factory=Advisor)

    def measurement(self, kind: str) -> Measurement:
        """Return the measurement of that kind under the headline's threat."""
        if kind == SCORE:
            return self.headline
        return self.chosen.get(kind) or replace(self.headline, kind=kind, attacks="", images=None)


def run_chart(name: str, entries: Sequence[Entry]) -> Chart | None:
    """Return a figure from what the runs have kept, if anything. They share their test images and threat."""
    figure = RUN_FIGURES[name]
    charts = []
    if figure.data_type is Log:
        logs = {entry.name: Log(entry.run.history, entry.run.best_epoch) for entry in entries}
        charts.append(figure.draw(logs))
    for kind in figure.kinds:
        results = {entry.name: entry.run.kept(entry.measurement(kind)) for entry in entries}
        if any(results.values()):
            charts.append(figure.draw(results))
    panels = [panel for chart in charts for panel in chart.panels]
    return replace(charts[0], panels=panels) if panels else None
