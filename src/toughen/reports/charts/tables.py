"""A table's columns as pictures. The rows share their data and threat."""

import math
import textwrap
from collections import defaultdict
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from toughen.reports.charts.base import Chart, Panel, Style, short, style, styled
from toughen.tables import Row, Table
from toughen.utils.settings import parse_number

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_WORST_RADIUS = 0.25
_MOST_BARS = 40
_PUBLISHED: Style = {"marker": "^", "color": "#444444", "linestyle": ""}


def _caption(table: Table) -> str:
    return "Measured figures." + " Whiskers are the deviation over seeds." * any(it.seeds > 1 for it in table.rows)


def _panels(table: Table, draw: Any, height: float = 2.7) -> list[Panel]:
    titles = (short(heading.title) + " (%)" * heading.percent for heading in table.headings)
    return [Panel(title, partial(draw, column), height) for column, title in enumerate(titles)]


def radar_chart(table: Table) -> Chart:
    means = np.array([[value.mean for value in row.values] for row in table.rows])
    whole = np.isfinite(means).all(1)
    drawn = styled({row.name: it if ok else None for row, it, ok in zip(table.rows, means, whole, strict=True)})

    def draw(axes: Any) -> None:
        signs = np.array([-1 if heading.cost else 1 for heading in table.headings])
        worst, best = (signs * pick(signs * means[whole], 0) for pick in (np.min, np.max))
        angles = np.linspace(0, 2 * np.pi, len(signs), endpoint=False)
        for _, values, look in drawn:
            reach = np.divide(values - worst, best - worst, out=np.full(len(signs), 0.5), where=best != worst)
            radii = _WORST_RADIUS + (1 - _WORST_RADIUS) * reach
            axes.plot([*angles, angles[0]], [*radii, radii[0]], **look)
        labels = (
            f"{textwrap.fill(short(it.title, 24), 12)}\n{low:.3g} to {high:.3g}"
            for it, low, high in zip(table.headings, worst, best, strict=True)
        )
        axes.set_xticks(angles, list(labels), size=8)
        axes.set(theta_offset=np.pi / 2 + np.pi / len(signs) * (len(signs) % 2 == 0), theta_direction=-1)
        axes.set(ylim=(0, 1.05), yticks=[_WORST_RADIUS, 1], yticklabels=[])
        axes.tick_params(pad=16)
        axes.spines["polar"].set_visible(False)

    caption = (
        "Further out is better. Each axis runs from the worst figure here, on the inner ring, to the best, "
        "so a small difference can look large."
    )
    panels = [Panel("", draw, 3.3, polar=True)] if drawn else []
    return Chart("Accuracy, robustness and time", caption, panels, [(name, look) for name, _, look in drawn])


def bars_chart(whole: Table) -> Chart:
    table = replace(whole, rows=whole.rows[:_MOST_BARS])
    cut = f" These are the first {_MOST_BARS} rows." * (len(whole.rows) > _MOST_BARS)
    # Seconds from another machine would only squash the bars.
    beside = [heading.percent and table.has_published(column) for column, heading in enumerate(table.headings)]

    def draw(column: int, axes: Axes) -> None:
        values = [row.values[column] for row in table.rows]
        means = [value.mean if math.isfinite(value.mean) else 0 for value in values]
        colours = [style(index)["color"] for index in range(len(values))]
        deviations = np.nan_to_num([value.deviation for value in values])
        bars = axes.barh(range(len(values)), means, 0.55, xerr=deviations, color=colours, ecolor="#777777")
        texts = [f"{it.mean:.{table.headings[column].decimals}f}".replace("nan", "n/a") for it in values]
        axes.bar_label(bars, texts, padding=3, size=8)
        if beside[column]:
            published = [math.nan if it.published is None else it.published for it in values]
            axes.plot(published, np.arange(len(values)) + 0.33, **_PUBLISHED)
        axes.set_yticks(range(len(values)), [textwrap.fill(short(row.name, 44), 22) for row in table.rows])
        axes.margins(x=0.3)
        axes.locator_params("x", nbins=4)
        if table.headings[column].percent:
            axes.set(xticks=range(0, 101, 25), xlim=(0, 125))
        axes.invert_yaxis()
        axes.grid(False, axis="y")

    panels = _panels(table, draw, 0.9 + 0.36 * len(table.rows))
    return Chart("Each column", _caption(table) + cut, panels, [("published", _PUBLISHED)] * any(beside))


def _number(text: str) -> float | None:
    try:
        return float(parse_number(text))
    except ValueError:
        return None


def lines_chart(table: Table) -> Chart:
    """Along the first numeric key of the grid. A row outside the grid is a level line."""
    key = next((key for row in table.rows for key, it in row.point.items() if _number(it) is not None), "")
    series: dict[str, list[tuple[float | None, Row]]] = defaultdict(list)
    for row in table.rows:
        name = ", ".join([row.series, *(f"{other}={it}" for other, it in row.point.items() if other != key)])
        series[name].append((_number(row.point.get(key, "")), row))
    label = "the training radius" if key == "eps" else short(key)
    places = sorted({x for points in series.values() for x, _ in points if x is not None})

    def draw(column: int, axes: Axes) -> None:
        for _, points, look in styled(series):
            along = sorted(
                (x, row.values[column].mean, row.values[column].deviation) for x, row in points if x is not None
            )
            if not along:
                axes.axhline(points[0][1].values[column].mean, **look)
                continue
            x, means, deviations = zip(*along, strict=True)
            axes.errorbar(x, means, np.nan_to_num(deviations), elinewidth=0.8, **look)
        least = min((x for x in places if x > 0), default=0)
        if least and places[-1] > 20 * least:
            axes.set_xscale("symlog", linthresh=least, linscale=0.5)
            axes.xaxis.set_major_formatter("{x:g}")
        else:
            axes.locator_params("x", nbins=5)
        axes.set(xlabel=label.removeprefix("the "))

    legend = [(name, look) for name, _, look in styled(series)]
    return Chart(f"Against {label}", _caption(table), _panels(table, draw) if key else [], legend)
