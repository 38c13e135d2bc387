"""A method is a sum of parts: one adversary, one objective and any number of add-ons."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from toughen.attacks import log_odds
from toughen.engine import Engine, Loss, TrainingForward
from toughen.methods.step import Batch, Needs, Step
from toughen.threats import Threat
from toughen.utils.distributed import Ranks
from toughen.utils.errors import ToughenError
from toughen.utils.random import seeded
from toughen.utils.settings import Settings

_MOST_STORED_BYTES = 16 << 30


class PartSettings(Settings):
    def completed(self, threat: Threat) -> Self:
        """With the defaults filled in that depend on the threat."""
        return self


@dataclass(frozen=True)
class Context:
    """What a part is told before training."""

    model: nn.Module
    classes: int
    threat: Threat  # at the full radius
    example: Tensor  # a few images, on the device and in the model's precision
    features: Tensor | None  # theirs, if any part needs features
    images: int  # every `Batch.index` is below this
    padding: int  # of the random crop
    tune: Callable[[nn.Module], TrainingForward]  # puts another classifier on the fast path
    generator: torch.Generator  # this part's alone
    ranks: Ranks = field(default_factory=Ranks)  # under torchrun, each has its share of every batch

    def build[M: nn.Module](self, make: Callable[[], M]) -> M:
        """A network of the part's own, initialised from its seed, on the device."""
        with seeded(self.example.device, self.generator.initial_seed()):
            return make().to(self.example)

    def store(self, shape: tuple[int, ...], dtype: torch.dtype, refusal: str) -> Tensor:
        """Zeros on the device, for a table that grows with the data."""
        if (size := torch.Size(shape).numel() * dtype.itemsize) > _MOST_STORED_BYTES:
            raise ToughenError(
                f"A store of {size >> 30:,} GiB is past the limit of {_MOST_STORED_BYTES >> 30}; {refusal}."
            )
        return self.example.new_zeros(shape, dtype=dtype)


class EpochEnd(NamedTuple):
    epoch: int  # counted from 1
    means: dict[str, float]  # of what was logged
    accuracy: Callable[[str], float]  # of the live model on the validation images, under these attacks or ""


class Part[S: PartSettings]:
    """A part implements only what it uses. Its docstring's first line is its summary in `toughen list`."""

    name: ClassVar[str]  # by default the class's, in lower case
    settings_type: ClassVar[type[PartSettings]] = PartSettings
    stored: ClassVar[tuple[str, ...]] = ()  # attributes that resuming needs: tensors, numbers, modules, optimisers
    per_rank: ClassVar[bool] = False  # under torchrun, what is stored differs from rank to rank
    context: Context

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.name = vars(cls).get("name", cls.__name__.lower())

    def __init__(self, settings: S) -> None:
        self.settings = settings

    @property
    def needs(self) -> Needs:
        return Needs()

    def setup(self, context: Context) -> None:
        """Runs once before training, with `self.context` already set."""

    def parameters(self) -> Iterable[nn.Parameter]:
        """Those that the model's optimiser should train too."""
        return ()

    def augment(self, batch: Batch) -> Tensor:
        """The clean images, after the loop's crop and mirror."""
        return batch.clean

    def around_update(self, batch: Batch, objective_loss: Callable[[], Tensor]) -> AbstractContextManager[None]:
        """Encloses the losses and the optimiser's step. `objective_loss` runs a pass that leaves no trace."""
        return nullcontext()

    def prepare(self, step: Step) -> None:
        """Runs once an update, before any loss. The place to `descend` with an optimiser of the part's own."""

    def loss(self, step: Step) -> Tensor | None:
        """This part's term of the model's loss. It must change no state."""
        return None

    def after_update(self, step: Step) -> None:
        pass

    def end_epoch(self, end: EpochEnd) -> None:
        pass

    def descend(self, optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
        """One step of the part's own optimiser, the same on every rank."""
        loss.backward()
        self.context.ranks.average_gradients(it for group in optimizer.param_groups for it in group["params"])
        optimizer.step()
        optimizer.zero_grad()

    def state_dict(self) -> dict[str, Any]:
        values = {name: getattr(self, name) for name in self.stored}
        return {name: it.state_dict() if hasattr(it, "state_dict") else it for name, it in values.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            if hasattr(holder := getattr(self, name), "load_state_dict"):
                holder.load_state_dict(value)
            elif isinstance(holder, nn.Parameter):  # the optimiser holds this very object
                holder.data.copy_(value)
            else:
                setattr(self, name, value.to(self.context.example.device) if isinstance(value, Tensor) else value)


class Climb(NamedTuple):
    """The loss that an adversary maximises."""

    loss: Loss
    target: Tensor

    @classmethod
    def cross_entropy(cls, batch: Batch, engine: Engine) -> Climb:
        if engine.batch_statistics:  # the images' gradients mix, so their sizes matter too
            return cls(lambda logits, y: softplus(log_odds(logits, y)), batch.y)
        return cls(log_odds, batch.y)


class Objective[S: PartSettings](Part[S]):
    """What loss is taken on the adversarial images?"""

    near_clean: ClassVar[bool] = False  # its attack starts just beside the clean image, not anywhere in the ball

    def climb(self, batch: Batch, engine: Engine) -> Climb:
        return Climb.cross_entropy(batch, engine)


class Adversary[S: PartSettings](Part[S], ABC):
    """How are the adversarial images made?"""

    attacks: ClassVar[bool] = True
    counts_steps: ClassVar[bool] = False  # it logs `backward_passes` itself, in place of the engine's count

    @property
    def needs(self) -> Needs:
        return Needs(clean_gradient=False)

    @property
    def gradient_steps(self) -> int:
        """The most that an image takes for one update."""
        return int(self.attacks)

    @property
    def replays(self) -> int:
        """The updates that each batch serves."""
        return 1

    @abstractmethod
    def perturb(self, batch: Batch, engine: Engine, objective: Objective[Any], threat: Threat) -> Tensor:
        """The images to learn from. `threat` grows during a radius warm-up."""


class Addon[S: PartSettings](Part[S]):
    """What else shapes the update?"""
