"""A method is a sum of parts: one adversary, one objective and any number of add-ons."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar

import torch
from torch import Tensor, nn

from toughen.attacks import log_odds
from toughen.engine import Engine, Loss
from toughen.methods.step import Batch, Step
from toughen.settings import Settings
from toughen.threats import Threat


class PartSettings(Settings):
    def completed(self, threat: Threat) -> Self:
        """With the defaults filled in that depend on the threat."""
        return self


S = TypeVar("S", bound=PartSettings)


@dataclass(frozen=True)
class Needs:
    adversarial_images: bool = False  # the part has no meaning with `natural`
    clean_gradient: bool = False  # its loss learns from the clean pass, which then updates BatchNorm too
    features: str | None = None  # a layer's name, or `LAST_FEATURES`


@dataclass(frozen=True)
class Context:
    """What a part is told before training."""

    model: nn.Module
    classes: int
    threat: Threat  # at the full radius
    features: Tensor | None  # an example, if any part needs them
    generator: torch.Generator  # this part's alone


class Part(Generic[S]):
    """A part implements only what it uses. Its docstring's first line is its summary in `toughen list`."""

    name: ClassVar[str]
    settings_type: ClassVar[type[PartSettings]] = PartSettings
    context: Context

    def __init__(self, settings: S) -> None:
        self.settings = settings

    @property
    def needs(self) -> Needs:
        return Needs()

    def setup(self, context: Context) -> None:
        self.context = context

    def prepare(self, step: Step) -> None:
        """Runs once an update, before any loss. The place to step an optimiser of the part's own."""

    def loss(self, step: Step) -> Tensor | None:
        """This part's term of the model's loss. It must change no state."""
        return None

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


class Climb(NamedTuple):
    """The loss that an adversary maximises."""

    loss: Loss
    target: Tensor
    near_clean: bool = False  # start just beside the clean image, not anywhere in the ball


class Objective(Part[S]):
    """What loss is taken on the adversarial images?"""

    def climb(self, batch: Batch, engine: Engine) -> Climb:
        return Climb(log_odds, batch.y)


class Adversary(Part[S], ABC):
    """How are the adversarial images made?"""

    attacks: ClassVar[bool] = True

    @property
    def gradient_steps(self) -> int:
        """The most that an image takes."""
        return 0

    @abstractmethod
    def perturb(self, batch: Batch, engine: Engine, objective: Objective[Any], threat: Threat) -> Tensor:
        """The images to learn from. It logs `backward_passes`. `threat` grows during a radius warm-up."""


class Addon(Part[S]):
    """What else shapes the update?"""
