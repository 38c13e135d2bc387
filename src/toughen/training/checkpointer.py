"""Stores a run while it trains: often enough to lose little, and seldom enough to cost little."""

import logging
import shutil
import tempfile
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from toughen.data import cache_root
from toughen.runs import RunFolder, RunMetadata
from toughen.training.history import History
from toughen.utils.distributed import Ranks
from toughen.utils.errors import ToughenError
from toughen.utils.modules import snapshot

log = logging.getLogger("toughen")

MOST_SHARE_OF_TIME = 0.01


class StorageFailure(NamedTuple):
    """A run that has trained to its end, but could not be stored in its folder."""

    reason: str
    rescued_to: Path | None  # another folder that holds the finished run


class Checkpointer:
    """Every rank has one and makes the same calls, but only the leader's touches the folder.

    Args:
        folder: The run's folder, which this process has locked.
        metadata: The content of run.json, which is kept up to date.
        interval: The least seconds between two checkpoints within an epoch.
        ranks: The training processes.

    Attributes:
        failure: Set by `finish` if the run could not be stored.
    """

    def __init__(self, folder: RunFolder, metadata: RunMetadata, interval: float, ranks: Ranks) -> None:
        self.folder = folder
        self.failure: StorageFailure | None = None
        self._metadata = metadata
        self._interval = interval
        self._ranks = ranks
        self._last_saved_at = time.monotonic()
        self._save_seconds = 0.0
        self._stored_best_epoch = 0
        self._has_warned = False

    def load(self) -> dict[str, Any] | None:
        """Return the latest checkpoint, or None if the run has not got that far."""
        return self._ranks.on_leader(self.folder.resume_state)

    def is_due(self, epoch_ended: bool) -> bool:
        """Return whether to save now: after the interval or an epoch, unless that would cost too much time."""
        wait = self._save_seconds / MOST_SHARE_OF_TIME
        if not epoch_ended:
            wait = max(wait, self._interval)
        return time.monotonic() - self._last_saved_at >= wait

    def note_engine(self, split: int, paths: dict[str, str]) -> None:
        """Note how the model runs by now: in how many micro-batches, which a resumed run must keep, and on what."""
        self._metadata = replace(self._metadata, split=split, paths=paths)

    def save(self, state: dict[str, Any], history: History, last_model: nn.Module | None) -> bool:
        """Write a checkpoint, and return whether that worked. If not, the last one stands and training can go on.

        Args:
            state: All that resuming needs.
            history: The epochs so far, with the best one's weights.
            last_model: The model, if an epoch has just ended.
        """
        started = time.monotonic()
        is_saved = True
        if self._ranks.leads:
            try:
                self.folder.write_resume_state(state)  # first, as every other file can be written again from it
                self._write_results(history, last_model)
            except ToughenError as error:
                is_saved = False
                if not self._has_warned:
                    log.warning("Warning: %s Until then, the last checkpoint stands.", error)
                self._has_warned = True
        self._last_saved_at = time.monotonic()
        self._save_seconds = self._last_saved_at - started
        total_seconds = self._metadata.checkpoint_seconds + self._save_seconds
        self._metadata = replace(self._metadata, checkpoint_seconds=total_seconds)
        # After a signal, no rank may end before the leader has written: that would end the leader too.
        return all(flag for (flag,) in self._ranks.gathered_numbers(is_saved))

    def save_metrics(self, history: History) -> None:
        """Bring metrics.jsonl up to date, for those who watch it."""
        if self._ranks.leads:
            with suppress(ToughenError):  # the next checkpoint says so
                self.folder.write_metrics(history.lines)

    def finish(self, history: History, last_model: nn.Module) -> None:
        """Write the run's results and mark it as finished: in its folder, or else wherever there is room."""

        def store() -> StorageFailure | None:
            self.folder.release_room()
            try:
                self._write_results(history, last_model)
                self.folder.write_metadata(replace(self._metadata, finished=True))
            except ToughenError as error:
                return StorageFailure(str(error), self._rescue(history, last_model))
            self.folder.remove_resume_state()
            return None

        self.failure = self._ranks.on_leader(store)

    def _rescue(self, history: History, last_model: nn.Module) -> Path | None:
        """Store the finished run in the cache or among the temporary files, and return its folder."""
        for parent in (cache_root() / "rescued", None):
            try:
                if parent is not None:
                    parent.mkdir(parents=True, exist_ok=True)
                spare = RunFolder(tempfile.mkdtemp(prefix=f"{self.folder.path.name}-", dir=parent))
            except OSError:
                continue
            try:
                spare.copy_description(self.folder)
                spare.write_weights("best", history.best_weights)
                spare.write_weights("last", snapshot(last_model))
                spare.write_metrics(history.lines)
                spare.write_metadata(replace(self._metadata, best_epoch=history.best_epoch, finished=True))
            except OSError, ToughenError:
                shutil.rmtree(spare.path, ignore_errors=True)
                continue
            return spare.path
        return None

    def _write_results(self, history: History, last_model: nn.Module | None) -> None:
        if history.best_epoch != self._stored_best_epoch:
            self.folder.write_weights("best", history.best_weights)
            self._stored_best_epoch = history.best_epoch
            self._metadata = replace(self._metadata, best_epoch=history.best_epoch)
        if last_model is not None:
            self.folder.write_weights("last", snapshot(last_model))
        self.folder.write_metrics(history.lines)
        self.folder.write_metadata(self._metadata)
