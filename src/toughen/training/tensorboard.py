"""A run's metrics for TensorBoard."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from toughen.utils.errors import ToughenError


def require_tensorboard() -> None:
    """Refuse to go on without the package."""
    if find_spec("tensorboard") is None:
        raise ToughenError("TensorBoard is not installed; add it with `pip install tensorboard`.")


class TensorBoardLogger:
    """Writes into `folder`. It starts afresh from `history`, so that a resumed run shows no epoch twice."""

    def __init__(self, folder: Path, history: Iterable[Mapping[str, Any]]) -> None:
        from torch.utils.tensorboard import SummaryWriter

        for events in folder.glob("events.out.tfevents.*"):
            events.unlink()
        self._writer = SummaryWriter(folder)
        for line in history:
            self.log_epoch(line)

    def log_epoch(self, line: Mapping[str, Any]) -> None:
        """Write the numbers of one line of metrics.jsonl."""
        with suppress(OSError):  # a full disk must not end the run, and the next checkpoint reports it
            for name, value in line.items():
                if name != "epoch" and not isinstance(value, str):
                    self._writer.add_scalar(name, value, line["epoch"])
            self._writer.flush()

    def close(self) -> None:
        with suppress(OSError):
            self._writer.close()
