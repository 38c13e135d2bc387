"""The one training loop. It knows no part by name."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from toughen.data import Feed, Raw, View, to_pixels
from toughen.engine import Engine, UpdatePass, start_training
from toughen.errors import ToughenError
from toughen.methods import Batch, Context, Meter, Method, Step
from toughen.randomness import derive_seed, generator, seeded
from toughen.training.config import Config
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


class Trainer:
    """Trains `model` in place. Model and data are already on the device."""

    def __init__(self, model: nn.Module, method: Method, data: Feed, config: Config) -> None:
        self.model, self.method, self.data, self.config = start_training(model), method, data, config
        self.sizes = batch_sizes(len(data), config.batch_size)
        self.updates, self.updates_done = config.epochs * len(self.sizes), 0
        self.optimizer = make_optimizer(model, config)
        passes = config.epochs * len(data) * (method.adversary.gradient_steps + 1)
        self.engine = Engine(model, data.first(config.batch_size).pixels(), config.engine, passes)
        data.require_labels_below(self.engine.classes)
        self.update_pass = UpdatePass(self.engine, method.feature_layer)
        self.average = WeightAverage(model, config.average) if config.average else None
        # Adversaries share a stream's name, so that swapping one for another keeps the random starts.
        streams = ["order", "views", "adversary", "objective", *(addon.name for addon in method.addons)]
        self._generators = {name: generator(self.engine.device, config.seed, name) for name in streams}
        for part, stream in zip(method.parts, streams[2:], strict=True):
            source = self._generators[stream]
            part.setup(Context(model, self.engine.classes, config.threat, self.update_pass.features, source))

    @property
    def epochs_done(self) -> int:
        return self.updates_done // len(self.sizes)

    def train_epoch(self, advance: Callable[[float], None]) -> dict[str, float]:
        """Returns the means of what the loop and the parts logged."""
        for name, source in self._generators.items():
            source.manual_seed(derive_seed(self.config.seed, name, self.epochs_done))
        meter = Meter()
        for raw in self.data.epoch(self.sizes, self._generators["order"]):
            self.update(raw, meter)
            if self.updates_done % _UPDATES_BETWEEN_CHECKS == 0:
                self._require_finite(meter)
            advance(1)
        self._require_finite(meter, *self.model.parameters())
        return meter.means() | {"lr": self.optimizer.param_groups[0]["lr"]}

    def update(self, raw: Raw, meter: Meter) -> None:
        config, method, key = self.config, self.method, (self.config.seed, self.updates_done)
        view = View.draw(config.augment, len(raw.index), self._generators["views"])
        clean = to_pixels(view.apply(raw.images), self.engine.dtype)
        batch = Batch(raw.index, view, clean, raw.labels, self.updates_done / self.updates, meter)
        threat = config.threat.scaled(min(1, (self.updates_done + 1) / (config.eps_warmup * self.updates or 1)))

        with self.engine.pinned(), seeded(self.engine.device, *key, "attack"):
            adversarial = method.adversary.perturb(batch, self.engine, method.objective, threat)

        self.update_pass.begin()
        step = Step(batch, adversarial, self.update_pass, method.learns_from_clean, key)
        for part in method.parts:
            part.prepare(step)
        loss = torch.stack([term for part in method.parts if (term := part.loss(step)) is not None]).sum()
        loss.backward()
        for group in self.optimizer.param_groups:
            group["lr"] = config.lr * rate_factor(config.schedule, self.updates_done, self.updates)
        self.optimizer.step()
        self.optimizer.zero_grad()
        if self.average:
            self.average.update(self.updates_done)
        self.updates_done += 1

        batch.log("loss", loss)
        batch.log("train_accuracy", (step.adversarial.logits.argmax(1) == batch.y).float().mean())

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
        return {"model": self.model, "optimizer": self.optimizer, **average, **parts}

    def state_dict(self) -> dict[str, Any]:
        """Between epochs. Generators have no state to store, as each epoch seeds them."""
        return {"updates": self.updates_done} | {name: it.state_dict() for name, it in self._stateful().items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.updates_done = state["updates"]
        for name, holder in self._stateful().items():
            holder.load_state_dict(state[name])
