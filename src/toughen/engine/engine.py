"""One frozen model that answers with logits and input gradients, as fast as the device allows."""

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import NamedTuple, Self, Unpack

import torch
from torch import Tensor, nn

from toughen.engine.backends.base import Backend
from toughen.engine.backends.select import BackendConfig, EngineSettings
from toughen.engine.backends.verify import randomized_copy
from toughen.engine.bpda import Bypass
from toughen.engine.finite_gradients import drop_non_finite_terms, extreme_images, mended, nudged
from toughen.engine.flat_edges import find_inset, speckled_images, without_outward_entries
from toughen.engine.options import OptionChanges, Options
from toughen.engine.precision import is_too_fine_for_bfloat16, scaled_input_gradient
from toughen.engine.runner import Runner
from toughen.threats import Threat
from toughen.utils.errors import ToughenError
from toughen.utils.modules import own_autograd, unwrapped
from toughen.utils.random import all_seeded

type Loss = Callable[[Tensor, Tensor], Tensor]
"""Maps the logits of n images, and one target for each, to n losses."""


class Gradient(NamedTuple):
    """Each image's logits, its loss, and the gradient of that loss with respect to the image."""

    logits: Tensor
    loss: Tensor
    gradient: Tensor


@dataclass
class _PostponedCheck:
    """Whether the gradients whose check was put off were finite. An engine shares it with those made from it."""

    unchecked_sum: Tensor | None = None
    has_met_non_finite: bool = False


class Engine:
    """Computes the logits and input gradients of any module, and leaves the module as it was.

    Args:
        module: The classifier. Its modes, running statistics and gradients are not changed.
        images: A batch like those to come, on the module's device.
        settings: Which optimisations are allowed. By default, all that suit the device are.
        expected_classes: How many classes the data has, which tells the logits from the module's other outputs.

    Attributes:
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
        expected_classes: int | None = None,
    ) -> None:
        self.module = unwrapped(module)
        self._runner = Runner(self.module, images, settings or EngineSettings(), expected_classes)
        self.device = self._runner.device
        self.dtype = self._runner.dtype
        self.passes = self._runner.passes
        self.probe = self._runner.probe
        self.reader = self._runner.reader
        self.least_batch = self._runner.least_batch
        self._options = Options(compiled=self._runner.should_compile(passes=0))
        self._postponed = _PostponedCheck()

    @property
    def tuning(self) -> BackendConfig | None:
        """The optimisations that are tried first, or None if the module runs as it is."""
        return self._runner.tuning

    @property
    def classes(self) -> int:
        """The number of classes that the module scores."""
        return self.reader.classes

    @property
    def chunk(self) -> int:
        """The number of images that run at a time in eval mode, where it does not change their answers."""
        return self._runner.chunk

    @property
    def split(self) -> int:
        """The number of micro-batches that a batch is cut into in train mode. Each has its own statistics."""
        return self._runner.split

    @property
    def micro_batch_size(self) -> int:
        """The number of images that usually run at a time in train mode."""
        return self._runner.micro_batch_size

    @property
    def pass_seconds(self) -> float:
        """About how long one image takes to go forward or backward, without compiling. It is not measured."""
        return self._runner.pass_seconds

    @property
    def is_compiled(self) -> bool:
        """Whether the usual batches go through `torch.compile`, if the module allows it."""
        return self._options.compiled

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
        """Whether `logits` and `gradient` may compute in 8 or 16 bits, although the module does not."""
        options = self._options
        if self.tuning is None or options.float32 or options.plain or options.bypass:
            return False
        return self.tuning.dtype != torch.float32 or options.of_backend().int8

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
            return (self._runner.forward(backend, self._options, images),)

        # What a backend prepared under inference mode could not serve a gradient later.
        with torch.inference_mode(False), torch.no_grad():
            (logits,) = self._runner.run(forward, self._options, x)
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
                earlier = self._postponed.unchecked_sum
                self._postponed.unchecked_sum = gradient.sum() if earlier is None else earlier + gradient.sum()
            elif self._options.check_gradients:
                gradient = self._mend(gradient, x, loss, target)
        if inset:
            gradient = without_outward_entries(gradient, x)
        return Gradient(logits, losses, gradient.nan_to_num_())

    def has_met_non_finite_gradient(self) -> bool:
        """Return whether any gradient whose check was put off until "later" held NaN or infinity."""
        postponed = self._postponed
        if postponed.unchecked_sum is not None:
            postponed.has_met_non_finite |= not postponed.unchecked_sum.isfinite()
            postponed.unchecked_sum = None
        return postponed.has_met_non_finite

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
        return self._runner.scores(x)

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
            compiled: Run the usual batches through `torch.compile`. `expecting` chooses it.
            int8: Let a compiled pass on a CPU multiply in 8 bits, unless the settings name a precision.
        """
        if self._options.float32:
            changes["float32"] = True
        if self.reader.early_logits is None:  # the option would only build the same backend again
            changes["unsaturated"] = False
        if not self._runner.allows_int8:
            changes["int8"] = False
        other = copy.copy(self)
        other._options = replace(self._options, **changes)
        return other

    def expecting(self, passes: float) -> Self:
        """Return an engine that is compiled if so many passes of one image, forward or backward, repay that.

        The choice follows from this number and the module's size alone, so a resumed job makes it again.
        """
        return self.using(compiled=self._runner.should_compile(passes))

    def plain_for(self, module: nn.Module, images: Tensor | None = None) -> Engine:
        """Return an engine without optimisations for another module of the same task, and batches like `images`."""
        example = self.probe if images is None else images
        return Engine(module, example, EngineSettings(fast=False), expected_classes=self.classes)

    def precise_enough_for(self, threat: Threat) -> Self:
        """Return an engine that searches in float32 if the threat is so small that bfloat16 would blur it."""
        if not is_too_fine_for_bfloat16(threat, self.probe):
            return self
        return self.using(float32=self.is_low_precision, int8=False)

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
        engine = self.using(unsaturated=True, int8=True).precise_enough_for(threat).past_flat_edges()
        return engine.using(check_gradients=engine._has_singular_points())

    def pinned(self) -> AbstractContextManager[None]:
        """Promise that the weights stay as they are, so that they are prepared once for all calls inside.

        Any other call reads them afresh, so stale weights are never served.
        """
        return self._runner.pinned()

    def split_further(self) -> None:
        """Double the number of micro-batches, after the device has run out of memory in train mode."""
        self._runner.split_further()

    def checked_tuning(self) -> BackendConfig | None:
        """Return the eager optimisations that passed the check against the plain module, or None if none did."""
        with self.pinned():
            return self._runner.backend(replace(self._options, compiled=False)).config

    def describe(self) -> str:
        """Return the backend in words, such as "bfloat16, channels-last"."""
        with self.pinned():
            return str(self._runner.backend(self._options))

    def describe_used(self) -> str:
        """Return in words the fastest backend that has really run, as an attack may choose or fail to compile."""
        with self.pinned():
            return str(self._runner.fastest_used_backend(self._options))

    def _gradient(self, x: Tensor, loss: Loss, target: Tensor, finite_terms_only: bool = False) -> Gradient:
        def differentiate(backend: Backend, images: Tensor, targets: Tensor) -> tuple[Tensor, ...]:
            images = images.detach().requires_grad_()
            logits = self._runner.forward(backend, self._options, images)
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
            return Gradient(*self._runner.run(differentiate, self._options, x, target))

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
