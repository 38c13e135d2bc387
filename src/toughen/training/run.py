"""What `toughen.train` returns."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from toughen.config import Config
from toughen.evaluation import ResultWarning, run_warnings
from toughen.models import TrainedModel
from toughen.threats import Threat


@dataclass(repr=False)
class Run(TrainedModel):
    """A finished run.

    Attributes:
        model: The chosen checkpoint, in eval mode, on the training device.
        config: Every setting, resolved.
        best_epoch: The epoch that `model` is from, counted from 1.
        not_stored: The warning, if the run's own folder could not take the final model.
    """

    config: Config = field(repr=False)
    best_epoch: int
    not_stored: ResultWarning | None = None

    def __repr__(self) -> str:
        return f"Run({self.config.method} against {self.threat}, best_epoch={self.best_epoch}, path={self.path})"

    @property
    def history(self) -> list[dict[str, Any]]:
        """The figures of each epoch, as metrics.jsonl holds them."""
        return [dict(line) for line in self.info.history]

    @property
    def class_names(self) -> tuple[str, ...] | None:
        """The name of each of the model's outputs, if the data had names."""
        return self.info.class_names

    @property
    def path(self) -> Path | None:
        """The run's folder, if it is stored."""
        return self.info.path

    @property
    def threat(self) -> Threat:
        """The threat that the model was trained for."""
        return self.config.threat

    @property
    def warnings(self) -> list[ResultWarning]:
        """How training failed, if it did."""
        warnings = run_warnings(self.info)
        if self.not_stored is not None:
            warnings.append(self.not_stored)
        return warnings
