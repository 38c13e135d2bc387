"""One frozen model that answers with logits and input gradients, as fast as the device allows."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple, Self, Unpack

import torch
from torch import Tensor, nn

from toughen.engine.backends.base import Backend, PlainBackend
from toughen.engine.backends.cuda.cuda_graphs import release_graphs
from toughen.engine.backends.select import BackendConfig, EngineSettings, choose_config
from toughen.engine.backends.verify import randomized_copy, report_fallback, verified_backend
from toughen.engine.bpda import BPDABackend, Bypass
from toughen.engine.finite_gradients import drop_non_finite_terms, extreme_images, mended, nudged
from toughen.engine.flat_edges import find_inset, speckled_images, without_outward_entries
from toughen.engine.microbatch import ActivationSize, chunk_size, micro_batch_count, micro_batches, padded_size
from toughen.engine.options import OptionChanges, Options
from toughen.engine.precision import is_too_fine_for_bfloat16, scaled_input_gradient
from toughen.engine.probe import keep_older_tf32_switch_readable, make_probe, runs_on_one_image, weight_dtype
from toughen.models import OutputReader
from toughen.threats import Threat
from toughen.utils.errors import ToughenError
from toughen.utils.modules import frozen, frozen_norms, full_precision, own_autograd, untracked, unwrapped
from toughen.utils.mps import is_out_of_memory
from toughen.utils.random import all_seeded

type Loss = Callable[[Tensor, Tensor], Tensor]
"""Maps the logits of n images, and one target for each, to n losses."""

type _ChunkFunction = Callable[..., tuple[Tensor, ...]]
"""Maps a backend, and one chunk of each input, to tensors that have a row for each image."""


class Gradient(NamedTuple):
    """Each image's logits, its loss, and the gradient of that loss with respect to the image."""

    logits: Tensor
    loss: Tensor
    gradient: Tensor


@dataclass
class Passes:
    """The number of images that have gone forward and backward through the model."""

    forward: int = 0
    backward: int = 0
    listener: Callable[[int], None] | None = field(default=None, compare=False)

    @contextmanager
    def heard_by(self, listener: Callable[[int], None]) -> Iterator[None]:
        """Have `listener` called with the passes of each chunk, as a large batch takes long."""
        earlier = self.listener
        self.listener = listener
        try:
            yield
        finally:
            self.listener = earlier


@dataclass
class _SharedState:
    """What an engine has in common with those that `Engine.using` makes from it."""

    chunk_size: int
    micro_batch_count: int
    backends: dict[Options, Backend] = field(default_factory=dict)
    pinned: bool = False
    unchecked_sum: Tensor | None = None  # of the gradients whose check was put off
    has_met_non_finite: bool = False


class Engine:
    """Computes the logits and input gradients of any module, and leaves the module as it was.

    Args:
        module: The classifier. Its modes, running statistics and gradients are not changed.
        images: A batch like those to come, on the module's device.
        settings: Which optimisations are allowed. By default, all that suit the device are.
        expected_passes: How many images will go through the model, which tells whether compiling pays.
        expected_classes: How many classes the data has, which tells the logits from the module's other outputs.

    Attributes:
        tuning: The optimisations that are tried first, or None if the module runs as it is.
        passes: The work done so far.
        probe: A few noisy images, on which the module is inspected and each backend is checked.
        reader: Turns the module's output into logits.
        least_batch: The fewest images that the module can run on at once.
    """

    def __init__(
        self,
        module: nn.Module,
        images: Tensor,
        settings: EngineSettings | None = None,
        expected_passes: int = 0,
        expected_classes: int | None = None,
    ) -> None:
        settings = settings or EngineSettings()
        module = unwrapped(module)
        self.module = module
        self.device = images.device
        self.dtype = weight_dtype(module, default=images.dtype)
        self.tuning: BackendConfig | None = None
        if settings.fast and self.dtype == torch.float32:
            self.tuning = choose_config(settings, self.device, expected_passes)
        self.passes = Passes()
        self.probe = make_probe(images).to(self.dtype)
        self._options = Options()
        self._usual_batch = len(images)
        self._frozen_norms = frozen_norms(module)

        with frozen(module), all_seeded(self.device, "probe"):
            keep_older_tf32_switch_readable(module, self.probe)
        with frozen(module), all_seeded(self.device, "probe"), full_precision(self.device):
            self.reader = OutputReader.of(module, self.probe.clone(), expected_classes)
            activations = ActivationSize.measure(module, self.probe[:2].clone(), self.tuning)
            self.least_batch = 1 if runs_on_one_image(module, self.probe) else 2
        self._shared = _SharedState(
            chunk_size=chunk_size(module, activations, self.device, self.tuning, len(images)),
            micro_batch_count=settings.split or micro_batch_count(activations, self.device, len(images)),
        )

    @property
    def classes(self) -> int:
        """The number of classes that the module scores."""
        return self.reader.classes

    @property
    def chunk(self) -> int:
        """The number of images that run at a time in eval mode, where it does not change their answers."""
        return self._shared.chunk_size

    @property
    def split(self) -> int:
        """The number of micro-batches that a batch is cut into in train mode. Each has its own statistics."""
        return self._shared.micro_batch_count

    @property
    def batch_statistics(self) -> bool:
        """Whether each image's answer depends on the others, so that none may leave the batch."""
        return self._options.batch_statistics

    @property
    def bypass(self) -> Bypass | None:
        """What the gradient goes straight through (BPDA), or None if it is the module's own."""
        return self._options.bypass

    @property
    def draws(self) -> int:
        """The number of passes that `logits` and `gradient` average over."""
        return self._options.draws

    @property
    def is_low_precision(self) -> bool:
        """Whether `logits` and `gradient` may compute in 16 bits, although the module does not."""
        options = self._options
        if self.tuning is None or options.float32 or options.plain or options.bypass:
            return False
        return self.tuning.dtype != torch.float32

    def logits(self, x: Tensor) -> Tensor:
        """Return the logits of `x`, for a search. They may be in low precision, so a verdict needs `scores`.

        Args:
            x: Images in [0, 1], of shape (n, channels, height, width).

        Returns:
            A tensor of shape (n, classes) that has no gradient. It holds logits even if the module
            returns probabilities.
        """
        self.passes.forward += len(x) * self.draws

        def forward(backend: Backend, images: Tensor) -> tuple[Tensor]:
            return (self._forward(backend, images),)

        with torch.no_grad():
            (logits,) = self._average_over_draws(forward, x)
        return logits

    def gradient(self, x: Tensor, loss: Loss, target: Tensor) -> Gradient:
        """Return each image's logits, its loss, and the gradient of that loss with respect to the image.

        It also works under `torch.no_grad()`. The weights get no gradient.

        Args:
            x: Images in [0, 1], of shape (n, channels, height, width).
            loss: A function `loss(logits, target)` that returns one loss for each image. It may be called on
                a part of the batch, so whatever it needs to know about an image must be in `target`.
            target: One row for each image, such as its label or its clean logits.

        Returns:
            Three detached tensors. The gradient has the shape of `x`, and is finite.
        """
        self.passes.forward += len(x) * self.draws
        self.passes.backward += len(x) * self.draws
        inset = self._options.inset
        point = x.clamp(inset, 1 - inset) if inset else x
        with self.pinned():
            logits, losses, gradient = self._gradient(point, loss, target)
            if self._options.check_gradients == "later":
                earlier = self._shared.unchecked_sum
                self._shared.unchecked_sum = gradient.sum() if earlier is None else earlier + gradient.sum()
            elif self._options.check_gradients:
                gradient = self._mend(gradient, x, loss, target)
        if inset:
            gradient = without_outward_entries(gradient, x)
        return Gradient(logits, losses, gradient.nan_to_num_())

    def has_met_non_finite_gradient(self) -> bool:
        """Return whether any gradient whose check was put off until "later" held NaN or infinity."""
        shared = self._shared
        if shared.unchecked_sum is not None:
            shared.has_met_non_finite |= not shared.unchecked_sum.isfinite()
            shared.unchecked_sum = None
        return shared.has_met_non_finite

    def scores(self, x: Tensor) -> Tensor:
        """Return what the user's own module answers, in eval mode and at full precision.

        Every verdict comes from here, so no option of `using` applies.

        Args:
            x: Images in [0, 1], of shape (n, channels, height, width).

        Returns:
            A tensor of shape (n, classes): logits or probabilities, whichever the module returns. A single
            logit z is returned as (0, z), and a single probability p as (1 - p, p).
        """
        self.passes.forward += len(x)

        def run_module() -> Tensor:
            outputs = []
            for images in x.split(self.chunk):
                padded = self._pad(images.to(self.dtype, copy=True))
                outputs.append(self.reader.verdict(self.module, padded)[: len(images)])
                self._tell_listener(len(images))
            return torch.cat(outputs)

        with self.pinned(), torch.no_grad(), full_precision(self.device):
            return self.using(batch_statistics=False)._retry_if_out_of_memory(run_module)

    def using(self, **changes: Unpack[OptionChanges]) -> Self:
        """Return an engine whose `logits` and `gradient` answer in another way. This one is not changed.

        The two share their module and their count of passes. An option that is not given keeps its value.

        Args:
            float32: Compute in float32, even where 16 bits or TF32 are faster. Once it is on, it stays on.
            batch_statistics: Run in train mode, but leave BatchNorm's running statistics alone.
            layer: Return this submodule's output in place of the logits. `LAST_FEATURES` names the
                features before the head.
            plain: Run the module as it is, with no optimisation.
            bypass: Approximate the gradient (BPDA). "steps" treats rounding as the identity, and
                "preprocessing" also all that comes before the first layer.
            draws: Average over this many passes (EOT), for a model that is random.
            unsaturated: Return the logits from before a final activation, such as a clamp or tanh.
            logit_range: Clamp the logits to these bounds.
            check_gradients: Mend NaN and infinity in each gradient. Looking for them makes the host wait for a GPU.
                With "later" they become zero, and `has_met_non_finite_gradient` tells if there were any.
            inset: Take each gradient at least this far inside [0, 1]. `past_flat_edges` chooses it.
        """
        if self._options.float32:
            changes["float32"] = True
        if self.reader.early_logits is None:  # the option would only build the same backend again
            changes["unsaturated"] = False
        other = copy.copy(self)
        other._options = replace(self._options, **changes)
        return other

    def plain_for(self, module: nn.Module, images: Tensor | None = None) -> Engine:
        """Return an engine without optimisations for another module of the same task, and batches like `images`."""
        example = self.probe if images is None else images
        return Engine(module, example, EngineSettings(fast=False), expected_classes=self.classes)

    def precise_enough_for(self, threat: Threat) -> Self:
        """Return an engine that searches in float32 if the threat is so small that bfloat16 would blur it."""
        if self.is_low_precision and is_too_fine_for_bfloat16(threat, self.probe):
            return self.using(float32=True)
        return self

    def past_flat_edges(self) -> Self:
        """Return an engine that takes gradients just inside [0, 1], if the model hides them at 0 or 1."""
        try:
            inset = self._find_inset()
            if inset is None:  # a fresh network may have a zero head
                twin = self.plain_for(randomized_copy(self.module, self.device))
                inset = twin.using(bypass=self.bypass)._find_inset()
        except RuntimeError, IndexError, TypeError, ToughenError:  # the model calls NumPy, say, or cannot be copied
            return self
        return self.using(inset=inset) if inset else self

    def for_adversary(self, threat: Threat) -> Self:
        """Return an engine for the attacks of training, where the host must not wait for a GPU without need."""
        engine = self.using(unsaturated=True).precise_enough_for(threat).past_flat_edges()
        return engine.using(check_gradients=engine._has_singular_points())

    @contextmanager
    def pinned(self) -> Iterator[None]:
        """Promise that the weights stay as they are, so that they are prepared once for all calls inside.

        Any other call reads them afresh, so stale weights are never served.
        """
        if self._shared.pinned:
            yield
            return
        self._shared.pinned = True
        try:
            with frozen(self.module):
                yield
        finally:
            self._shared.pinned = False
            for backend in self._shared.backends.values():
                backend.invalidate_weights()

    def split_further(self) -> None:
        """Double the number of micro-batches, after the device has run out of memory in train mode."""
        self._shared.micro_batch_count *= 2

    def checked_tuning(self) -> BackendConfig | None:
        """Return the optimisations that passed the check against the plain module, or None if none did."""
        with self.pinned():
            return self._backend().config

    def describe(self) -> str:
        """Return the backend in words, such as "bfloat16, channels-last"."""
        with self.pinned():
            return str(self._backend())

    def _gradient(self, x: Tensor, loss: Loss, target: Tensor, finite_terms_only: bool = False) -> Gradient:
        def differentiate(backend: Backend, images: Tensor, targets: Tensor) -> tuple[Tensor, ...]:
            images = images.detach().requires_grad_()
            logits = self._forward(backend, images)
            losses = loss(logits, targets)
            if not losses.requires_grad:
                return logits, losses, torch.zeros_like(images)
            if finite_terms_only:
                drop_non_finite_terms(losses)
            if backend.low_precision == torch.float16:
                gradient = scaled_input_gradient(losses, logits, images, for_each_image=not self.batch_statistics)
                return logits.detach(), losses.detach(), gradient
            (gradient,) = torch.autograd.grad(losses.sum(), images, materialize_grads=True)
            # The gradient is copied, as the next replay of a CUDA graph overwrites it.
            return logits.detach(), losses.detach(), gradient.clone()

        with own_autograd():
            return Gradient(*self._average_over_draws(differentiate, x, target))

    def _mend(self, gradient: Tensor, x: Tensor, loss: Loss, target: Tensor) -> Tensor:
        """Return `gradient` with its NaN and infinities replaced from a second pass, at a point close by."""
        rows = (~gradient.flatten(1).sum(1).isfinite()).nonzero()[:, 0]
        if len(rows) == 0:
            return gradient
        if self.batch_statistics:  # no image may leave the batch
            rows = torch.arange(len(x), device=x.device)
        self.passes.forward += len(rows) * self.draws
        self.passes.backward += len(rows) * self.draws
        start = nudged(x[rows], self.dtype)
        nearby = self.using(plain=True)._gradient(start, loss, target[rows], finite_terms_only=True).gradient
        return gradient.index_copy(0, rows, mended(gradient[rows], nearby, x[rows]))

    def _has_singular_points(self) -> bool:
        """Return whether the gradient fails to be finite on a black, a white, a grey or a half-black image."""
        x = extreme_images(self.probe)
        with all_seeded(self.device, "probe"):
            gradient = self.using(plain=True)._gradient(x, lambda logits, _: logits[:, -1], x).gradient
        return not gradient.isfinite().all()

    def _find_inset(self) -> float | None:
        plain = self.using(plain=True, draws=1, batch_statistics=False)

        def gradient_at(x: Tensor) -> Tensor:
            with all_seeded(self.device, "probe"):
                return plain._gradient(x, lambda logits, _: logits[:, -1] - logits[:, 0], x).gradient

        return find_inset(gradient_at, speckled_images(self.probe))

    def _backend(self) -> Backend:
        """Return the backend for this engine's options. It is built and checked on first use."""
        backends = self._shared.backends
        options = self._options.of_backend()
        if options not in backends:
            with all_seeded(self.device, "check"):
                backends[options] = self._build_backend()
        return backends[options]

    def _build_backend(self) -> Backend:
        options = self._options
        reader = self.reader.unsaturated() if options.unsaturated else self.reader
        if options.layer:
            reader = reader.with_features(options.layer, self.module, self.probe.clone())
        if options.bypass:
            return BPDABackend(self.module, reader, options.bypass)
        config = None if options.plain else self.tuning
        if config and options.float32:
            config = replace(config, dtype=torch.float32)
        return verified_backend(self.module, reader, config, self.probe, training=options.batch_statistics)

    def _forward(self, backend: Backend, x: Tensor) -> Tensor:
        """Return the logits of one chunk, or its features if a layer was named."""
        self._tell_listener(2 * len(x) if x.requires_grad else len(x))
        x = x.to(self.dtype)
        padded = x if self.batch_statistics else self._pad(x, backend.compiled)
        output = backend(padded)
        result = output.logits if output.features is None else output.features.to(x.dtype)
        if self._options.logit_range and output.features is None:
            result = result.clamp(*self._options.logit_range)
        return result if len(result) == len(x) else result[: len(x)]

    def _tell_listener(self, passes: int) -> None:
        if self.passes.listener is not None:
            self.passes.listener(passes)

    def _pad(self, x: Tensor, compiled: bool = False) -> Tensor:
        """Pad `x` to one of a few batch sizes, because each new size costs kernels, plans or graphs."""
        size = len(x)
        if self.tuning is not None:
            size = padded_size(len(x), self.chunk, self._usual_batch, x.device, compiled)
        missing = max(size, self.least_batch) - len(x)
        if missing == 0:
            return x
        return torch.cat([x, x[:1].detach().expand(missing, -1, -1, -1)])

    def _average_over_draws(self, function: _ChunkFunction, *inputs: Tensor) -> list[Tensor]:
        """Apply `function` to `inputs` once for each draw, and return the means of its results."""
        run = partial(self._run_in_chunks, function, *inputs)
        with self.pinned():
            totals = self._retry_if_out_of_memory(run)
            for _ in range(self.draws - 1):
                results = self._retry_if_out_of_memory(run)
                totals = [total + result for total, result in zip(totals, results, strict=True)]
        if self.draws == 1:
            return totals
        return [total / self.draws for total in totals]

    def _run_in_chunks(self, function: _ChunkFunction, *inputs: Tensor) -> list[Tensor]:
        """Apply `function` to each chunk of `inputs`, and join its results."""
        chunks = list(zip(*map(self._cut, inputs), strict=True))

        def run(backend: Backend) -> list[tuple[Tensor, ...]]:
            with nullcontext() if backend.low_precision else full_precision(self.device):
                return [function(backend, *chunk) for chunk in chunks]

        with untracked(self.module, spared=self._frozen_norms) if self.batch_statistics else nullcontext():
            backend = self._backend()
            try:
                results = run(backend)
            except Exception as error:  # such as on a branch that the probe did not take
                if backend.config is None or is_out_of_memory(error):
                    raise
                plain = PlainBackend(self.module, backend.reader)
                results = run(plain)
                self._shared.backends[self._options.of_backend()] = plain
                report_fallback(error, plain)
        if len(results) == 1:
            return list(results[0])
        return [torch.cat(parts) for parts in zip(*results, strict=True)]

    def _cut(self, batch: Tensor) -> tuple[Tensor, ...]:
        if self.batch_statistics:
            return micro_batches(batch, self.split)
        return torch.split(batch, self.chunk)

    def _retry_if_out_of_memory[T](self, work: Callable[[], T]) -> T:
        """Return `work()`, with no CUDA graphs and then ever smaller chunks if the device runs out of memory."""
        while True:
            try:
                return work()
            except RuntimeError as error:
                # With batch statistics the update needs the same micro-batches, so the trainer handles it.
                if self.batch_statistics or not is_out_of_memory(error):
                    raise
            if release_graphs():
                continue
            if self.chunk == 1:
                raise ToughenError(
                    "The device runs out of memory even on one image; use a smaller model or image size."
                )
            self._shared.chunk_size //= 2
