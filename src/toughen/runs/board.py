"""A run's metrics for TensorBoard."""

from collections.abc import Iterable, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from toughen.utils.errors import ToughenError


def require_tensorboard() -> None:
    if find_spec("tensorboard") is None:
        raise ToughenError("TensorBoard is not installed; run pip install 'toughen[tensorboard]'.")


class Board:
    """Starts afresh from `history`, so that a resumed run shows no epoch twice."""

    def __init__(self, run: Path, history: Iterable[Mapping[str, Any]]) -> None:
        from torch.utils.tensorboard import SummaryWriter

        for events in run.glob("tensorboard/events.out.tfevents.*"):
            events.unlink()
        self._writer = SummaryWriter(run / "tensorboard")
        for line in history:
            self.add(line)

    def add(self, line: Mapping[str, Any]) -> None:
        for name, value in line.items():
            if name != "epoch" and not isinstance(value, str):
                self._writer.add_scalar(name, value, line["epoch"])
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()
