"""A run whose every choice is made: found finished, resumed, or begun."""

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from toughen.config.schema import Config
from toughen.data import BatchLoader, ImageSet, Splits
from toughen.methods import Method
from toughen.runs import RunFolder, RunMetadata
from toughen.training.budget import Budget
from toughen.training.checkpointer import Keeper, Record
from toughen.training.fit import Fit
from toughen.training.signals import Signals
from toughen.training.summary import describe
from toughen.training.trainer import Trainer
from toughen.utils.distributed import Ranks
from toughen.utils.errors import ToughenError
from toughen.utils.progress import say

log = logging.getLogger("toughen")


def _validation(splits: Splits, config: Config) -> tuple[ImageSet, ImageSet]:
    """The images to train on, and those that choose the checkpoint."""
    images = splits.train
    if not config.validation or splits.validation:
        return images, splits.validation if config.validation and splits.validation else images[:0]
    count = max(1, round(config.validation * len(images)))
    if len(images) - count < 2:
        raise ToughenError(f"A validation share of {config.validation:g} leaves too few images; lower it.")
    return images.hold_out(count, config.seed)


def _machine(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{torch.cpu.get_capabilities().get('cpu_name', 'CPU')}, {os.process_cpu_count()} cores"


@contextmanager
def _threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@dataclass
class Job:
    module: nn.Module
    method: Method
    splits: Splits
    config: Config
    facts: RunMetadata
    defaults: Mapping[str, Any]
    fine_tuning: bool

    def carry_out(
        self, folder: RunFolder | None, device: torch.device, ranks: Ranks, started: float, progress: bool
    ) -> Record:
        config, facts = self.config, self.facts
        shared = config.model_dump(exclude={"data": True, "weights": True, "device": True, "extra": {"data"}})
        ranks.require_same("settings, data or models", (shared, facts.data_fingerprint, facts.model_fingerprint))
        stored = folder and ranks.on_leader(partial(self._stored, folder))
        if folder and stored and stored.finished:
            say(f"{folder.path} is already finished; nothing was changed.", progress)
            return ranks.on_leader(lambda: Record(folder.metrics(), stored.best_epoch or 0, folder.weights()))
        facts.machine, facts.threads, facts.ranks = _machine(device), torch.get_num_threads(), ranks.count
        if stored and (stored.machine, stored.ranks) == (facts.machine, facts.ranks):
            # Both change the rounding, and the split changes BatchNorm's statistics too.
            facts.threads, split = stored.threads or facts.threads, config.engine.split or stored.split
            config = config.model_copy(update={"engine": config.engine.model_copy(update={"split": split})})
        budget, signals = Budget(60 * config.minutes, started) if config.minutes else None, Signals()
        train_set, held_out = _validation(self.splits, config)
        with signals.deferred(folder is not None), _threads(facts.threads), ExitStack() as stack:
            with signals.at_once(ranks.count == 1):
                feed = BatchLoader(train_set, device, self.splits.extra, config.extra.share)
                trainer = Trainer(self.module, self.method, feed, config, ranks)
            facts.classes, facts.split = trainer.engine.classes, trainer.engine.split
            facts.paths = {"update": trainer.update_pass.describe()}
            if self.method.adversary.attacks:
                facts.paths["attack"] = trainer.engine.describe()
            if folder:
                ranks.on_leader(partial(self._claim, folder, stack))
            say(describe(trainer, self.splits, len(held_out), self.fine_tuning), progress)
            keeper = Keeper(trainer, folder, facts, budget)
            Fit(trainer, held_out.to(device), keeper, budget, signals, progress).run()
        return keeper.record

    def _stored(self, folder: RunFolder) -> RunMetadata | None:
        """Those of this very run, if it is there."""
        folder.has_finished(self.config.tables(), self.facts, self.defaults)
        if not folder.is_run():
            return None
        # Not refused, or a script that builds its module without a seed could never resume.
        if (stored := folder.facts()).start_fingerprint != self.facts.start_fingerprint:
            log.warning("%s began from other weights than this module's; the stored run is used.", folder.path)
            self.facts.start_fingerprint = stored.start_fingerprint
        return stored

    def _claim(self, folder: RunFolder, stack: ExitStack) -> None:
        stack.enter_context(folder.claimed(self.config.tables(), self.facts, self.defaults))
        folder.write_membership(self.splits.record)
