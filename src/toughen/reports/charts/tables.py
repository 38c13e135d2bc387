"""A table's columns as pictures. The rows share their data and threat."""

import math
import textwrap
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from toughen.reports.charts.base import Chart, Panel
from toughen.reports.charts.styles import Style, as_series, line_legend, nth_style, shorten
from toughen.tables import Row, Table
from toughen.utils.settings import parse_number

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_INNER_RING = 0.25
_MAX_BARS = 40
_PUBLISHED_STYLE: Style = {"marker": "^", "color": "#444444", "linestyle": ""}


def radar_chart(table: Table) -> Chart:
    """Return a radar chart with a spoke for each column. A row that lacks a figure is left out."""
    means_by_name = {}
    for row in table.rows:
        means = np.array([value.mean for value in row.values])
        means_by_name[row.name] = means if np.isfinite(means).all() else None
    rows = as_series(means_by_name)

    def draw(axes: Any) -> None:
        spokes = len(table.headings)
        is_cost = [heading.cost for heading in table.headings]
        lowest = np.min([row.data for row in rows], 0)
        highest = np.max([row.data for row in rows], 0)
        worst = np.where(is_cost, highest, lowest)
        best = np.where(is_cost, lowest, highest)
        angles = np.linspace(0, 2 * np.pi, spokes, endpoint=False)
        for row in rows:
            shares = np.divide(row.data - worst, best - worst, out=np.full(spokes, 0.5), where=best != worst)
            radii = _INNER_RING + (1 - _INNER_RING) * shares
            axes.plot([*angles, angles[0]], [*radii, radii[0]], **row.style)

        labels = []
        for heading, inner, outer in zip(table.headings, worst, best, strict=True):
            title = textwrap.fill(shorten(heading.title, 24), 12)
            labels.append(f"{title}\n{inner:.3g} to {outer:.3g}")
        axes.set_xticks(angles, labels, size=8)
        first_angle = np.pi / 2
        if spokes % 2 == 0:  # two spokes share the top
            first_angle += np.pi / spokes
        axes.set(theta_offset=first_angle, theta_direction=-1)
        axes.set(ylim=(0, 1.05), yticks=[_INNER_RING, 1], yticklabels=[])
        axes.tick_params(pad=16)
        axes.spines["polar"].set_visible(False)

    caption = (
        "Further out is better. Each axis runs from the worst figure here, on the inner ring, to the best, "
        "so a small difference can look large."
    )
    panels = [Panel("", draw, height=3.3, polar=True)] if rows else []
    return Chart("Accuracy, robustness and time", caption, panels, line_legend(rows))


def bars_chart(table: Table) -> Chart:
    """Return a chart with a panel for each column, and in it a bar for each row."""
    shown = replace(table, rows=table.rows[:_MAX_BARS])
    caption = _caption(shown)
    if len(table.rows) > _MAX_BARS:
        caption += f" These are the first {_MAX_BARS} rows."
    legend = []
    if any(_shows_published(shown, column) for column in range(len(shown.headings))):
        legend.append(("published", _PUBLISHED_STYLE))
    panels = _column_panels(shown, partial(_draw_bars, shown), height=0.9 + 0.36 * len(shown.rows))
    return Chart("Each column", caption, panels, legend)


def _shows_published(table: Table, column: int) -> bool:
    # Only accuracies: seconds from another machine would squash the bars.
    return table.headings[column].percent and table.has_published(column)


def _draw_bars(table: Table, column: int, axes: Axes) -> None:
    heading = table.headings[column]
    values = [row.values[column] for row in table.rows]
    positions = range(len(values))
    means = [value.mean if math.isfinite(value.mean) else 0 for value in values]
    deviations = np.nan_to_num([value.deviation for value in values])
    colours = [nth_style(position)["color"] for position in positions]
    bars = axes.barh(positions, means, 0.55, xerr=deviations, color=colours, ecolor="#777777")
    labels = ["n/a" if math.isnan(value.mean) else f"{value.mean:.{heading.decimals}f}" for value in values]
    axes.bar_label(bars, labels, padding=3, size=8)
    if _shows_published(table, column):
        published = [math.nan if value.published is None else value.published for value in values]
        axes.plot(published, np.array(positions) + 0.33, **_PUBLISHED_STYLE)
    axes.set_yticks(positions, [textwrap.fill(shorten(row.name, 44), 22) for row in table.rows])
    axes.margins(x=0.3)
    axes.locator_params("x", nbins=4)
    if heading.percent:
        axes.set(xticks=range(0, 101, 25), xlim=(0, 125))
    axes.invert_yaxis()
    axes.grid(False, axis="y")


def lines_chart(table: Table) -> Chart:
    """Return a chart of each column against the grid's first numeric setting.

    A row outside the grid is a horizontal line.
    """
    setting = _first_numeric_setting(table)
    rows_by_line: dict[str, list[Row]] = defaultdict(list)
    for row in table.rows:
        other_settings = [f"{key}={value}" for key, value in row.point.items() if key != setting]
        rows_by_line[", ".join([row.series, *other_settings])].append(row)
    lines = as_series(rows_by_line)
    label = "the training radius" if setting == "eps" else shorten(setting)

    def draw(column: int, axes: Axes) -> None:
        all_x: list[float] = []
        for line in lines:
            points = _line_points(line.data, setting, column)
            if not points:
                axes.axhline(line.data[0].values[column].mean, **line.style)
                continue
            x, means, deviations = zip(*points, strict=True)
            axes.errorbar(x, means, np.nan_to_num(deviations), elinewidth=0.8, **line.style)
            all_x += x
        positive = [value for value in all_x if value > 0]
        if positive and max(positive) > 20 * min(positive):
            axes.set_xscale("symlog", linthresh=min(positive), linscale=0.5)
            axes.xaxis.set_major_formatter("{x:g}")
        else:
            axes.locator_params("x", nbins=5)
        axes.set(xlabel=label.removeprefix("the "))

    panels = _column_panels(table, draw) if setting else []
    return Chart(f"Against {label}", _caption(table), panels, line_legend(lines))


def _first_numeric_setting(table: Table) -> str:
    """Return the name of the grid's first setting that has a number for a value, or "" if none has."""
    for row in table.rows:
        for key, value in row.point.items():
            if _as_number(value) is not None:
                return key
    return ""


def _line_points(rows: list[Row], setting: str, column: int) -> list[tuple[float, float, float]]:
    """Return the sorted (setting, mean, deviation) of those rows that have a number for `setting`."""
    points = []
    for row in rows:
        x = _as_number(row.point.get(setting, ""))
        if x is not None:
            points.append((x, row.values[column].mean, row.values[column].deviation))
    return sorted(points)


def _as_number(text: str) -> float | None:
    try:
        return float(parse_number(text))
    except ValueError:
        return None


def _caption(table: Table) -> str:
    if any(row.seeds > 1 for row in table.rows):
        return "Measured figures. Whiskers are the deviation over seeds."
    return "Measured figures."


def _column_panels(table: Table, draw: Callable[[int, Axes], None], height: float = 2.7) -> list[Panel]:
    """Return a panel for each column, which `draw(column, axes)` fills."""
    panels = []
    for column, heading in enumerate(table.headings):
        title = shorten(heading.title)
        if heading.percent:
            title += " (%)"
        panels.append(Panel(title, partial(draw, column), height))
    return panels
