"""What runs logged, epoch by epoch."""

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from toughen.reports.charts.base import Chart, Panel, Style, styled

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_CHOSEN: Style = {
    "marker": "*",
    "markersize": 13,
    "markeredgecolor": "black",
    "markeredgewidth": 0.6,
    "linestyle": "",
}


class Log(NamedTuple):
    history: list[dict[str, Any]]
    best_epoch: int | None


class _Curve(NamedTuple):
    key: str
    title: str
    percent: bool = False
    level: float | None = None  # a line to compare with


def _draw(runs: Mapping[str, Log | None], curve: _Curve, marked: bool, axes: Axes) -> None:
    if curve.level is not None:
        axes.axhline(curve.level, color="#888888", linewidth=0.8)
    for _, log, look in styled(runs):
        factor = 100 if curve.percent else 1
        values = {line["epoch"]: factor * line[curve.key] for line in log.history if curve.key in line}
        axes.plot(list(values), list(values.values()), markevery=max(1, len(values) // 10), **look)
        if marked and log.best_epoch and log.best_epoch in values:
            axes.plot(log.best_epoch, values[log.best_epoch], zorder=3, **look | _CHOSEN)
    axes.set(xlabel="Epoch", ylabel="%" * curve.percent)
    axes.margins(0.07)
    if curve.percent and curve.level:  # or noise around the line would fill the panel
        axes.update_datalim([(1, curve.level - 10), (1, curve.level + 10)])
    axes.locator_params("x", integer=True, min_n_ticks=1, nbins=6)


def _chart(title: str, caption: str, curves: list[_Curve], marked: bool, runs: Mapping[str, Log | None]) -> Chart:
    """Only what some run has logged is drawn."""

    def has(log: Log, curve: _Curve) -> bool:
        return any(curve.key in line for line in log.history)

    drawn = [(name, log, look) for name, log, look in styled(runs) if any(has(log, curve) for curve in curves)]
    logged = [curve for curve in curves if any(has(log, curve) for _, log, _ in drawn)]
    legend = [(name, look) for name, _, look in drawn] + [("chosen epoch", _CHOSEN | {"color": "white"})] * marked
    return Chart(title, caption, [Panel(it.title, partial(_draw, runs, it, marked)) for it in logged], legend)


training_chart = partial(
    _chart,
    "Training",
    "The star is the epoch whose weights are kept: the best on held-out training images, or else the last. "
    "Each method has its own loss and its own training images, so those curves do not rank the methods.",
    [
        _Curve("validation_robust", "Held-out accuracy, PGD-10", True),
        _Curve("validation_clean", "Held-out accuracy, clean", True),
        _Curve("train_accuracy", "Training accuracy", True),
        _Curve("loss", "Training loss"),
    ],
    True,
)
backward_passes_chart = partial(
    _chart,
    "Backward passes",
    "The training attack's mean steps for each image. FAT stops once the model is wrong, so it starts cheap "
    "and takes more steps as the model hardens.",
    [_Curve("backward_passes", "Steps for each image", level=0)],
    False,
)
discriminator_chart = partial(
    _chart,
    "FAAT's discriminator",
    "It learns each image's class, and whether the features are clean or adversarial. At an accuracy of 50% it "
    "cannot tell the two apart.",
    [
        _Curve("discriminator_loss", "Loss"),
        _Curve("discriminator_accuracy", "Accuracy: clean or adversarial?", True, 50),
    ],
    False,
)
