"""Stores a run while it trains: often enough to lose little, and seldom enough to cost little."""

import logging
import time
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from toughen.runs import Board, RunFolder, RunMetadata, Weights
from toughen.training.budget import Budget
from toughen.training.trainer import Trainer
from toughen.utils.errors import ToughenError
from toughen.utils.modules import snapshot

log = logging.getLogger("toughen")

_MOST_SHARE = 0.01  # of the time, for writing


@dataclass
class Record:
    history: list[dict[str, Any]] = field(default_factory=list)
    best_epoch: int = 0
    best_weights: Weights = field(default_factory=dict)
    seconds: float = 0.0  # of the present epoch


class Keeper:
    """Every rank has one, and makes the same calls. Only the leader's touches the folder."""

    def __init__(
        self, trainer: Trainer, folder: RunFolder | None, facts: RunMetadata, budget: Budget | None
    ) -> None:
        self.record, self._trainer, self._folder, self._facts, self._budget = (
            Record(),
            trainer,
            folder,
            facts,
            budget,
        )
        self._written, self._cost, self._stored_best, self._warned = time.monotonic(), 0.0, 0, False
        self._board: Board | None = None

    def resume(self) -> bool:
        folder, trainer = self._folder, self._trainer
        if state := folder and trainer.ranks.on_leader(folder.state):
            self.record = Record(**state["record"])
            trainer.load_state_dict(state)
            if self._budget:
                self._budget.earlier = state["seconds_used"]
        if folder and trainer.ranks.leads and trainer.config.tensorboard:
            self._board = Board(folder.path, self.record.history)
        return bool(state)

    def is_due(self, epoch_ended: bool = False) -> bool:
        """By the clock, and at the end of an epoch if writing is cheap enough."""
        wait = max(self._cost / _MOST_SHARE, 0 if epoch_ended else self._trainer.config.checkpoint.seconds)
        return self._folder is not None and time.monotonic() - self._written >= wait

    def log_epoch(self, line: dict[str, Any]) -> None:
        self.record.history.append(line)
        self.record.seconds = 0.0
        if self._board:
            self._board.add(line)

    def checkpoint(self, epoch_ended: bool = False) -> bool:
        """Whether it was written. If not, the last one stands, and training can go on."""
        started, folder = time.monotonic(), self._folder
        state = self._trainer.state_dict() | {"record": vars(self.record)}
        state["seconds_used"] = self._budget.used if self._budget else 0.0
        written = True
        if folder and self._trainer.ranks.leads:
            try:
                folder.write_state(state)  # first, as every other file can be written again from it
                self._write_results(folder, epoch_ended)
            except ToughenError as error:
                if not self._warned:
                    log.warning("Warning: %s Until then, the last checkpoint stands.", error)
                written, self._warned = False, True
        self._written = time.monotonic()
        self._cost = self._written - started
        self._facts.checkpoint_seconds += self._cost
        return written

    def show_history(self) -> None:
        if self._folder and self._trainer.ranks.leads:
            with suppress(ToughenError):  # the next checkpoint says so
                self._folder.write_metrics(self.record.history)

    def finish(self) -> None:
        if folder := self._folder:
            self._trainer.ranks.on_leader(lambda: self._finish(folder))

    def _finish(self, folder: RunFolder) -> None:
        self._write_results(folder, epoch_ended=True)
        folder.finish(self._facts)
        if self._board:
            self._board.close()

    def _write_results(self, folder: RunFolder, epoch_ended: bool) -> None:
        record = self.record
        if self._stored_best != record.best_epoch:
            folder.write_weights("best", record.best_weights)
            self._facts.best_epoch = self._stored_best = record.best_epoch
        if epoch_ended:
            folder.write_weights("last", snapshot(self._trainer.kept))
        folder.write_metrics(record.history)
        self._facts.split = self._trainer.engine.split
        folder.write_facts(self._facts)
