"""The one training loop. It knows no part by name."""

import io
import logging
import math
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from toughen.config.schema import Config
from toughen.data import BatchLoader, CropAndFlip, RawBatch, to_pixels
from toughen.engine import Engine, TrainingForward, recordable
from toughen.methods import Batch, Context, EpochEnd, Meter, Method, Part, Step
from toughen.threats import Threat
from toughen.training.collapse import IMAGES, Guard
from toughen.training.optimizers import WeightAverage, make_optimizer, rate_factor
from toughen.utils.distributed import Ranks
from toughen.utils.errors import ToughenError
from toughen.utils.modules import start_training
from toughen.utils.random import derive_seed, generator, seeded

log = logging.getLogger("toughen")

_UPDATES_BETWEEN_CHECKS = 50  # reading the loss makes the host wait for a GPU
_CLOCK_TICKS = 10**6
_COUNTERS = ("epochs_done", "batches_done", "updates_done", "clock", "finished")


def batch_sizes(count: int, size: int) -> list[int]:
    """Full batches, then the rest. A short rest is evened out with the one before, for BatchNorm's sake."""
    full, rest = divmod(count, size)
    if full and rest == 1 and size == 2:
        return [2] * (full - 1) + [3]
    if full and 0 < rest < size / 2:
        return [size] * (full - 1) + [(size + rest + 1) // 2, (size + rest) // 2]
    return [size] * full + [rest] * (rest > 0)


def _total(parts: Iterable[Part[Any]], step: Step) -> Tensor:
    terms = {part.name: term for part in parts if (term := part.loss(step)) is not None}
    for name, term in terms.items():
        if not isinstance(term, Tensor) or term.dim():
            raise ToughenError(f"The loss of {name} is not a tensor of one number; return its mean over the batch.")
    if not any(term.requires_grad for term in terms.values()):
        raise ToughenError("The method has no loss to learn from; give its objective a `loss` of the logits.")
    return torch.stack(list(terms.values())).sum()


class Trainer:
    """Trains `model` in place. It is already on the data's device. Each rank takes its share of every batch."""

    def __init__(
        self, model: nn.Module, method: Method, data: BatchLoader, config: Config, ranks: Ranks | None = None
    ) -> None:
        self.model, self.method, self.data, self.config = start_training(model), method, data, config
        self.sizes, adversary, self.ranks = (
            batch_sizes(len(data), config.batch_size),
            method.adversary,
            ranks or Ranks(),
        )
        if self.ranks.count > 1 and min(self.sizes) < 2 * self.ranks.count:
            raise ToughenError(
                f"A batch of {min(self.sizes)} is too small for {self.ranks.count} processes; the batch size "
                f"counts all of them, so raise it to {4 * self.ranks.count} or more."
            )
        self.updates = config.epochs * len(self.sizes) * adversary.replays if config.epochs else _CLOCK_TICKS
        self.clock = None if config.epochs else 0.0  # under a time budget: the share of it that is used
        self.epochs_done = self.batches_done = self.updates_done = 0
        self.finished, self.meter = False, Meter()
        self.ranks.follow_leader(model.state_dict().values())
        self.engine = self._engine(model, adversary.gradient_steps + 1)
        data.require_outputs(self.engine.classes)
        self._passes: list[TrainingForward] = []
        self.update_pass = self._tuned(self.engine, method.needs.features)
        self.average = WeightAverage(model, config.average) if config.average else None
        self.kept = self.average.model if self.average else model  # what the run delivers
        models, weak = list(dict.fromkeys([model, self.kept])), adversary.gradient_steps <= 2
        self.guard = Guard(self.engine, models, data.first(IMAGES), config.threat, weak, self.ranks)
        # Adversaries share a stream's name, so that swapping one for another keeps the random starts.
        streams = ["views", "adversary", "objective", *(f"addon {addon.name}" for addon in method.addons)]
        self._generators = {name: generator(self.engine.device, config.seed, name) for name in streams}
        for part, stream in zip(method.parts, streams[1:], strict=True):
            part.context = self._context(self._generators[stream])
            part.setup(part.context)
        self.optimizer = make_optimizer(model, [it for part in method.parts for it in part.parameters()], config)

    def _engine(self, model: nn.Module, passes_an_update: int) -> Engine:
        config, views = self.config, self.method.needs.views
        images = self.data.first(-(-config.batch_size // self.ranks.count)).pixels().repeat(views, 1, 1, 1)
        return Engine(
            model, images, config.engine, self.updates * len(images) * passes_an_update * bool(config.epochs)
        )

    def _tuned(self, engine: Engine, layer: str | None) -> TrainingForward:
        self._passes.append(TrainingForward(engine, layer, any_derivative=self.method.needs.higher_order))
        return self._passes[-1]

    def _context(self, source: torch.Generator) -> Context:
        me = weakref.proxy(self)  # a cycle would hold the graphs' GPU memory after the run
        return Context(
            self.model,
            self.engine.classes,
            self.config.threat,
            example=self.engine.probe,
            features=self.update_pass.features,
            images=self.data.distinct,
            padding=self.config.augment.crop,
            tune=lambda module: me._tuned(me._engine(module, 1), None),
            generator=source,
            ranks=self.ranks,
        )

    @property
    def progress(self) -> float:
        """The share of the run that is done."""
        return self.updates_done / self.updates if self.clock is None else self.clock

    @property
    def _position(self) -> int:
        """Of the present update in the schedule, which has `updates` places."""
        return self.updates_done if self.clock is None else min(int(self.clock * self.updates), self.updates - 1)

    def _reseed(self, *key: object) -> None:
        # So generators have no state to store, and a run resumes on any device.
        for name, source in self._generators.items():
            source.manual_seed(derive_seed(self.config.seed, name, self.updates_done, *key))

    def rest_of_epoch(self) -> Iterator[None]:
        """Yields after each batch, when `state_dict` is whole. It ends early if the run does."""
        order, ranks = generator("cpu", self.config.seed, "order", self.epochs_done), self.ranks
        for raw in () if self.finished else self.data.epoch(self.sizes, order, self.batches_done, ranks):
            self._reseed(ranks.rank)
            ranks.share = len(raw.labels) / self.sizes[self.batches_done]
            batch = self.batch(raw, self.meter)
            for _ in range(self.method.adversary.replays):
                if not self.finished:
                    self.update(batch)
            self.batches_done += 1
            yield
            if self.finished:
                return

    def means(self) -> dict[str, float]:
        """Over the epoch so far, of what the loop and the parts have logged."""
        return self._finite_means(self.meter, *self.model.parameters()) | {
            "lr": self.optimizer.param_groups[0]["lr"]
        }

    def end_epoch(self, means: dict[str, float], accuracy: Callable[[str], float]) -> None:
        self.epochs_done, self.batches_done, self.meter = self.epochs_done + 1, 0, Meter()
        self._reseed("all ranks")
        for part in self.method.parts:
            part.end_epoch(EpochEnd(self.epochs_done, means, accuracy))

    def batch(self, raw: RawBatch, meter: Meter) -> Batch:
        views = self.method.needs.views
        index, images, y = (tensor.repeat_interleave(views, 0) for tensor in raw) if views > 1 else raw
        view = CropAndFlip.draw(self.config.augment, len(index), self._generators["views"])
        clean = to_pixels(view.apply(images), self.engine.dtype)
        batch = Batch(index, view, clean, y, self.progress, meter, views)
        for part in self.method.parts:
            batch.clean = part.augment(batch)
        return batch

    def update(self, batch: Batch) -> None:
        config, key = self.config, (self.config.seed, self.updates_done, self.ranks.rank)
        threat = config.threat.scaled(min(1, (self._position + 1) / (config.eps_warmup * self.updates or 1)))
        with recordable(self.engine.device):
            step, loss = self._within_memory(partial(self._learn, batch, threat, key), len(batch.y))
            for part in self.method.parts:
                part.after_update(step)
            self.ranks.follow_leader(buffer for it in self._passes for buffer in it.module.buffers())
            if self.average:
                self.average.update(self.updates_done)
            last = self._position + 1 == self.updates
            self.updates_done += 1

            right = step.adversarial.logits.argmax(1) == batch.y
            batch.log("loss", loss)
            batch.log("train_accuracy", right.float().mean())
            if last or self.updates_done % _UPDATES_BETWEEN_CHECKS == 0:
                self._finite_means(batch.meter)
            with seeded(self.engine.device, *key, "guard"):
                self.guard.watch(step, right, threat, self.updates_done, last)
            self.finished = last or self.guard.warning is not None

    def _within_memory(self, work: Callable[[], tuple[Step, Tensor]], images: int) -> tuple[Step, Tensor]:
        while True:
            exchanges = self.ranks.exchanges
            try:
                return work()
            except torch.OutOfMemoryError:
                if self.ranks.exchanges > exchanges:  # the others have gone on, so it cannot be done again
                    raise ToughenError(
                        f"The device ran out of memory; resume with --set engine.split={2 * self.engine.split}."
                    ) from None
                if images < 4 * self.engine.split:
                    raise ToughenError(
                        "The device runs out of memory even on two images; use a smaller model or image size."
                    ) from None
            self.optimizer.zero_grad()
            self._reseed(self.ranks.rank)
            for it in self._passes:
                it.split_further()
            log.warning("The device ran out of memory, so each batch now runs in %d pieces.", self.engine.split)

    def _learn(self, batch: Batch, threat: Threat, key: tuple[object, ...]) -> tuple[Step, Tensor]:
        method, groups = self.method, self.optimizer.param_groups
        with self.engine.pinned(), seeded(self.engine.device, *key, "attack"):
            adversarial = self._perturb(batch, threat)

        def new_step(tracks: bool) -> Step:
            for passes in self._passes:
                passes.begin()
            return Step(batch, adversarial, self.update_pass, method.needs, (*key, tracks), tracks)

        with ExitStack() as stack:
            for part in method.parts:
                stack.enter_context(part.around_update(batch, lambda: _total([method.objective], new_step(False))))
            step = new_step(True)
            for part in method.parts:
                part.prepare(step)
            loss = _total(method.parts, step)
            loss.backward()
            self.ranks.average_gradients(it for group in groups for it in group["params"])
            for group in groups:
                group["lr"] = self.config.lr * rate_factor(self.config.schedule, self._position, self.updates)
            self.optimizer.step()
            self.optimizer.zero_grad()
        return step, loss

    def _perturb(self, batch: Batch, threat: Threat) -> Tensor:
        adversary, before = self.method.adversary, self.engine.passes.backward
        images = adversary.perturb(batch, self.engine, self.method.objective, threat)
        if not adversary.counts_steps:
            batch.log("backward_passes", (self.engine.passes.backward - before) / len(batch.y))
        fits = isinstance(images, Tensor) and images.shape == batch.clean.shape
        if not fits or (self.updates_done == 0 and bool(((images < 0) | (images > 1)).any())):
            raise ToughenError(
                f"{adversary.name} must return images in [0, 1] with the batch's shape; "
                "end it with threat.project(batch.clean, images)."
            )
        return images

    def _finite_means(self, meter: Meter, *weights: Tensor) -> dict[str, float]:
        means = Meter(self.ranks.gathered(meter.totals())).means()
        broken = [name for name, mean in means.items() if not math.isfinite(mean)]
        if broken or not all(weight.isfinite().all() for weight in weights):
            raise ToughenError(
                f"The {(broken or ['loss'])[0].replace('_', ' ')} became NaN or infinite within "
                f"{self.updates_done} updates; lower the learning rate (now {self.config.lr:g}), or look "
                "for a division by zero in the model."
            )
        return means

    def _stateful(self) -> dict[str, Any]:
        average = {"average": self.average.model} if self.average else {}
        parts = {f"part.{part.name}": part for part in self.method.parts if not part.per_rank}
        return {"model": self.model, "optimizer": self.optimizer, "guard": self.guard, **average, **parts}

    def state_dict(self) -> dict[str, Any]:
        """Between batches. Every rank must call it."""
        own = io.BytesIO()  # as bytes, so that no rank opens another's GPU
        torch.save({part.name: part.state_dict() for part in self.method.parts if part.per_rank}, own)
        state = {name: getattr(self, name) for name in _COUNTERS}
        state |= {"meters": self.ranks.gathered(self.meter.totals())}
        state["ranks"] = [
            torch.load(it, "cpu", weights_only=True) for it in map(io.BytesIO, self.ranks.gathered(own.getvalue()))
        ]
        return state | {name: it.state_dict() for name, it in self._stateful().items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in _COUNTERS:
            setattr(self, name, state[name])
        for name, holder in self._stateful().items():
            holder.load_state_dict(state[name])
        self.meter = Meter(state["meters"][self.ranks.rank :: self.ranks.count])
        for part in self.method.parts:
            if part.per_rank:
                part.load_state_dict(state["ranks"][self.ranks.rank % len(state["ranks"])][part.name])
