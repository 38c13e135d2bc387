"""A run's metrics for TensorBoard."""

from contextlib import suppress
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from toughen.runs import TENSORBOARD_FOLDER
from toughen.training.callbacks import Callback, TrainingState
from toughen.utils.errors import ToughenError

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter


def require_tensorboard() -> None:
    """Refuse to go on without the package."""
    if find_spec("tensorboard") is None:
        raise ToughenError("TensorBoard is not installed; add it with `pip install tensorboard`.")


class TensorBoardLogger(Callback):
    """Writes each epoch's metrics into the run's folder. A resumed run starts afresh, to show no epoch twice."""

    def __init__(self) -> None:
        self._writer: SummaryWriter | None = None

    def on_start(self, training: TrainingState) -> None:
        from torch.utils.tensorboard import SummaryWriter

        assert training.path is not None, "it is refused without a folder"
        folder = training.path / TENSORBOARD_FOLDER
        for events in folder.glob("events.out.tfevents.*"):
            events.unlink()
        self._writer = SummaryWriter(folder)
        for line in training.history:
            self.on_epoch(training, line)

    def on_epoch(self, training: TrainingState, metrics: dict[str, Any]) -> None:
        assert self._writer is not None, "the run has started"
        with suppress(OSError):  # a full disk must not end the run, and the next checkpoint reports it
            for name, value in metrics.items():
                if name != "epoch" and not isinstance(value, str):
                    self._writer.add_scalar(name, value, metrics["epoch"])
            self._writer.flush()

    def on_end(self, training: TrainingState) -> None:
        if self._writer is not None:
            with suppress(OSError):
                self._writer.close()
