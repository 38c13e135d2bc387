"""The one training loop: epochs of batches, then validation, with checkpoints and signals between batches."""

import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from toughen.config import Config
from toughen.data import BatchLoader, ImageSet, class_sizes, is_uneven
from toughen.engine import Engine, recordable
from toughen.evaluation import bypass_warning, short_run_warning, warning_to_store
from toughen.methods import Batch, EpochEnd, Meter, Method
from toughen.models import ModelInfo
from toughen.training.callbacks import Callback, TrainingState
from toughen.training.checkpointer import Checkpointer
from toughen.training.collapse import CHECKED_IMAGES, CollapseGuard
from toughen.training.events import CallbackFailed, Events
from toughen.training.history import History
from toughen.training.optimizers import WeightAverage
from toughen.training.schedule import ClockSchedule, EpochSchedule, Schedule, batch_sizes
from toughen.training.signals import DeferredSignals, Interrupted
from toughen.training.summary import describe_epoch
from toughen.training.update import Updater
from toughen.training.validation import Validator
from toughen.utils.distributed import Ranks
from toughen.utils.errors import ToughenError
from toughen.utils.modules import snapshot, start_training
from toughen.utils.progress import progress_bar, say
from toughen.utils.random import generator, seeded

_UPDATES_BETWEEN_NAN_CHECKS = 50  # reading the loss makes the host wait for a GPU
_FEWEST_USEFUL_UPDATES = 50
_MOST_STEPS_OF_WEAK_ATTACKS = 2


class Trainer:
    """Trains a model in place.

    Args:
        model: Already on the loader's device.
        method: The adversary, the objective and the add-ons.
        loader: The training data.
        validation: The images that choose the best epoch, on the device. Without them the last epoch is kept.
        config: Every setting, resolved.
        ranks: The training processes.
        started: When the command began, by `time.monotonic`. A time budget counts from there.
        check: Called after each epoch, before anything of it is stored. It may raise.
        callbacks: They get the run's events.
        info: What is known of the model before it is trained, for the copies that callbacks take.
    """

    def __init__(
        self,
        model: nn.Module,
        method: Method,
        loader: BatchLoader,
        validation: ImageSet | None,
        config: Config,
        ranks: Ranks,
        started: float,
        check: Callable[[], None] | None = None,
        callbacks: Sequence[Callback] = (),
        info: ModelInfo | None = None,
    ) -> None:
        self.model = start_training(model)
        self.method = method
        self.loader = loader
        self.config = config
        self.ranks = ranks
        self._check = check
        self.batch_sizes = batch_sizes(len(loader), config.batch_size)
        if ranks.count > 1 and min(self.batch_sizes) < 2 * ranks.count:
            raise ToughenError(
                f"A batch of {min(self.batch_sizes)} is too small for {ranks.count} processes; the batch size "
                f"counts all of them, so raise it to {4 * ranks.count} or more."
            )
        self.schedule = self._make_schedule(started)
        self.history = History()
        self.epochs_done = 0
        self.batches_done = 0  # of the present epoch
        self._meter = Meter()

        ranks.follow_leader(model.state_dict().values())
        self.updater = Updater(model, method, loader, config, ranks, self.schedule.total_updates)
        self.engine = self.updater.engine
        self._average = WeightAverage(model, config.average) if config.average else None
        self.final_model = self._average.model if self._average else model  # what the run delivers
        guarded = [model, self.final_model] if self._average else [model]
        has_weak_attack = method.adversary.gradient_steps <= _MOST_STEPS_OF_WEAK_ATTACKS
        sample = loader.first(CHECKED_IMAGES)
        draws_unevenly = not config.balance and is_uneven(class_sizes(loader.labels).values())
        self._guard = CollapseGuard(
            self.engine, guarded, sample, config.threat, has_weak_attack, draws_unevenly, ranks
        )

        self.validator = Validator(validation, config, method.adversary.attacks, ranks) if validation else None
        self._final_engine = self.engine
        if validation and self._average:
            example = validation[: config.batch_size].pixels()
            self._final_engine = Engine(
                self.final_model, example, config.engine, expected_classes=self.engine.classes
            )
        self._signals = DeferredSignals()
        self._checkpointer: Checkpointer | None = None
        self._events = Events(callbacks, self.engine.device, ranks)
        self._info = info or ModelInfo()
        self._stopped_at: float | None = None  # the share of the run after which a callback ended it
        self._is_finished = False

    def _make_schedule(self, started: float) -> Schedule:
        if self.config.epochs is None:
            assert self.config.minutes is not None
            return ClockSchedule(60 * self.config.minutes, started)
        return EpochSchedule(self.config.epochs * len(self.batch_sizes) * self.method.adversary.replays)

    def train(self, checkpointer: Checkpointer | None = None, progress: bool = False) -> History:
        """Train to the end of the schedule. With a checkpointer, resume from it and store the run."""
        self._checkpointer = checkpointer
        state = checkpointer.load() if checkpointer else None
        if state is not None:
            self.load_state_dict(state)
            say(
                f"Resuming in epoch {self.epochs_done + 1}, after {self.schedule.updates_done:,} updates.", progress
            )
        with self._signals.deferring() if checkpointer else nullcontext(), self._events.ending(self._state):
            self._send("on_start")
            if self._on_any_rank(self._events.has_failed):
                raise CallbackFailed
            try:
                self._train_epochs(progress)
            except Interrupted, CallbackFailed:
                if checkpointer and self._save(checkpointer, epoch_ended=False):
                    updates = self.schedule.updates_done
                    self._events.outcome = f"The run is stored in {checkpointer.folder.path}, and can be resumed."
                    say(f"Stopped after {updates:,} updates; the same command resumes.", progress)
                raise
            self._is_finished = True
            if checkpointer:
                self._store_finished_run(checkpointer)
        return self.history

    def _store_finished_run(self, checkpointer: Checkpointer) -> None:
        checkpointer.note_engine(self.engine.split, self.describe_paths())
        checkpointer.finish(self.history, self.final_model)
        path = checkpointer.failure.rescued_to if checkpointer.failure else checkpointer.folder.path
        if path is not None:
            self._events.outcome = f"The finished run is stored in {path}."
        if checkpointer.failure is None:
            self._send("on_checkpoint")

    def _train_epochs(self, progress: bool) -> None:
        with progress_bar("Training", 1 - self.schedule.fraction, progress) as advance:
            while True:
                self._train_rest_of_epoch(advance)
                if self._check is not None:
                    self._check()
                means = self._checked_means(self.model.parameters())
                means["lr"] = self.updater.optimizer.param_groups[0]["lr"]
                line = self._validate_and_record(means)
                say(describe_epoch(line, self.config, self.schedule.fraction), progress)
                self._send("on_epoch", line)
                if self._on_any_rank(self._events.wants_stop) and not self.schedule.done:
                    self._stop_after_epoch()
                if self.schedule.done:
                    return
                self._begin_next_epoch(means)
                self._between_batches(epoch_ended=True)

    def _train_rest_of_epoch(self, advance: Callable[[float], None]) -> None:
        if self.schedule.done:  # the run was stopped between its last update and its last validation
            return
        started = time.perf_counter() - self.history.epoch_seconds
        shown = self.schedule.fraction
        order = generator("cpu", self.config.seed, "order", self.epochs_done)
        for raw in self.loader.epoch(self.batch_sizes, order, self.batches_done, self.ranks):
            self.updater.reseed(self.schedule.updates_done, self.ranks.rank)
            self.ranks.share = len(raw.labels) / self.batch_sizes[self.batches_done]
            batch = self.updater.make_batch(raw, self.schedule.fraction, self._meter)
            for _ in range(self.method.adversary.replays):
                if not self.schedule.done:
                    self.update(batch)
            self.batches_done += 1
            self.history.epoch_seconds = time.perf_counter() - started
            self._between_batches(epoch_ended=False)
            advance(self.schedule.fraction - shown)
            shown = self.schedule.fraction
            if self.schedule.done:
                break
        if self.engine.device.type != "cpu":  # the host runs ahead of a GPU
            torch.accelerator.synchronize(self.engine.device)
            self.history.epoch_seconds = time.perf_counter() - started

    def update(self, batch: Batch) -> None:
        """Update the weights and their average on one batch, and watch for failure."""
        config = self.config
        schedule = self.schedule
        updates_before = schedule.updates_done
        threat = config.threat.scaled(schedule.radius_factor(config.eps_warmup))
        learning_rate = config.lr * schedule.learning_rate_factor(config.schedule)
        with recordable(self.engine.device):
            step, loss = self.updater.update(batch, threat, learning_rate, updates_before)
            if self._average:
                self._average.update(updates_before)
            schedule.step()

            is_right = step.predicted == batch.y
            batch.log("loss", loss)
            batch.log("train_accuracy", is_right.float().mean())
            if schedule.done or schedule.updates_done % _UPDATES_BETWEEN_NAN_CHECKS == 0:
                self._require_finite_means()
            with seeded(self.engine.device, config.seed, updates_before, self.ranks.rank, "guard"):
                self._guard.watch(step, is_right, threat, schedule.updates_done, schedule.done)
        if self._guard.warning is not None:
            schedule.stop()
        self._send("on_update", batch.meter.take_latest(lr=learning_rate, eps=threat.eps))

    def _require_finite_means(self) -> None:
        """Raise on every rank if any has logged a value that is not finite."""
        is_finite = all(math.isfinite(mean) for mean in self._meter.means().values())
        if self._on_any_rank(not is_finite):
            self._checked_means()

    def _checked_means(self, weights: Iterable[Tensor] = ()) -> dict[str, float]:
        """Return the epoch's means of what has been logged, once they and the weights are known to be finite."""
        means = Meter(self.ranks.gathered(self._meter.totals())).means()
        broken = [name for name, mean in means.items() if not math.isfinite(mean)]
        if not broken and not all(weight.isfinite().all() for weight in weights):
            broken = ["loss"]
        if broken:
            raise ToughenError(
                f"The {broken[0].replace('_', ' ')} became NaN or infinite within {self.schedule.updates_done} "
                f"updates; lower the learning rate (now {self.config.lr:g}), or look for a division by zero in "
                "the model."
            )
        return means

    def _validate_and_record(self, means: dict[str, float]) -> dict[str, Any]:
        """Add the epoch that has just ended to the history, and return its line."""
        schedule = self.schedule
        line: dict[str, Any] = {"epoch": self.epochs_done + 1, **means, "seconds": self.history.epoch_seconds}
        if self.validator:
            # Ranks must leave together, so only a single process may leave in the middle.
            with self._signals.interruptible() if self.ranks.count == 1 else nullcontext():
                line |= self.validator.figures(self._final_engine)
            if isinstance(schedule, ClockSchedule) and self.ranks.gathered_numbers(schedule.seconds_left)[0][0] < 0:
                schedule.stop()  # there is no time for another validation
        if schedule.done:
            line |= self._closing_entries()
        self.history.add_epoch(line, self.final_model)
        return line

    def _closing_entries(self) -> dict[str, Any]:
        """Return what the last line of the history says of the run as a whole."""
        updates = self.schedule.updates_done
        is_out_of_time = isinstance(self.schedule, ClockSchedule) and self._stopped_at is None
        warning = self._guard.warning
        if warning is None and is_out_of_time and updates < _FEWEST_USEFUL_UPDATES:
            warning = short_run_warning(updates)
        if warning is None and self.engine.bypass:
            warning = bypass_warning()
        stop = {} if self._stopped_at is None else {"stopped_at": self._stopped_at}
        return {**warning_to_store(warning), **stop}

    def _begin_next_epoch(self, means: dict[str, float]) -> None:
        self.epochs_done += 1
        self.batches_done = 0
        self._meter = Meter()
        self.updater.reseed(self.schedule.updates_done, "all ranks")
        for part in self.method.parts:
            part.end_epoch(EpochEnd(self.epochs_done, means, self._live_accuracy))

    def _live_accuracy(self, attacks: str) -> float:
        if self.validator is None:
            raise ToughenError("A part asks for the validation accuracy; give it Needs(validation=True).")
        return self.validator.accuracy(self.engine, attacks)

    def _between_batches(self, epoch_ended: bool) -> None:
        """Let the ranks agree on the time, and on whether to store the run or to stop it."""
        schedule = self.schedule
        checkpointer = self._checkpointer
        share_done = 0.0
        if isinstance(schedule, ClockSchedule):
            share_done = schedule.read_clock(self._seconds_to_end_run(schedule), after_batch=not epoch_ended)
        is_due = checkpointer is not None and checkpointer.is_due(epoch_ended)

        requests = (self._signals.received, self._events.wants_stop, self._events.has_failed)
        views = self.ranks.gathered_numbers(share_done, is_due, *requests)
        share_done, leader_is_due = views[0][:2]
        received, wants_stop, has_failed = (max(column) for column in list(zip(*views, strict=True))[2:])
        if isinstance(schedule, ClockSchedule):
            schedule.move_to(share_done)
        if wants_stop and not schedule.done:
            self._stop_early()
        self._signals.stop_on(int(received))
        if has_failed:
            raise CallbackFailed
        if checkpointer is not None and leader_is_due:
            self._save(checkpointer, epoch_ended)
        elif checkpointer is not None and epoch_ended:
            checkpointer.save_metrics(self.history)

    def _stop_early(self) -> None:
        """End the run as a callback has asked, with the check that its last update would have had."""
        schedule = self.schedule
        self._stopped_at = schedule.fraction
        schedule.stop()
        threat = self.config.threat.scaled(schedule.radius_factor(self.config.eps_warmup))
        with seeded(self.engine.device, self.config.seed, schedule.updates_done, self.ranks.rank, "last check"):
            self._guard.check(threat, schedule.updates_done, is_last=True)

    def _stop_after_epoch(self) -> None:
        """End the run with the epoch that has just been recorded."""
        self._stop_early()
        self.history.lines[-1] |= self._closing_entries()
        if not self.validator:  # the last weights are kept, and the guard may have put back earlier ones
            self.history.best_weights = snapshot(self.final_model)

    def _on_any_rank(self, is_true_here: bool) -> bool:
        return any(flag for (flag,) in self.ranks.gathered_numbers(is_true_here))

    def _send(self, event: str, metrics: Mapping[str, Any] | None = None) -> None:
        self._events.send(event, partial(self._state, in_batch=event == "on_update"), metrics)

    def _state(self, in_batch: bool = False) -> TrainingState:
        """Return the run as a callback sees it."""
        has_begun_epoch = in_batch or self.batches_done > 0
        return TrainingState(
            self.config,
            path=self._checkpointer.folder.path if self._checkpointer else None,
            rank=self.ranks.rank,
            epoch=self.epochs_done + 1 if has_begun_epoch else self.epochs_done,
            updates=self.schedule.updates_done,
            progress=self.schedule.fraction,
            best_epoch=self.history.best_epoch,
            finished=self._is_finished,
            _info=replace(self._info, history=list(self.history.lines), finished=self._is_finished),
            _model=self.final_model,
            _request_stop=self._events.request_stop,
        )

    def _seconds_to_end_run(self, schedule: ClockSchedule) -> float:
        """Return the time of the last check and validation. Until one has been timed, its passes are counted."""
        seconds = self._guard.check_seconds
        if self.validator:
            passes_a_batch = self.method.forward_passes * self.batch_sizes[0]
            estimate = schedule.batch_seconds * self.validator.forward_passes / passes_a_batch
            seconds += self.validator.seconds or estimate
        return seconds

    def _save(self, checkpointer: Checkpointer, epoch_ended: bool) -> bool:
        last_model = self.final_model if epoch_ended else None
        checkpointer.note_engine(self.engine.split, self.describe_paths())
        is_saved = checkpointer.save(self.state_dict(), self.history, last_model)
        if is_saved:
            self._send("on_checkpoint")
        return is_saved

    def describe_paths(self) -> dict[str, str]:
        """Return in words the backends that the update and the attack run on."""
        paths = {"update": self.updater.forward.describe()}
        if self.method.adversary.attacks:
            paths["attack"] = self.updater.attack_engine.describe_used()
        return paths

    def _stateful_objects(self) -> dict[str, Any]:
        """Return all that has a `state_dict` which is the same on every rank, by its key in a checkpoint."""
        objects: dict[str, Any] = {
            "model": self.model,
            "optimizer": self.updater.optimizer,
            "guard": self._guard,
            "record": self.history,
        }
        if self._average:
            objects["average"] = self._average.model
        return objects | {f"part.{part.name}": part for part in self.method.parts if not part.per_rank}

    def state_dict(self) -> dict[str, Any]:
        """Return all that resuming needs. Every rank must call it, between two batches."""
        own_parts = {part.name: part.state_dict() for part in self.method.parts if part.per_rank}
        rank_states = self.ranks.gathered_states({"parts": own_parts, "meter": self._meter.totals()})
        return {
            "epochs_done": self.epochs_done,
            "batches_done": self.batches_done,
            "stopped_at": self._stopped_at,
            "meters": [state["meter"] for state in rank_states],
            "ranks": [state["parts"] for state in rank_states],
            **self.schedule.state_dict(),
            **{key: holder.state_dict() for key, holder in self._stateful_objects().items()},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from a checkpoint, which another number of ranks may have written."""
        self.epochs_done = state["epochs_done"]
        self.batches_done = state["batches_done"]
        self._stopped_at = state.get("stopped_at")
        self._meter = Meter(state["meters"][self.ranks.rank :: self.ranks.count])
        self.schedule.load_state_dict(state)
        for key, holder in self._stateful_objects().items():
            holder.load_state_dict(state[key])
        rank_state = state["ranks"][self.ranks.rank % len(state["ranks"])]
        for part in self.method.parts:
            if part.per_rank:
                part.load_state_dict(rank_state[part.name])
