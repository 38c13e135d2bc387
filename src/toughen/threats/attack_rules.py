"""What a norm must state before APGD, Square, FAB or the cascade can run in it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
from torch import Tensor

from toughen.threats.square_samplers import SquareSampler


class AttackRules:
    """The part of an attack that differs from norm to norm."""

    attack_name: ClassVar[str]


@dataclass(frozen=True, kw_only=True)
class ApgdRules(AttackRules):
    """How APGD runs in a norm.

    Attributes:
        random_start: Maps clean images, a radius and a generator to starting points inside the ball.
        update: "momentum" moves every pixel along the norm's direction (Croce and Hein 2020).
            "sparse" moves only the steepest pixels (Croce and Hein 2021).
        restarts: The default number of runs of `apgd-ce`.
        targets: The default number of target classes of `apgd-t`.
        warmup_radii: Larger balls to search first, in order, as multiples of the radius.
    """

    attack_name = "APGD"

    random_start: Callable[[Tensor, float, torch.Generator], Tensor]
    update: Literal["momentum", "sparse"]
    restarts: int = 1
    targets: int = 9
    warmup_radii: tuple[float, ...] = ()


@dataclass(frozen=True, kw_only=True)
class SquareRules(AttackRules):
    """How Square runs in a norm.

    Attributes:
        sampler: Maps a radius and a generator to the source of Square's proposals.
    """

    attack_name = "Square"

    sampler: Callable[[float, torch.Generator], SquareSampler]


@dataclass(frozen=True, kw_only=True)
class FabRules(AttackRules):
    """How FAB runs in a norm.

    Attributes:
        smallest_move: Maps `weight` (n, d), `room` (n, d) and `needed` (n, 1), none of them negative, to the
            sizes of least norm with 0 <= size <= room and sum(weight * size) = needed, or to those that come
            closest. It may overwrite `room`.
    """

    attack_name = "FAB"

    smallest_move: Callable[[Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True, kw_only=True)
class CascadeRules(AttackRules):
    """What the cascade may assume about a norm.

    Attributes:
        always_nonlinear: Whether short attacks say little about long ones, whatever the model.
        square_often_wins: Whether Square often beats APGD on a model that is far from linear.
    """

    attack_name = "the cascade"

    always_nonlinear: bool
    square_often_wins: bool
