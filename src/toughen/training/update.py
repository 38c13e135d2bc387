"""One update of the weights: attack, losses, backward pass and optimiser step. It knows no part by name."""

import logging
import math
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from toughen.config import Config
from toughen.data import BatchLoader, CropAndFlip, RawBatch, class_margins, to_pixels
from toughen.engine import Engine, TrainingForward, release_graphs
from toughen.evaluation import DIAGNOSED_IMAGES, adversary_engine
from toughen.methods import Batch, Climb, Context, Meter, Method, Part, Step
from toughen.models import BuiltInNetwork, parse_model_name
from toughen.threats import Threat
from toughen.training.optimizers import make_optimizer
from toughen.utils.distributed import Ranks
from toughen.utils.errors import ToughenError
from toughen.utils.mps import is_out_of_memory
from toughen.utils.random import derive_seed, generator, seeded

log = logging.getLogger("toughen")

_PASSES_OF_UPDATE = 1.5  # it takes three, but twice as long to compile as an attack


@dataclass
class _Attempt:
    """The stages of an update that are done. After running out of memory, it goes on from there."""

    logged: Meter  # as it was after the last of those stages
    exchanges: int  # the ranks' count of them, but for those that a new attempt would make again
    adversarial_images: Tensor | None = None
    prepared_parts: set[str] = field(default_factory=set)


class _BufferBackup:
    """Copies of buffers such as BatchNorm's statistics. Every update makes them, in one call for each dtype."""

    def __init__(self, buffers: Iterable[Tensor]) -> None:
        by_dtype = defaultdict(list)
        for buffer in buffers:
            by_dtype[buffer.dtype].append(buffer.data)  # unseen by autograd, where an earlier pass may hold it
        self._groups = [(group, [buffer.clone() for buffer in group]) for group in by_dtype.values()]

    def save(self) -> None:
        for buffers, copies in self._groups:
            torch._foreach_copy_(copies, buffers)

    def restore(self) -> None:
        for buffers, copies in self._groups:
            torch._foreach_copy_(buffers, copies)


class Updater:
    """Holds the model, the method's parts and the optimiser, and changes the weights by one batch at a time.

    Args:
        model: In train mode, on the loader's device.
        method: Its parts are set up here.
        loader: The training data.
        config: The run's settings.
        ranks: Each takes its share of every batch.
        total_updates: Of the run, or None if it ends by the clock. They tell whether compiling will pay.
    """

    def __init__(
        self,
        model: nn.Module,
        method: Method,
        loader: BatchLoader,
        config: Config,
        ranks: Ranks,
        total_updates: int | None,
    ) -> None:
        self.model = model
        self.method = method
        self._loader = loader
        self._config = config
        self._ranks = ranks
        self._total_updates = total_updates
        self._forwards: list[TrainingForward] = []

        self.engine = self._make_engine(model)
        loader.require_outputs(self.engine.classes)
        self._margins = None
        if config.balance:
            self._margins = class_margins(loader.labels, self.engine.classes).to(loader.device)
        self.forward = self._make_forward(self.engine, method.needs.features)
        if method.adversary.attacks and config.eps > 0:
            images = loader.first(DIAGNOSED_IMAGES)
            self.engine = adversary_engine(self.engine, images, config.threat, may_mask=not _is_built_in(config))
        self.attack_engine = self.engine.expecting(method.adversary.attack_passes * self._expected_images())
        # Adversaries share a stream's name, so that swapping one for another keeps the random starts.
        part_streams = ["adversary", "objective", *(f"addon {addon.name}" for addon in method.addons)]
        self._generators = {name: generator(loader.device, config.seed, name) for name in ["views", *part_streams]}
        for part, stream in zip(method.parts, part_streams, strict=True):
            part.context = self._make_context(self._generators[stream])
            part.setup(part.context)
        part_parameters = [parameter for part in method.parts for parameter in part.parameters()]
        self.optimizer = make_optimizer(model, part_parameters, config)
        self._buffer_backup = _BufferBackup(self._buffers())

    def _make_engine(self, model: nn.Module) -> Engine:
        images_a_rank = math.ceil(self._config.batch_size / self._ranks.count)
        example = self._loader.first(images_a_rank).pixels().repeat(self.method.needs.views, 1, 1, 1)
        return Engine(model, example, self._config.engine, self._loader.classes)

    def _expected_images(self) -> float:
        """Return about how many images this rank learns from in the whole run."""
        views = self.method.needs.views
        if self._total_updates is not None:
            return self._total_updates * views * self._config.batch_size / self._ranks.count
        assert self._config.minutes is not None
        passes_an_image = self.method.forward_passes / (views * self.method.adversary.replays)
        return 60 * self._config.minutes / (passes_an_image * self.engine.pass_seconds)

    def _make_forward(self, engine: Engine, feature_layer: str | None) -> TrainingForward:
        engine = engine.expecting(_PASSES_OF_UPDATE * self._expected_images())
        forward = TrainingForward(engine, feature_layer, any_derivative=bool(self.method.needs.higher_order))
        self._forwards.append(forward)
        return forward

    def _make_context(self, part_generator: torch.Generator) -> Context:
        updater = weakref.proxy(self)  # a cycle would hold the CUDA graphs' memory after the run
        return Context(
            self.model,
            self.engine.classes,
            self._config.threat,
            example=self.engine.probe,
            features=self.forward.features,
            images=self._loader.distinct,
            padding=self._config.augment.crop,
            tune=lambda module: updater._make_forward(updater._make_engine(module), None),
            generator=part_generator,
            ranks=self._ranks,
        )

    def reseed(self, *key: object) -> None:
        """Seed every random stream from `key`. So they have no state to store, and a run resumes on any device."""
        for name, stream in self._generators.items():
            stream.manual_seed(derive_seed(self._config.seed, name, *key))

    def make_batch(self, raw: RawBatch, progress: float, meter: Meter) -> Batch:
        """Return the augmented images of a batch, as the parts see them."""
        views = self.method.needs.views
        if views > 1:
            raw = RawBatch(*(tensor.repeat_interleave(views, 0) for tensor in raw))
        view = CropAndFlip.draw(self._config.augment, len(raw.rows), self._generators["views"])
        clean = to_pixels(view.apply(raw.images), self.engine.dtype)
        batch = Batch(raw.rows, view, clean, raw.labels, progress, meter, views)
        for part in self.method.parts:
            batch.clean = part.augment(batch)
        return batch

    def update(self, batch: Batch, threat: Threat, learning_rate: float, updates_done: int) -> tuple[Step, Tensor]:
        """Update the weights, and return the update's passes and its loss.

        If the device runs out of memory, it first gives up its CUDA graphs. If that is not enough, the batch runs
        in more micro-batches from then on (gradient accumulation).
        """
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate
        self._buffer_backup.save()
        attempt = _Attempt(batch.meter.copy(), self._ranks.exchanges)
        while True:
            try:
                step, loss = self._learn(batch, threat, updates_done, attempt)
                break
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                if self._ranks.exchanges > attempt.exchanges:  # the other ranks have gone on, so it is too late
                    fix = f"resume with --set engine.split={2 * self.engine.split}"
                    raise ToughenError(f"The device ran out of memory; {fix}.") from None
            if not release_graphs():
                self._split_further(len(batch.y))
            # The failed attempt must leave no trace in the gradients, BatchNorm's statistics or the metrics.
            self.optimizer.zero_grad()
            self._buffer_backup.restore()
            batch.meter.restore(attempt.logged)
            if attempt.adversarial_images is None:
                self.reseed(updates_done, self._ranks.rank)
        for part in self.method.parts:
            part.after_update(step)
        self._ranks.follow_leader(self._buffers())
        return step, loss

    def _buffers(self) -> Iterator[Tensor]:
        for forward in self._forwards:
            yield from forward.module.buffers()

    def _split_further(self, images: int) -> None:
        if images < 4 * self.engine.split:
            raise ToughenError("The device runs out of memory even on two images; use a smaller model or images.")
        for forward in self._forwards:
            forward.split_further()
        log.warning("The device ran out of memory, so each batch now runs in %d pieces.", self.engine.split)

    def _learn(self, batch: Batch, threat: Threat, updates_done: int, attempt: _Attempt) -> tuple[Step, Tensor]:
        method = self.method
        key = (self._config.seed, updates_done, self._ranks.rank)
        if attempt.adversarial_images is None:
            with self.engine.pinned(), seeded(self.engine.device, *key, "attack"):
                attempt.adversarial_images = self._perturb(batch, threat, check_range=updates_done == 0)
            attempt.logged = batch.meter.copy()
            attempt.exchanges = self._ranks.exchanges
        adversarial_images = attempt.adversarial_images

        def new_step(track_statistics: bool) -> Step:
            for forward in self._forwards:
                forward.begin()
            step_key = (*key, track_statistics)
            return Step(
                batch, adversarial_images, self.forward, method.needs, step_key, track_statistics, self._margins
            )

        def objective_loss() -> Tensor:
            probe_step = new_step(track_statistics=False)
            return self._ranks.probe(self.optimizer, partial(_total_loss, [method.objective], probe_step))

        with ExitStack() as stack:
            for part in method.parts:
                stack.enter_context(part.around_update(batch, objective_loss))
            step = new_step(track_statistics=True)
            for part in method.parts:
                if part.name not in attempt.prepared_parts:
                    exchanges_before = self._ranks.exchanges
                    part.prepare(step)
                    attempt.exchanges += self._ranks.exchanges - exchanges_before
                    attempt.prepared_parts.add(part.name)
                    attempt.logged = batch.meter.copy()
            loss = self._ranks.backward(self.optimizer, partial(_total_loss, method.parts, step))
            self.optimizer.step()
            self.optimizer.zero_grad()
        return step, loss

    def _perturb(self, batch: Batch, threat: Threat, check_range: bool) -> Tensor:
        adversary = self.method.adversary
        passes_before = self.engine.passes.backward
        images = adversary.perturb(batch, self.attack_engine, self.method.objective, threat)
        if not adversary.counts_steps:
            batch.log("backward_passes", (self.engine.passes.backward - passes_before) / len(batch.y))
        has_right_shape = isinstance(images, Tensor) and images.shape == batch.clean.shape
        if not has_right_shape or (check_range and ((images < 0) | (images > 1)).any()):
            raise ToughenError(
                f"{adversary.name} must return images in [0, 1] with the batch's shape; "
                "end it with threat.project(batch.clean, images)."
            )
        if images.requires_grad and self.engine.bypass:
            # The adversary wants the gradient that the update would leave on its images, which is masked.
            climb = Climb.cross_entropy(batch, self.engine)
            images = images.detach()
            images.grad = self.engine.gradient(images, climb.loss, climb.target).gradient
        return images


def _is_built_in(config: Config) -> bool:
    """Return whether the model is one of toughen's own networks, which mask no gradient."""
    return isinstance(parse_model_name(config.model or ""), BuiltInNetwork)


def _total_loss(parts: Iterable[Part[Any]], step: Step) -> Tensor:
    terms = []
    for part in parts:
        term = part.loss(step)
        if term is None:
            continue
        if not isinstance(term, Tensor) or term.dim():
            raise ToughenError(
                f"The loss of {part.name} is not a tensor of one number; return its mean over the batch."
            )
        terms.append(term)
    if not any(term.requires_grad for term in terms):
        raise ToughenError("The method has no loss to learn from; give its objective a `loss` of the logits.")
    return torch.stack(terms).sum()
