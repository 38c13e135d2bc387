"""Every figure by name, and what it is drawn from."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from toughen.analysis import CenterDistance, CrossOver, Embedding, Examples, RadiusCurve, Record, RiskBound, Score
from toughen.reports.charts.accuracy import bound_chart, center_distance_chart, class_chart, radius_chart
from toughen.reports.charts.base import Chart
from toughen.reports.charts.features import cross_over_chart, embedding_chart, gallery_chart
from toughen.reports.charts.tables import bars_chart, lines_chart, radar_chart
from toughen.reports.charts.training import Log, backward_passes_chart, discriminator_chart, training_chart
from toughen.reports.measuring import Measured, Question
from toughen.tables import Table
from toughen.training import Run
from toughen.utils.errors import ToughenError, unknown

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class RunFigure:
    draw: Callable[[Mapping[str, Any]], Chart]
    source: type
    kinds: tuple[str, ...] = ()  # of the questions that it is drawn from; without any, from the runs' logs


RUN_FIGURES = {  # in the order of the report
    "radius": RunFigure(radius_chart, RadiusCurve, ("radius",)),
    "classes": RunFigure(class_chart, Score, ("score",)),
    "gallery": RunFigure(gallery_chart, Examples, ("gallery",)),
    "tsne": RunFigure(embedding_chart, Embedding, ("tsne",)),
    "ccd": RunFigure(center_distance_chart, CenterDistance, ("ccd", "ccd-adversarial")),
    "cross-over": RunFigure(cross_over_chart, CrossOver, ("cross-over",)),
    "bound": RunFigure(bound_chart, RiskBound, ("bound",)),
    "backward-passes": RunFigure(backward_passes_chart, Log),
    "training": RunFigure(training_chart, Log),
    "discriminator": RunFigure(discriminator_chart, Log),
}
TABLE_FIGURES = {"radar": radar_chart, "bars": bars_chart, "lines": lines_chart}


@dataclass
class Entry:
    """A run under a name, with the attacks and the threat that it is judged by."""

    name: str
    run: Measured
    headline: Question
    other_seeds: list[Measured] = field(default_factory=list)

    def question(self, kind: str) -> Question:
        return replace(self.headline, kind=kind, attacks=self.headline.attacks if kind == "score" else "")


def run_chart(figure: str, entries: list[Entry]) -> Chart | None:
    """From what is kept, if anything is. The runs share their test images and threat."""
    kind = RUN_FIGURES[figure]
    sources: list[dict[str, Any]] = [
        {entry.name: entry.run.kept(entry.question(it)) for entry in entries} for it in kind.kinds
    ] or [{entry.name: Log(entry.run.history, entry.run.facts.best_epoch) for entry in entries}]
    charts = [kind.draw(source) for source in sources if any(source.values())]
    panels = [panel for chart in charts for panel in chart.panels]
    return replace(charts[0], panels=panels) if panels else None


def plot(data: Record | Run | Table | Mapping[str, Record | Run], figure: str | None = None) -> Figure:
    """Draw an analysis, a run's training or a study's table. A mapping from names draws several side by side.

    `figure` chooses "backward-passes" or "discriminator" for runs, and "radar" or "lines" for a table.
    """
    if isinstance(data, Table):
        if (figure := figure or "bars") not in TABLE_FIGURES:
            raise unknown("figure of a table", figure, TABLE_FIGURES)
        if len(data.alike()) > 1:
            raise ToughenError("The table's rows differ in data or threat; plot each of table.alike().")
        chart = TABLE_FIGURES[figure](data)
    else:
        given = data if isinstance(data, Mapping) else {"model": data}
        named = {
            str(key): Log(it.history, it.best_epoch) if isinstance(it, Run) else it for key, it in given.items()
        }
        fitting = [key for key, kind in RUN_FIGURES.items() if {*map(type, named.values())} == {kind.source}]
        if not fitting:
            raise ToughenError("There is nothing of one kind to plot; pass runs, or results of one analysis.")
        if (figure := figure or ("training" if "training" in fitting else fitting[0])) not in fitting:
            raise unknown("figure of this data", figure, fitting)
        if len({_conditions(it) for it in named.values() if isinstance(it, Record)}) > 1:
            raise ToughenError(
                "These results differ in threat or data; analyze each model alike, or plot it alone."
            )
        chart = RUN_FIGURES[figure].draw(named)
    if not chart.panels:
        raise ToughenError(f"The data holds nothing for the figure {figure}; choose another.")
    return chart.figure()


def _conditions(record: Record) -> str:
    classes = [getattr(it, "name", it) for it in getattr(record, "classes", ())]
    return repr([classes, *(getattr(record, key, None) for key in ("threat", "n", "images", "adversarial"))])
