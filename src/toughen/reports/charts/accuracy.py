"""Measured figures of several runs, side by side."""

import math
from collections.abc import Mapping
from functools import partial
from statistics import fmean
from typing import TYPE_CHECKING, Literal

import numpy as np

from toughen.analysis import CenterDistance, RadiusCurve, RiskBound
from toughen.evaluation import Result
from toughen.reports.charts.base import Chart, Panel
from toughen.reports.charts.styles import (
    COLOURS,
    Series,
    as_series,
    line_legend,
    marker_legend,
    markers_only,
    shorten,
)
from toughen.utils.settings import format_number

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_NAMED_CLASSES = 12

type _PerClass = list[Series[list[float]]]  # each run has a value for each class


def radius_chart(runs: Mapping[str, RadiusCurve | None]) -> Chart:
    """Return a chart of each run's accuracy against the attack's radius."""
    curves = as_series(runs)
    first = curves[0].data
    size_name = first.threat.kind.size_name

    def draw(axes: Axes) -> None:
        axes.axvline(first.threat.eps, color="#888888", linewidth=0.8)
        for curve in curves:
            axes.plot(curve.data.radii, 100 * np.array(curve.data.accuracies), clip_on=False, **curve.style)
        ticks = first.radii[::2]
        axes.set_xticks(ticks, [format_number(radius) for radius in ticks])
        axes.set(xlabel=f"{first.threat.norm} {size_name}", ylabel="Accuracy (%)", ylim=(0, 100))
        axes.xaxis.set_inverted(first.radii[0] > first.radii[-1])  # a lower JPEG quality is harsher

    caption = (
        f"Accuracy on {first.n:,} test images as the attacker may change more. The upright line is {first.threat}."
    )
    if first.threat.kind.uses_gradients:
        caption += f" The attack is {first.attacks}, which is quick: a thorough one can leave less."
    return Chart(f"Accuracy against {size_name}", caption, [Panel("", draw, height=2.9)], line_legend(curves))


def class_chart(runs: Mapping[str, Result | None]) -> Chart:
    """Return a chart of each class's accuracy, under attack and clean."""
    scores = as_series(runs)
    robust = []
    clean = []
    for score in scores:
        rows = score.data.per_class.values()
        robust.append(Series(score.name, [100 * row.robust_accuracy for row in rows], score.style))
        clean.append(Series(score.name, [100 * row.clean_accuracy for row in rows], score.style))
    classes = scores[0].data.per_class
    names = list(classes)
    panels = _per_class_panels("Under attack", robust, names, "Accuracy (%)")
    panels += _per_class_panels("Clean", clean, names, "Accuracy (%)")

    fewest = min(row.n for row in classes.values())
    most = max(row.n for row in classes.values())
    counts = f"{fewest:,} to {most:,}" if most > fewest else f"{fewest:,}"
    caption = f"A class has {counts} test images, so its figure is less sure than the whole's."
    return Chart("Robustness by class", caption, panels, marker_legend(scores))


def center_distance_chart(runs: Mapping[str, CenterDistance | None]) -> Chart:
    """Return a chart of each class's center distance (CCD)."""
    distances = as_series(runs)
    first = distances[0].data
    per_class = [Series(run.name, run.data.values, run.style) for run in distances]
    title = "After PGD-20" if first.adversarial else "Clean"
    panels = _per_class_panels(title, per_class, first.classes, "CCD", worst_is_high=True)
    caption = (
        f"The spread of a class's last features over its squared distance to the other classes, on {first.n:,} "
        "test images. Lower means tighter and further apart. It is no measure of robustness."
    )
    return Chart("Class center distance", caption, panels, marker_legend(distances))


def bound_chart(runs: Mapping[str, RiskBound | None]) -> Chart:
    """Return a chart of both sides of FAT's bound on the adversarial risk, with a row for each run."""
    results = as_series(runs)
    risks = [run.data.risk for run in results]
    clean_losses = [run.data.clean_loss for run in results]
    bounds = [run.data.bound for run in results]
    terms = [
        Series("adversarial risk (left side)", risks, {"color": COLOURS[1], "marker": "D"}),
        Series("clean loss", clean_losses, {"color": COLOURS[9], "marker": "|", "markersize": 9}),
        Series("bound (right side)", bounds, {"color": COLOURS[0], "marker": "o"}),
    ]

    def draw(axes: Axes) -> None:
        rows = range(len(results))
        axes.hlines(rows, risks, bounds, color="#bbbbbb", zorder=1)
        for term in terms:
            axes.plot(term.data, rows, **markers_only(term.style))
        axes.set_yticks(rows, [shorten(run.name, 18) for run in results])
        axes.set(ylim=(len(results) - 0.5, -0.5))
        axes.set(xlabel="Risk, or loss in bits", xlim=(0, None))

    first = results[0].data
    caption = (
        f"Both sides of FAT's Theorem 1 on {first.n:,} test images, with the cross-entropy in bits and rho = "
        f"{first.rho:g}. The bound is the clean loss plus the loss on friendly adversarial images. PGD-20 "
        "estimates both sides, so neither is a proof, and a bound above 1 says nothing."
    )
    panel = Panel("", draw, height=1.1 + 0.3 * len(results))
    return Chart("The bound on the adversarial risk", caption, [panel], marker_legend(terms))


def _per_class_panels(
    title: str, runs: _PerClass, names: list[str], label: str, worst_is_high: bool = False
) -> list[Panel]:
    """Return a panel that names every class or, for many, one that names the worst and one with sorted curves."""
    if len(names) <= _MAX_NAMED_CLASSES:
        return [_dot_panel(title, runs, names, list(range(len(names))), label)]
    means = np.mean([run.data for run in runs], 0)
    worst_first = np.argsort(-means if worst_is_high else means, kind="stable")
    worst = worst_first[:_MAX_NAMED_CLASSES].tolist()
    dots = _dot_panel(f"{title}\nthe worst {len(worst)}", runs, names, worst, label)
    draw_curves = partial(_draw_sorted_curves, runs, label, worst_is_high)
    return [dots, Panel(f"{title}\nall {len(names):,}", draw_curves, dots.height)]


def _dot_panel(title: str, runs: _PerClass, names: list[str], shown: list[int], label: str) -> Panel:
    """Return a panel with a row of dots for each class in `shown`, and one for the mean of all classes."""
    rows = np.arange(len(shown) + 1)

    def draw(axes: Axes) -> None:
        for number, run in enumerate(runs):
            offset = 0.55 * ((number + 0.5) / len(runs) - 0.5)  # so that equal values do not hide each other
            values = [run.data[index] for index in shown]
            axes.plot([*values, fmean(run.data)], rows + offset, **markers_only(run.style))
        for row in rows[::2]:
            axes.axhspan(row - 0.5, row + 0.5, color="#f3f3f3", linewidth=0, zorder=0)
        class_names = [shorten(names[index], 16) for index in shown]
        axes.set_yticks(rows, [*class_names, "Mean"])
        axes.get_yticklabels()[-1].set_fontweight("bold")
        axes.set(ylim=(len(rows) - 0.5, -0.5))
        axes.grid(False, axis="y")
        _set_value_axis(axes, "x", label, runs)

    row_height = min(0.17 + 0.02 * len(runs), 0.3)
    return Panel(title, draw, height=1.1 + len(rows) * row_height)


def _draw_sorted_curves(runs: _PerClass, label: str, worst_is_high: bool, axes: Axes) -> None:
    for run in runs:
        values = np.sort(run.data)
        if worst_is_high:
            values = values[::-1]
        axes.plot(1 + np.arange(len(values)), values, markevery=max(1, len(values) // 8), **run.style)
    axes.set(xlabel="Classes, from worst to best")
    _set_value_axis(axes, "y", label, runs)


def _set_value_axis(axes: Axes, which: Literal["x", "y"], label: str, runs: _PerClass) -> None:
    """Label an axis, and give it the whole range for percentages, or a log scale for values far apart."""
    axes.set(**{f"{which}label": label})
    if label.endswith("(%)"):
        axes.set(**{f"{which}lim": (-3, 103)})
        return
    finite = [value for run in runs for value in run.data if math.isfinite(value)]
    if not finite or min(finite) <= 0 or max(finite) <= 20 * min(finite):
        return
    spans_few_decades = max(finite) < 150 * min(finite)

    def minor_label(value: float, _position: float) -> str:
        leading_digit = f"{value:e}"[0]
        return f"{value:g}" if spans_few_decades and leading_digit in "25" else ""

    axes.set(**{f"{which}scale": "log"})
    axis = axes.xaxis if which == "x" else axes.yaxis
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter(minor_label)
