"""The base classes of a method's parts: one adversary, one objective and any number of add-ons.

The trainer calls each part's hooks in this order. A part overrides only those that it uses.

    setup
    for each epoch:
        for each batch:
            augment
            for each of the adversary's replays:
                perturb                     the adversary's; it asks the objective's `climb` what to maximise
                with around_update:
                    prepare
                    loss                    the sum over the parts gives the optimiser's step
                after_update
        end_epoch

If the device runs out of memory, an update starts again from `perturb`, with the batch in smaller pieces.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, softplus

from toughen.attacks import log_odds
from toughen.engine import Engine, Loss, TrainingForward
from toughen.methods.step import Batch, Needs, Step
from toughen.threats import Threat
from toughen.utils.distributed import Ranks
from toughen.utils.errors import ToughenError
from toughen.utils.random import seeded
from toughen.utils.settings import Settings

_GIB = 2**30
_MAX_STORE_GIB = 16


class PartSettings(Settings):
    """A part's settings, as pydantic fields. A user sets them as `part.field`."""

    def completed(self, threat: Threat) -> Self:
        """Return these settings with the defaults filled in that depend on the threat.

        Args:
            threat: The run's threat, at its full radius.
        """
        return self


@dataclass(frozen=True)
class Context:
    """What a part is told before training.

    Attributes:
        model: The classifier that is being trained.
        classes: The number of its logits.
        threat: The run's threat, at its full radius.
        example: A few images, on the device and in the model's precision.
        features: The features of `example`, if any part needs features.
        images: The number of training images. Every `Batch.index` is below it.
        padding: The random crop's padding, in pixels on each side.
        tune: Puts a classifier of the part's own on the fast path. Run the result with `Step.forward`.
        generator: The part's own random stream. It is seeded for each batch, so it needs no storing.
        ranks: The processes under torchrun. Each has its share of every batch.
    """

    model: nn.Module
    classes: int
    threat: Threat
    example: Tensor
    features: Tensor | None
    images: int
    padding: int
    tune: Callable[[nn.Module], TrainingForward]
    generator: torch.Generator
    ranks: Ranks = field(default_factory=Ranks)

    def build[M: nn.Module](self, make: Callable[[], M]) -> M:
        """Return a network of the part's own, initialised from the part's seed and placed like the model.

        Args:
            make: Constructs the network.
        """
        with seeded(self.example.device, self.generator.initial_seed()):
            return make().to(self.example)

    def store(self, shape: tuple[int, ...], dtype: torch.dtype, advice: str) -> Tensor:
        """Return zeros on the device, for a table that grows with the data.

        Args:
            shape: The table's shape.
            dtype: Its element type.
            advice: What the user should do instead, if the table is too large.
        """
        size = torch.Size(shape).numel() * dtype.itemsize
        if size > _MAX_STORE_GIB * _GIB:
            raise ToughenError(f"A store of {size // _GIB:,} GiB is past the limit of {_MAX_STORE_GIB}; {advice}.")
        return self.example.new_zeros(shape, dtype=dtype)


class EpochEnd(NamedTuple):
    """What a part is told after an epoch.

    Attributes:
        epoch: The number of the epoch that ended, counted from 1.
        means: The epoch's mean of everything that was logged.
        accuracy: Measures the live model on the validation images, under attacks such as "pgd-10", or on
            clean images for "". It requires `Needs(validation=True)`.
    """

    epoch: int
    means: dict[str, float]
    accuracy: Callable[[str], float]


class Part[S: PartSettings]:
    """The hooks that every part has. The first line of a part's docstring is its summary in `toughen list`.

    Attributes:
        name: The part's name in a method and in settings. By default it is the class's name in lower case.
        settings_type: The class of `self.settings`.
        stored: The names of the attributes that resuming needs: tensors, numbers, modules and optimisers.
        per_rank: Whether those attributes differ from rank to rank under torchrun.
        extra_passes: How many more times in an update the part runs the objective forward and backward,
            as AWP does once. Time budgets and estimates count them.
        context: Set by the trainer before `setup`.
    """

    name: ClassVar[str]
    settings_type: ClassVar[type[PartSettings]] = PartSettings
    stored: ClassVar[tuple[str, ...]] = ()
    per_rank: ClassVar[bool] = False
    extra_passes: ClassVar[int] = 0
    context: Context

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "name" not in vars(cls):
            cls.name = cls.__name__.lower()

    def __init__(self, settings: S) -> None:
        self.settings = settings

    @property
    def needs(self) -> Needs:
        """Return what the part requires of the trainer. It is read before `setup`."""
        return Needs()

    def setup(self, context: Context) -> None:
        """Build the part's state, once before training. A resumed run then loads the `stored` attributes.

        Args:
            context: The model, the threat and the part's generator. It is also `self.context`.
        """

    def parameters(self) -> Iterable[nn.Parameter]:
        """Return the part's own parameters that the model's optimiser should train too."""
        return ()

    def augment(self, batch: Batch) -> Tensor:
        """Return the clean images to attack and learn from, in [0, 1].

        Args:
            batch: Its `clean` images are already cropped, mirrored and augmented by the earlier parts.
        """
        return batch.clean

    def around_update(self, batch: Batch, objective_loss: Callable[[], Tensor]) -> AbstractContextManager[None]:
        """Return a context manager that encloses the losses and the optimiser's step.

        Args:
            batch: The batch of this update.
            objective_loss: Computes the objective's loss at the present weights, in a fresh pass that leaves
                BatchNorm's running statistics alone. Count each call in `extra_passes`.
        """
        return nullcontext()

    def prepare(self, step: Step) -> None:
        """Do the work that comes before any loss, such as logging or a call of `descend`.

        Args:
            step: The batch, with the model's clean and adversarial outputs.
        """

    def loss(self, step: Step) -> Tensor | None:
        """Return this part's term of the model's loss, as one number, or None if it has none.

        It may be called several times in an update, so it must change no state.

        Args:
            step: The batch, with the model's clean and adversarial outputs.
        """
        return None

    def after_update(self, step: Step) -> None:
        """Update the part's statistics, once after each step of the optimiser.

        Args:
            step: The one that `loss` saw. Outputs that were computed for the loss are from before the update.
        """

    def end_epoch(self, end: EpochEnd) -> None:
        """Advance the part's schedules, once after each epoch.

        Args:
            end: The epoch's number and means, and a way to measure validation accuracy.
        """

    def descend(self, optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
        """Take one step of the part's own optimiser, the same on every rank.

        Args:
            optimizer: Holds only parameters of the part's own.
            loss: Computed from detached outputs, so that no gradient reaches the model.
        """
        optimizer.zero_grad()  # an attempt that ran out of memory may have left gradients behind
        self.context.ranks.backward(optimizer, lambda: loss)
        optimizer.step()
        optimizer.zero_grad()

    def state_dict(self) -> dict[str, Any]:
        """Return the state of the `stored` attributes, by name."""
        state = {}
        for name in self.stored:
            value = getattr(self, name)
            state[name] = value.state_dict() if hasattr(value, "state_dict") else value
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the `stored` attributes, after `setup`.

        Args:
            state: What `state_dict` returned, on any device.
        """
        for name, value in state.items():
            current = getattr(self, name)
            if hasattr(current, "load_state_dict"):
                current.load_state_dict(value)
            elif isinstance(current, nn.Parameter):
                current.data.copy_(value)  # in place, as the optimiser holds this object
            elif isinstance(value, Tensor):
                setattr(self, name, value.to(self.context.example.device))
            else:
                setattr(self, name, value)


def _cross_entropy_of_each(logits: Tensor, y: Tensor) -> Tensor:
    return softplus(log_odds(logits, y))


def _soft_cross_entropy_of_each(logits: Tensor, probabilities: Tensor) -> Tensor:
    """The shift changes no value. It keeps the likeliest class's gradient where its softmax rounds to 1."""
    shift = logits.gather(1, probabilities.argmax(1, keepdim=True))
    return cross_entropy(logits - shift, probabilities, reduction="none")


class Climb(NamedTuple):
    """The loss that an adversary maximises.

    Attributes:
        loss: Called as `loss(logits, target)`. It returns one number for each image.
        target: One row for each image, such as its label or its clean log-probabilities.
    """

    loss: Loss
    target: Tensor

    @classmethod
    def cross_entropy(cls, batch: Batch, engine: Engine) -> Climb:
        """Return the cross-entropy against the labels of `batch`, in the form that suits `engine`.

        The log-odds have the same gradient direction, and do not round to zero on a confident model.
        Under batch statistics the images' gradients mix, so there their sizes matter too.
        """
        if batch.soft_labels is not None:
            return cls(_soft_cross_entropy_of_each, batch.soft_labels)
        if engine.batch_statistics:
            return cls(_cross_entropy_of_each, batch.y)
        return cls(log_odds, batch.y)


class Objective[S: PartSettings](Part[S]):
    """The part that gives the main `loss`, and names the loss that the adversary maximises.

    Attributes:
        near_clean: Whether the attack should start just beside the clean image, not anywhere in the ball.
    """

    near_clean: ClassVar[bool] = False

    def climb(self, batch: Batch, engine: Engine) -> Climb:
        """Return the loss for the adversary to maximise. By default it is the cross-entropy.

        Args:
            batch: The batch that is about to be attacked.
            engine: The frozen model, for a target such as `engine.logits(batch.clean)`.
        """
        return Climb.cross_entropy(batch, engine)


class Adversary[S: PartSettings](Part[S], ABC):
    """The part that makes the adversarial images.

    Attributes:
        attacks: Whether it changes the images at all.
        counts_steps: Whether `perturb` logs "backward_passes" itself. Otherwise the trainer logs the gradients
            that `engine` was asked for, which is 0 for an adversary that calls `self.context.model` directly.
        radius_warmup: The share of a run under a time budget over which the radius grows to its full size.
        defaults_of_others: The settings that its paper gives other parts, by their names. The user's own win.
    """

    attacks: ClassVar[bool] = True
    counts_steps: ClassVar[bool] = False
    radius_warmup: ClassVar[float] = 0.3
    defaults_of_others: ClassVar[Mapping[str, Mapping[str, Any]]] = {}

    @property
    def needs(self) -> Needs:
        return Needs(clean_gradient=False)

    @property
    def gradient_steps(self) -> int:
        """Return the most input gradients that an image takes for one update, through the engine or not."""
        return 1 if self.attacks else 0

    @property
    def attack_passes(self) -> int:
        """Return the most passes, forward and backward, that an image takes for one update."""
        return 2 * self.gradient_steps

    @property
    def replays(self) -> int:
        """Return the number of updates that each batch serves."""
        return 1

    @abstractmethod
    def perturb(self, batch: Batch, engine: Engine, objective: Objective[Any], threat: Threat) -> Tensor:
        """Return the images to learn from, in [0, 1] and with the shape of `batch.clean`.

        Args:
            batch: The clean images and their labels.
            engine: The frozen model in eval mode. It gives `logits(x)` and `gradient(x, loss, target)`.
            objective: The method's objective. `objective.climb(batch, engine)` is the loss to maximise.
            threat: The threat of this update. Its radius grows during a warm-up.
        """


class Addon[S: PartSettings](Part[S]):
    """A part that adds a loss term or shapes the update in another way. A method may have any number."""
