"""Choose the chart for whatever a user passes to `toughen.plot`."""

from collections.abc import Mapping

from toughen.evaluation import Result
from toughen.reports.charts.base import Chart
from toughen.reports.charts.training import Log
from toughen.reports.figures import RUN_FIGURES, TABLE_FIGURES
from toughen.reports.measurement import MeasurementResult
from toughen.tables import Table
from toughen.training import Run
from toughen.utils.errors import ToughenError, unknown

type Plottable = MeasurementResult | Run | Table | Mapping[str, MeasurementResult | Run]


def chart_of(data: Plottable, figure: str | None = None) -> Chart:
    """Return the chart called `figure` of the data, or else its usual one."""
    if isinstance(data, Table):
        return _table_chart(data, figure or "bars")
    named = data if isinstance(data, Mapping) else {"model": data}
    values: dict[str, MeasurementResult | Log] = {}
    for name, value in named.items():
        values[str(name)] = Log(value.history, value.best_epoch) if isinstance(value, Run) else value

    types = {type(value) for value in values.values()}
    fitting = [name for name, candidate in RUN_FIGURES.items() if types == {candidate.data_type}]
    if not fitting:
        raise ToughenError("There is nothing of one kind to plot; pass runs, or results of one analysis.")
    if figure is None:
        figure = "training" if types == {Log} else fitting[0]
    if figure not in fitting:
        raise unknown("figure of this data", figure, fitting)
    if len({_conditions(value) for value in values.values() if not isinstance(value, Log)}) > 1:
        raise ToughenError("These results differ in threat or data; analyze each model alike, or plot it alone.")
    return _not_empty(RUN_FIGURES[figure].draw(values), figure)


def _table_chart(table: Table, figure: str) -> Chart:
    if figure not in TABLE_FIGURES:
        raise unknown("figure of a table", figure, TABLE_FIGURES)
    if len(table.alike()) > 1:
        raise ToughenError("The table's rows differ in data or threat; plot each of table.alike().")
    return _not_empty(TABLE_FIGURES[figure](table), figure)


def _not_empty(chart: Chart, figure: str) -> Chart:
    if not chart.panels:
        raise ToughenError(f"The data holds nothing for the figure {figure}; choose another.")
    return chart


def _conditions(result: MeasurementResult) -> tuple[object, ...]:
    """Return what results must share to stand in one chart."""
    if isinstance(result, Result):
        return result.threat, *((name, figures.n) for name, figures in result.per_class.items())
    return result.threat, result.n, getattr(result, "adversarial", None), *getattr(result, "classes", ())
