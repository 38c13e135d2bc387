"""What `loss=` sets: the loss that an attack maximises in place of its usual one."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from toughen.attacks.attack_state import AttackState
from toughen.attacks.losses import divergence, dlr, log_odds, margin
from toughen.attacks.own_code import OwnFunction, require_arguments
from toughen.engine import Loss
from toughen.utils.errors import ToughenError, unknown
from toughen.utils.plugins import names_a_file


@dataclass(frozen=True)
class AttackLoss:
    """A loss that rises as an image leaves its class.

    Attributes:
        name: As it is written after `loss=`.
        function: Called as `function(logits, target)`. It returns one number for each image.
        against_clean: Whether the target is the clean image's log-probabilities, and not its label.
        version: That of the user's function, or "" for a built-in loss.
    """

    name: str
    function: Loss
    against_clean: bool = False
    version: str = ""

    def with_target(self, state: AttackState, index: Tensor) -> tuple[Loss, Tensor]:
        """Return the loss to maximise on the images `index` of `state`, and its second argument."""
        if self.against_clean:
            return self.function, state.engine.logits(state.x[index]).log_softmax(1)
        return state.aimed(self.function), state.y[index]

    def require_gradient_at_clean_image(self) -> None:
        """Raise a `ToughenError` if an attack that starts at the clean image would not move."""
        if self.against_clean:
            raise ToughenError(
                f"The loss {self.name} has no gradient at the clean image; use an attack with a random start, "
                f"such as pgd-20:loss={self.name}."
            )


CROSS_ENTROPY = AttackLoss("ce", log_odds)
MARGIN = AttackLoss("margin", margin)
LOSSES = {
    loss.name: loss
    for loss in (CROSS_ENTROPY, MARGIN, AttackLoss("dlr", dlr), AttackLoss("kl", divergence, against_clean=True))
}


def parse_loss(spec: str | Callable[..., Any], allow_code: bool) -> AttackLoss:
    """Return the loss that `spec` is or names: one of `LOSSES`, a function, or `file.py:name`."""
    if callable(spec):
        own = OwnFunction.given(spec)
    elif names_a_file(str(spec)):
        own = OwnFunction.named(spec, allow_code)
    elif str(spec).lower() in LOSSES:
        return LOSSES[spec.lower()]
    else:
        raise unknown("loss", spec, [*LOSSES, "file.py:name"])
    require_arguments(own.function, "loss", "logits", "y")
    return AttackLoss(own.name, partial(_checked_loss, own), version=own.version)


def _checked_loss(own: OwnFunction, logits: Tensor, y: Tensor) -> Tensor:
    losses = own.function(logits.clone(), y.clone())
    if not isinstance(losses, Tensor) or losses.shape != y.shape:
        raise ToughenError(
            f'The loss {own.name} must return one number for each image; use reduction="none", and take no mean.'
        )
    if torch.is_grad_enabled() and logits.requires_grad and not losses.requires_grad:
        raise ToughenError(f"The loss {own.name} has no gradient; compute it from the logits, without detach.")
    return losses.to(logits.dtype)
