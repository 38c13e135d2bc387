"""Measured figures of several runs, side by side."""

import math
from collections.abc import Mapping
from functools import partial
from statistics import fmean
from typing import TYPE_CHECKING

import numpy as np

from toughen.analysis import CenterDistance, RadiusCurve, RiskBound, Score
from toughen.reports.charts.base import COLOURS, Chart, Panel, Style, dotted, short, styled
from toughen.utils.settings import format_number

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_NAMED_CLASSES = 12
_Series = list[tuple[list[float], Style]]  # a value for each class


def radius_chart(runs: Mapping[str, RadiusCurve | None]) -> Chart:
    drawn = styled(runs)
    first = drawn[0][1]

    def draw(axes: Axes) -> None:
        axes.axvline(first.threat.eps, color="#888888", linewidth=0.8)
        for _, curve, look in drawn:
            axes.plot(curve.radii, 100 * np.array(curve.accuracies), clip_on=False, **look)
        axes.set_xticks(first.radii[::2], [format_number(radius) for radius in first.radii[::2]])
        axes.set(xlabel=f"{first.threat.norm} radius", ylabel="Accuracy (%)", ylim=(0, 100))

    caption = (
        f"Accuracy on {first.n:,} test images as the attacker may change more. The upright line is {first.threat}. "
        f"The attack is {first.attacks}, which is quick: a thorough one can leave less."
    )
    return Chart(
        "Accuracy against radius", caption, [Panel("", draw, 2.9)], [(name, look) for name, _, look in drawn]
    )


def _value_axis(axes: Axes, axis: str, label: str, series: _Series) -> None:
    finite = [value for values, _ in series for value in values if math.isfinite(value)]
    axes.set(**{f"{axis}label": label})
    if label.endswith("(%)"):
        axes.set(**{f"{axis}lim": (-3, 103)})
    elif finite and 0 < 20 * min(finite) < max(finite):
        axes.set(**{f"{axis}scale": "log"})
        scale, few_decades = getattr(axes, f"{axis}axis"), max(finite) < 150 * min(finite)
        scale.set_major_formatter("{x:g}")
        scale.set_minor_formatter(lambda value, _: f"{value:g}" * (few_decades and f"{value:e}"[0] in "25"))


def _dots(series: _Series, names: list[str], shown: list[int], label: str, axes: Axes) -> None:
    rows = np.arange(len(shown) + 1)
    for number, (values, look) in enumerate(series):
        nudge = 0.55 * ((number + 0.5) / len(series) - 0.5)
        axes.plot([*(values[it] for it in shown), fmean(values)], rows + nudge, **dotted(look))
    for row in rows[::2]:
        axes.axhspan(row - 0.5, row + 0.5, color="#f3f3f3", linewidth=0, zorder=0)
    axes.set_yticks(rows, [*(short(names[it], 16) for it in shown), "Mean"])
    axes.get_yticklabels()[-1].set_fontweight("bold")
    axes.set(ylim=(len(rows) - 0.5, -0.5))
    axes.grid(False, axis="y")
    _value_axis(axes, "x", label, series)


def _sorted_curves(series: _Series, label: str, worst_is_high: bool, axes: Axes) -> None:
    for values, look in series:
        ordered = np.sort(values)[:: -1 if worst_is_high else 1]
        axes.plot(1 + np.arange(len(values)), ordered, markevery=max(1, len(values) // 8), **look)
    axes.set(xlabel="Classes, from worst to best")
    _value_axis(axes, "y", label, series)


def _by_class(
    title: str, series: _Series, names: list[str], label: str, worst_is_high: bool = False
) -> list[Panel]:
    """Each class by name or, of many, the worst by name and all as a sorted curve."""
    shown, many = list(range(len(names))), len(names) > _NAMED_CLASSES
    if many:
        means = np.mean([values for values, _ in series], 0)
        shown = np.argsort(-means if worst_is_high else means, kind="stable")[:_NAMED_CLASSES].tolist()
    height = 1.1 + (len(shown) + 1) * min(0.17 + 0.02 * len(series), 0.3)
    named = Panel(title + f"\nthe worst {len(shown)}" * many, partial(_dots, series, names, shown, label), height)
    every = Panel(f"{title}\nall {len(names):,}", partial(_sorted_curves, series, label, worst_is_high), height)
    return [named, every] if many else [named]


def class_chart(runs: Mapping[str, Score | None]) -> Chart:
    drawn = styled(runs)
    classes, panels = drawn[0][1].classes, []
    for title, key in (("Under attack", "robust_accuracy"), ("Clean", "clean_accuracy")):
        series = [([100 * getattr(it, key) for it in score.classes], look) for _, score, look in drawn]
        panels += _by_class(title, series, [it.name for it in classes], "Accuracy (%)")
    least, most = min(it.n for it in classes), max(it.n for it in classes)
    counts = f"{least:,}" + f" to {most:,}" * (most > least)
    caption = f"A class has {counts} test images, so its figure is less sure than the whole's."
    return Chart("Robustness by class", caption, panels, [(name, dotted(look)) for name, _, look in drawn])


def center_distance_chart(runs: Mapping[str, CenterDistance | None]) -> Chart:
    drawn = styled(runs)
    first, series = drawn[0][1], [(it.values, look) for _, it, look in drawn]
    panels = _by_class("After PGD-20" if first.adversarial else "Clean", series, first.classes, "CCD", True)
    caption = (
        f"The spread of a class's last features over its squared distance to the other classes, on {first.n:,} "
        "test images. Lower means tighter and further apart. It is no measure of robustness."
    )
    return Chart("Class center distance", caption, panels, [(name, dotted(look)) for name, _, look in drawn])


def bound_chart(runs: Mapping[str, RiskBound | None]) -> Chart:
    names, bounds, _ = zip(*styled(runs), strict=True)
    sides: dict[str, tuple[list[float], Style]] = {
        "adversarial risk (left side)": ([it.risk for it in bounds], {"color": COLOURS[1], "marker": "D"}),
        "clean loss": ([it.clean_loss for it in bounds], {"color": COLOURS[9], "marker": "|", "markersize": 9}),
        "bound (right side)": ([it.bound for it in bounds], {"color": COLOURS[0], "marker": "o"}),
    }

    def draw(axes: Axes) -> None:
        rows = range(len(names))
        axes.hlines(rows, [it.risk for it in bounds], [it.bound for it in bounds], color="#bbbbbb", zorder=1)
        for values, look in sides.values():
            axes.plot(values, rows, linestyle="", **look)
        axes.set_yticks(rows, [short(name, 18) for name in names])
        axes.set(ylim=(len(names) - 0.5, -0.5))
        axes.set(xlabel="Risk, or loss in bits", xlim=(0, None))

    caption = (
        f"Both sides of FAT's Theorem 1 on {bounds[0].n:,} test images, with the cross-entropy in bits and rho = "
        f"{bounds[0].rho:g}. The bound is the clean loss plus the loss on friendly adversarial images. PGD-20 "
        "estimates both sides, so neither is a proof, and a bound above 1 says nothing."
    )
    legend = [(name, dotted(look)) for name, (_, look) in sides.items()]
    return Chart("The bound on the adversarial risk", caption, [Panel("", draw, 1.1 + 0.3 * len(names))], legend)
