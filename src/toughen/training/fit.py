"""Epoch after epoch: train, validate, keep the best weights, and heed the clock and signals."""

import time
from functools import partial
from typing import Any

from toughen.attacks import parse_attacks
from toughen.data import ImageSet
from toughen.engine import Engine
from toughen.evaluation import Result, assess
from toughen.training.budget import Budget
from toughen.training.checkpointer import Keeper
from toughen.training.collapse import is_collapsed
from toughen.training.signals import Interrupted, Signals
from toughen.training.trainer import Trainer
from toughen.utils.modules import snapshot
from toughen.utils.progress import progress_bar, say

_VALIDATION_ATTACK = "pgd-10"
_VALIDATION_WORK = 14  # in forward passes for each image; about half of them leave early
_FEWEST_UPDATES = 50
_SHOWN = {
    "loss": "loss {:.3f}",
    "train_accuracy": "train accuracy {:.1%}",
    "backward_passes": "{:.1f} backward passes",
    "validation_clean": "validation clean {:.1%}",
    "validation_robust": "robust {:.1%}",
    "seconds": "{:.1f} s",
}


def _merit(line: dict[str, float]) -> float:
    # A constant model is as robust as its class is common, which can be more than any useful one is.
    if line.get("validation_collapsed"):
        return -1.0
    return line.get("validation_robust", line.get("validation_clean", 0.0))


def _assess(trainer: Trainer, engine: Engine, held_out: ImageSet, attacks: str) -> Result:
    chosen = parse_attacks(attacks) if attacks else []
    return assess(engine, held_out, chosen, trainer.config.threat, trainer.config.seed, ranks=trainer.ranks)


def _live_accuracy(trainer: Trainer, held_out: ImageSet, attacks: str) -> float:
    return _assess(trainer, trainer.engine, held_out, attacks).robust_accuracy


def _validate(trainer: Trainer, engine: Engine, held_out: ImageSet) -> dict[str, float]:
    attacks = _VALIDATION_ATTACK if trainer.method.adversary.attacks else ""
    result = _assess(trainer, engine, held_out, attacks)
    robust = {"validation_robust": result.robust_accuracy} if attacks else {}
    collapsed = {"validation_collapsed": True} if is_collapsed(result.predicted, held_out.labels.cpu()) else {}
    return {"validation_clean": result.clean_accuracy, **robust, **collapsed}


class Fit:
    def __init__(
        self,
        trainer: Trainer,
        held_out: ImageSet,
        keeper: Keeper,
        budget: Budget | None,
        signals: Signals,
        progress: bool,
    ) -> None:
        self.trainer, self.held_out, self.keeper = trainer, held_out, keeper
        self.budget, self.signals, self.progress = budget, signals, progress
        self.engine, self._validation_seconds = trainer.engine, 0.0
        if trainer.average and len(held_out):
            self.engine = Engine(
                trainer.kept, held_out[: trainer.config.batch_size].pixels(), trainer.config.engine
            )

    def run(self) -> None:
        trainer, keeper = self.trainer, self.keeper
        if keeper.resume():
            say(
                f"Resuming in epoch {trainer.epochs_done + 1}, after {trainer.updates_done:,} updates.",
                self.progress,
            )
        shown = trainer.progress
        try:
            with progress_bar("Training", 1 - shown, self.progress) as advance:
                while True:
                    started = time.perf_counter() - keeper.record.seconds
                    for _ in trainer.rest_of_epoch():
                        keeper.record.seconds = time.perf_counter() - started
                        advance(trainer.progress - shown)
                        shown = trainer.progress
                        self._pause()
                    means = trainer.means()
                    self._close_epoch(means, time.perf_counter() - started)
                    if trainer.finished:
                        break
                    trainer.end_epoch(means, partial(_live_accuracy, trainer, self.held_out))
                    self._pause(epoch_ended=True)
        except Interrupted:
            if keeper.checkpoint():
                say(f"Stopped after {trainer.updates_done:,} updates; the same command resumes.", self.progress)
            raise
        keeper.finish()

    def _pause(self, epoch_ended: bool = False) -> None:
        """Between batches, the ranks agree on the time, and on whether to store or stop."""
        trainer, keeper = self.trainer, self.keeper
        progress = self._by_clock(self.budget, epoch_ended) if self.budget else None
        views = trainer.ranks.gathered((progress, keeper.is_due(epoch_ended), self.signals.received))
        trainer.clock, due, _ = views[0]
        if received := max(signal for _, _, signal in views):
            self.signals.received = received
            raise Interrupted
        if due:
            keeper.checkpoint(epoch_ended)
        elif epoch_ended:
            keeper.show_history()

    def _by_clock(self, budget: Budget, epoch_ended: bool) -> float:
        """The run's progress. Until a validation has been timed, its passes are counted."""
        trainer = self.trainer
        work = (_VALIDATION_WORK if trainer.method.adversary.attacks else 1) * len(self.held_out)
        counted = budget.batch_seconds * work / (trainer.method.forward_passes * trainer.sizes[0])
        budget.closing = (self._validation_seconds or counted) + trainer.guard.seconds
        return budget.advanced(trainer.progress, not epoch_ended)

    def _close_epoch(self, means: dict[str, float], seconds: float) -> None:
        trainer, record, started = self.trainer, self.keeper.record, time.monotonic()
        line: dict[str, Any] = {"epoch": trainer.epochs_done + 1, **means, "seconds": seconds}
        if len(self.held_out):
            with self.signals.at_once(trainer.ranks.count == 1):
                line |= _validate(trainer, self.engine, self.held_out)
            self._validation_seconds = time.monotonic() - started
            if self.budget and trainer.ranks.gathered(self.budget.left)[0] < 0:  # no time for another
                trainer.finished = True
        if trainer.guard.warning:
            line["warning"] = trainer.guard.warning
        elif self.budget and trainer.finished and trainer.updates_done < _FEWEST_UPDATES:
            line["warning"] = (
                f"The time, start-up included, allowed only {trainer.updates_done} updates, so the model may "
                "have learned little; give it more minutes, in a new folder."
            )
        self.keeper.log_epoch(line)
        if _merit(line) >= max(map(_merit, record.history)):  # a tie goes to the later epoch
            record.best_epoch, record.best_weights = line["epoch"], snapshot(trainer.kept)
        figures = ", ".join(form.format(line[name]) for name, form in _SHOWN.items() if name in line)
        of = f" ({trainer.progress:.0%} of the time)" if self.budget else f"/{trainer.config.epochs}"
        say(f"Epoch {line['epoch']}{of}: {figures}", self.progress)
