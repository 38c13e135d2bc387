"""The one training loop. It knows no part by name."""

import math
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from toughen.data import Feed, Raw, View, to_pixels
from toughen.engine import Engine, UpdatePass, recordable, start_training
from toughen.errors import ToughenError
from toughen.methods import Batch, Context, Meter, Method, Part, Step
from toughen.randomness import derive_seed, generator, seeded
from toughen.threats import Threat
from toughen.training.config import Config
from toughen.training.guards import IMAGES, Guard
from toughen.training.optimization import WeightAverage, make_optimizer, rate_factor

_UPDATES_BETWEEN_CHECKS = 50  # reading the loss makes the host wait for a GPU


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
    """Trains `model` in place. It is already on the data's device."""

    def __init__(self, model: nn.Module, method: Method, data: Feed, config: Config) -> None:
        self.model, self.method, self.data, self.config = start_training(model), method, data, config
        self.sizes, adversary = batch_sizes(len(data), config.batch_size), method.adversary
        self.updates, self.updates_done = config.epochs * len(self.sizes) * adversary.replays, 0
        self.engine = self._engine(model, adversary.gradient_steps + 1)
        data.require_outputs(self.engine.classes)
        self._passes: list[UpdatePass] = []
        self.update_pass = self._tuned(self.engine, method.needs.features)
        self.average = WeightAverage(model, config.average) if config.average else None
        models = [model, self.average.model] if self.average else [model]
        self.guard = Guard(self.engine, models, data.first(IMAGES), config.threat, adversary.gradient_steps <= 2)
        # Adversaries share a stream's name, so that swapping one for another keeps the random starts.
        streams = ["order", "views", "adversary", "objective", *(f"addon {addon.name}" for addon in method.addons)]
        self._generators = {name: generator(self.engine.device, config.seed, name) for name in streams}
        for part, stream in zip(method.parts, streams[2:], strict=True):
            part.context = self._context(self._generators[stream])
            part.setup(part.context)
        self.optimizer = make_optimizer(model, [it for part in method.parts for it in part.parameters()], config)

    def _engine(self, model: nn.Module, passes_an_update: int) -> Engine:
        images = self.data.first(self.config.batch_size).pixels().repeat(self.method.needs.views, 1, 1, 1)
        return Engine(model, images, self.config.engine, self.updates * len(images) * passes_an_update)

    def _tuned(self, engine: Engine, layer: str | None) -> UpdatePass:
        self._passes.append(UpdatePass(engine, layer, any_derivative=self.method.has_own_parts))
        return self._passes[-1]

    def _context(self, source: torch.Generator) -> Context:
        return Context(
            self.model,
            self.engine.classes,
            self.config.threat,
            example=self.engine.probe,
            features=self.update_pass.features,
            images=self.data.distinct,
            padding=self.config.augment.crop,
            tune=lambda module: self._tuned(self._engine(module, 1), None),
            generator=source,
        )

    @property
    def epochs_done(self) -> int:
        return self.updates_done * self.config.epochs // self.updates

    def train_epoch(self, advance: Callable[[float], None]) -> dict[str, float]:
        """Returns the means of what the loop and the parts logged. It ends early if the guard has a warning."""
        for name, source in self._generators.items():
            source.manual_seed(derive_seed(self.config.seed, name, self.epochs_done))
        meter = Meter()
        batches = (self.batch(raw, meter) for raw in self.data.epoch(self.sizes, self._generators["order"]))
        for batch in (batch for batch in batches for _ in range(self.method.adversary.replays)):
            self.update(batch)
            advance(1)
            if self.guard.warning:
                break
        self._require_finite(meter, *self.model.parameters())
        return meter.means() | {"lr": self.optimizer.param_groups[0]["lr"]}

    def batch(self, raw: Raw, meter: Meter) -> Batch:
        views = self.method.needs.views
        index, images, y = (tensor.repeat_interleave(views, 0) for tensor in raw) if views > 1 else raw
        view = View.draw(self.config.augment, len(index), self._generators["views"])
        clean = to_pixels(view.apply(images), self.engine.dtype)
        batch = Batch(index, view, clean, y, self.updates_done / self.updates, meter, views)
        for part in self.method.parts:
            batch.clean = part.augment(batch)
        return batch

    def update(self, batch: Batch) -> None:
        with recordable(self.engine.device):
            self._update(batch)

    def _update(self, batch: Batch) -> None:
        config, method, key = self.config, self.method, (self.config.seed, self.updates_done)
        threat = config.threat.scaled(min(1, (self.updates_done + 1) / (config.eps_warmup * self.updates or 1)))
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
            for group in self.optimizer.param_groups:
                group["lr"] = config.lr * rate_factor(config.schedule, self.updates_done, self.updates)
            self.optimizer.step()
            self.optimizer.zero_grad()
        for part in method.parts:
            part.after_update(step)
        if self.average:
            self.average.update(self.updates_done)
        self.updates_done += 1

        right = step.adversarial.logits.argmax(1) == batch.y
        batch.log("loss", loss)
        batch.log("train_accuracy", right.float().mean())
        last = self.updates_done == self.updates
        if last or self.updates_done % _UPDATES_BETWEEN_CHECKS == 0:
            self._require_finite(batch.meter)
        with seeded(self.engine.device, *key, "guard"):
            self.guard.watch(step, right, threat, self.updates_done, last)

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

    def _require_finite(self, meter: Meter, *weights: Tensor) -> None:
        broken = [name for name, mean in meter.means().items() if not math.isfinite(mean)]
        if broken or not all(weight.isfinite().all() for weight in weights):
            raise ToughenError(
                f"The {(broken or ['loss'])[0].replace('_', ' ')} became NaN or infinite within "
                f"{self.updates_done} updates; lower the learning rate (now {self.config.lr:g}), or look "
                "for a division by zero in the model."
            )

    def _stateful(self) -> dict[str, Any]:
        average = {"average": self.average.model} if self.average else {}
        parts = {f"part.{part.name}": part for part in self.method.parts}
        return {"model": self.model, "optimizer": self.optimizer, "guard": self.guard, **average, **parts}

    def state_dict(self) -> dict[str, Any]:
        """Between epochs. Generators have no state to store, as each epoch seeds them."""
        return {"updates": self.updates_done} | {name: it.state_dict() for name, it in self._stateful().items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.updates_done = state["updates"]
        for name, holder in self._stateful().items():
            holder.load_state_dict(state[name])
