"""What runs logged, epoch by epoch."""

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from toughen.reports.charts.base import Chart, Panel
from toughen.reports.charts.styles import Series, Style, as_series, line_legend

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_BEST_EPOCH_STYLE: Style = {
    "marker": "*",
    "markersize": 13,
    "markeredgecolor": "black",
    "markeredgewidth": 0.6,
    "linestyle": "",
}


class Log(NamedTuple):
    """A run's metrics for each epoch, and the epoch whose weights are kept."""

    history: list[dict[str, Any]]
    best_epoch: int | None


class _Metric(NamedTuple):
    key: str
    title: str
    percent: bool = False
    baseline: float | None = None  # a horizontal line to compare with

    def is_in(self, log: Log) -> bool:
        return any(self.key in epoch for epoch in log.history)


def training_chart(runs: Mapping[str, Log | None]) -> Chart:
    """Return a chart of each run's accuracies and loss over the epochs."""
    caption = (
        "The star is the epoch whose weights are kept: the best on held-out training images, or else the last. "
        "Each method has its own loss and its own training images, so those curves do not rank the methods."
    )
    metrics = [
        _Metric("validation_robust", "Held-out accuracy, attacked", percent=True),
        _Metric("validation_clean", "Held-out accuracy, clean", percent=True),
        _Metric("train_accuracy", "Training accuracy", percent=True),
        _Metric("loss", "Training loss"),
    ]
    return _metrics_chart("Training", caption, metrics, runs, mark_best=True)


def backward_passes_chart(runs: Mapping[str, Log | None]) -> Chart:
    """Return a chart of the training attack's steps over the epochs."""
    caption = (
        "The training attack's mean steps for each image. FAT stops once the model is wrong, so it starts cheap "
        "and takes more steps as the model hardens."
    )
    metrics = [_Metric("backward_passes", "Steps for each image", baseline=0)]
    return _metrics_chart("Backward passes", caption, metrics, runs)


def discriminator_chart(runs: Mapping[str, Log | None]) -> Chart:
    """Return a chart of the loss and accuracy of FAAT's discriminator over the epochs."""
    caption = (
        "It learns each image's class, and whether the features are clean or adversarial. At an accuracy of 50% it "
        "cannot tell the two apart."
    )
    metrics = [
        _Metric("discriminator_loss", "Loss"),
        _Metric("discriminator_accuracy", "Accuracy: clean or adversarial?", percent=True, baseline=50),
    ]
    return _metrics_chart("FAAT's discriminator", caption, metrics, runs)


def _metrics_chart(
    title: str, caption: str, metrics: list[_Metric], runs: Mapping[str, Log | None], mark_best: bool = False
) -> Chart:
    """Return a chart with a panel for each of `metrics` that some run has logged."""
    logs = as_series(runs)
    panels = []
    for metric in metrics:
        if any(metric.is_in(log.data) for log in logs):
            panels.append(Panel(metric.title, partial(_draw_metric, logs, metric, mark_best)))
    visible = [log for log in logs if any(metric.is_in(log.data) for metric in metrics)]
    legend = line_legend(visible)
    if mark_best:
        legend.append(("chosen epoch", _BEST_EPOCH_STYLE | {"color": "white"}))
    return Chart(title, caption, panels, legend)


def _draw_metric(logs: list[Series[Log]], metric: _Metric, mark_best: bool, axes: Axes) -> None:
    if metric.baseline is not None:
        axes.axhline(metric.baseline, color="#888888", linewidth=0.8)
    factor = 100 if metric.percent else 1
    for log in logs:
        history, best_epoch = log.data
        by_epoch = {line["epoch"]: factor * line[metric.key] for line in history if metric.key in line}
        axes.plot(list(by_epoch), list(by_epoch.values()), markevery=max(1, len(by_epoch) // 10), **log.style)
        if mark_best and best_epoch and best_epoch in by_epoch:
            axes.plot(best_epoch, by_epoch[best_epoch], zorder=3, **(log.style | _BEST_EPOCH_STYLE))
    axes.set(xlabel="Epoch", ylabel="%" if metric.percent else "")
    axes.margins(0.07)
    if metric.percent and metric.baseline:  # or noise around the line would fill the panel
        axes.update_datalim([(1, metric.baseline - 10), (1, metric.baseline + 10)])
    axes.locator_params("x", integer=True, min_n_ticks=1, nbins=6)
