"""The figures of a run's epochs, and the weights of its best one."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from toughen.runs import RunFolder, Weights
from toughen.utils.modules import snapshot


class History:
    """A line of figures for each epoch, as metrics.jsonl holds them."""

    def __init__(self) -> None:
        self.lines: list[dict[str, Any]] = []
        self.best_epoch = 0
        self.best_weights: Weights = {}
        self.epoch_seconds = 0.0  # that the present epoch has taken so far

    @classmethod
    def of_finished_run(cls, folder: RunFolder) -> History:
        """Read the history of a run that needs no more training."""
        history = cls()
        history.lines = folder.metrics()
        history.best_epoch = folder.metadata().best_epoch or 0
        history.best_weights = folder.weights()
        return history

    def add_epoch(self, line: dict[str, Any], model: nn.Module) -> None:
        """Append an epoch's line, and keep the model's weights if it is the best. A tie goes to the later epoch."""
        self.lines.append(line)
        self.epoch_seconds = 0.0
        if _merit(line) >= max(_merit(earlier) for earlier in self.lines):
            self.best_epoch = line["epoch"]
            self.best_weights = snapshot(model)

    def state_dict(self) -> dict[str, Any]:
        return {
            "history": self.lines,
            "best_epoch": self.best_epoch,
            "best_weights": self.best_weights,
            "seconds": self.epoch_seconds,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.lines = state["history"]
        self.best_epoch = state["best_epoch"]
        self.best_weights = state["best_weights"]
        self.epoch_seconds = state["seconds"]


def _merit(line: Mapping[str, Any]) -> float:
    # A constant model is as robust as its class is common, which can be more than any useful one is.
    if line.get("validation_collapsed"):
        return -1.0
    figures = ("validation_balanced", "validation_robust", "validation_clean")
    return next((float(line[name]) for name in figures if name in line), 0.0)
