"""A user's own attack: a function `f(model, x, y, threat)` that returns adversarial images."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from toughen.attacks.attack_state import AttackState
from toughen.attacks.lending import lent
from toughen.attacks.own_code import function_name, require_arguments
from toughen.engine import Engine
from toughen.threats import Threat
from toughen.utils.errors import ToughenError
from toughen.utils.modules import full_precision, own_autograd
from toughen.utils.random import all_seeded

type AttackFunction = Callable[[nn.Module, Tensor, Tensor, Threat], Any]
"""Maps the model, clean images, their labels and the threat to adversarial images."""

_COMPARED_IMAGES = 2
_ROUNDING = 1e-5  # as a share of the scores' norm


def require_attack_function(function: Callable[..., Any]) -> None:
    """Raise a `ToughenError` unless `function` can be called as an attack."""
    if any(base.__module__.startswith("torchattacks.") for base in type(function).__mro__):
        name = type(function).__name__
        raise ToughenError(
            f"The {name} of torchattacks is tied to one model and radius; build it inside a function, as in "
            f"lambda model, x, y, threat: torchattacks.{name}(model, eps=threat.eps)(x, y)."
        )
    require_arguments(function, "attack", "model", "x", "y", "threat")


def own_attack(function: AttackFunction, state: AttackState) -> None:
    """Run `function` on the unbroken images, as many at a time as suit the device, and judge what it returns."""
    standing = state.standing()
    if len(standing) == 0:
        return
    engine = state.engine
    for index in standing.tensor_split(math.ceil(len(standing) / engine.chunk)):
        rows = index if len(index) >= engine.least_batch else index.repeat(engine.least_batch)
        with _answers_unchanged(function, state), full_precision(engine.device):
            images = call_attack(function, engine, state.x[rows], state.y[rows], state.threat, state.generator)
        candidates = images[: len(index)]
        state.outside_threat += int((~state.threat.allows(state.x[index], candidates)).sum())
        state.judge(index, candidates)


@contextmanager
def _answers_unchanged(function: AttackFunction, state: AttackState) -> Iterator[None]:
    """Raise a `ToughenError` if the model has changed in a way that `lent` cannot undo, as by a global switch."""
    if state.is_random:  # its answers cannot be compared
        yield
        return

    def answers() -> Tensor:
        with all_seeded(state.x.device, "unchanged"):
            return state.engine.scores(state.engine.probe[:_COMPARED_IMAGES]).float().nan_to_num(0, 0, 0)

    before = answers()
    yield
    if (answers() - before).norm() > _ROUNDING * before.norm():
        raise ToughenError(
            f"The model answers differently after the attack {function_name(function)}, so its images cannot be "
            "judged; make the attack put back whatever it switches."
        )


def call_attack(
    function: AttackFunction, engine: Engine, x: Tensor, y: Tensor, threat: Threat, generator: torch.Generator
) -> Tensor:
    """Return the function's images, with the type and device of `x`. They may lie outside the threat.

    Args:
        function: The user's attack. It cannot change `x`, `y` or the model.
        engine: Lends its module, and counts the passes.
        x: The clean images.
        y: Their labels.
        threat: What the attacker may do.
        generator: Seeds the global generators that the function draws from.
    """
    seed = int(torch.randint(2**31, (), generator=generator, device=generator.device))
    with own_autograd(), all_seeded(x.device, seed), lent(engine) as model:
        returned = function(model, x.detach().clone(), y.detach().clone(), threat)

    name = function_name(function)
    if isinstance(returned, np.ndarray):
        returned = torch.from_numpy(returned.copy())
    if not isinstance(returned, Tensor):
        kind = "nothing" if returned is None else f"a {type(returned).__name__}"
        raise ToughenError(f"The attack {name} returned {kind}; return the adversarial images as one tensor.")
    if returned.shape != x.shape:
        raise ToughenError(
            f"The attack {name} returned the shape {tuple(returned.shape)} for images of shape {tuple(x.shape)}; "
            "return one image for each that it gets."
        )
    if not returned.is_floating_point():
        raise ToughenError(f"The attack {name} returned {returned.dtype}; return floats in [0, 1].")
    return returned.detach().to(x, copy=True)
