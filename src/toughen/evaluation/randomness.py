"""Find out whether a model is random, even if it draws only once for each batch and seldom acts on it."""

import pickle
import random
from collections.abc import Iterator
from contextlib import suppress
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from toughen.attacks import margin
from toughen.engine import Engine, Loss, forward_operations
from toughen.utils.random import global_generators

_PASSES = 6  # if no generator is seen to move
_PASSES_AFTER_A_DRAW = 600  # an event with a chance of 1% is then missed once in 400 times
_MOST_OPERATIONS = 1e10  # in those passes; what a large model then hides shows when its mistakes are checked
_OPERATIONS_TO_READ_A_WEIGHT = 100  # on one image, memory sets the pace
_CLEAR_MARGIN = 1e-3  # as a share of the largest score; less may be rounding in a batch of another size
_SOURCES_OF_ENTROPY = frozenset(
    ["default_rng", "Generator", "Random", "RandomState", "SystemRandom", "urandom", "secrets", "time", "time_ns"]
)
_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


class ChangedAnswerError(Exception):
    """A model that seemed deterministic has given two answers for one image."""


class Randomness(NamedTuple):
    """Whether a model's answers vary, and whether `all_seeded` then makes it repeat its draws."""

    is_random: bool
    is_repeatable: bool


def find_randomness(engine: Engine, x: Tensor) -> Randomness:
    """Run the model on `x` until its answer changes, and for much longer if it draws random numbers.

    A draw alone proves nothing, as some layers draw in eval mode and ignore the result.
    """
    own_generators = list(_own_generators(engine.module))
    global_before = _global_states(x.device)
    own_before = _states(own_generators)
    engine.scores(x)
    draws_globally = _global_states(x.device) != global_before
    draws_privately = _states(own_generators) != own_before

    is_random = _answer_changes(engine, x, _PASSES)
    if not is_random and (draws_globally or draws_privately or _names_entropy(engine.module)):
        is_random = _answer_changes(engine, x[:1], _affordable_passes(engine))
    return Randomness(is_random, is_repeatable=not is_random or (draws_globally and not draws_privately))


def require_same_mistakes(engine: Engine, x: Tensor, y: Tensor, loss: Loss = margin) -> None:
    """Score images that have fooled the model again, and raise `ChangedAnswerError` if one clearly does not now.

    Args:
        engine: If it averages over draws, the model is known to be random, and nothing is checked.
        x: The images.
        y: Their classes, as `loss` takes them.
        loss: Positive where the model is fooled.
    """
    if engine.draws > 1 or len(x) == 0:
        return
    scores = engine.scores(x)
    tolerance = max(_CLEAR_MARGIN, 16 * torch.finfo(engine.dtype).eps) * scores.abs().max()
    if (loss(scores, y) < -tolerance).any():
        raise ChangedAnswerError


def _answer_changes(engine: Engine, x: Tensor, passes: int) -> bool:
    """Return whether any two of this many passes differ."""
    answers = (engine.scores(x).nan_to_num(0, 0, 0) for _ in range(passes))
    first = next(answers)
    return any((answer - first).norm(2) > 1e-5 * first.norm(2) for answer in answers)


def _affordable_passes(engine: Engine) -> int:
    """Return how often to run one image. It is counted and not timed, so that an evaluation repeats exactly."""
    weights = sum(weight.numel() for weight in engine.module.parameters())
    cost = forward_operations(engine.module, engine.probe) + _OPERATIONS_TO_READ_A_WEIGHT * weights
    return min(max(int(_MOST_OPERATIONS / max(cost, 1)), _PASSES), _PASSES_AFTER_A_DRAW)


def _names_entropy(module: nn.Module) -> bool:
    """Return whether a layer's code names a way to draw afresh, which moves no generator that can be watched."""
    for layer in module.modules():
        for value in (*vars(layer).values(), type(layer).forward):
            if isinstance(value, FunctionType) and _SOURCES_OF_ENTROPY.intersection(value.__code__.co_names):
                return True
    return False


def _global_states(device: torch.device) -> list[Any]:
    torch_states = [rng.get_state().numpy().tobytes() for rng in global_generators(device)]
    return [*torch_states, random.getstate(), pickle.dumps(np.random.get_state())]


def _states(generators: list[Any]) -> list[bytes]:
    states = []
    for rng in generators:
        if isinstance(rng, torch.Generator):
            states.append(rng.get_state().numpy().tobytes())
        elif isinstance(rng, random.SystemRandom):  # it has no state, so it may have drawn
            states.append(rng.randbytes(8))
        else:
            states.append(pickle.dumps(rng))
    return states


def _own_generators(module: nn.Module) -> Iterator[Any]:
    """Yield the generators that the layers hold, or that their functions name or close over."""
    for layer in module.modules():
        for value in (*vars(layer).values(), type(layer).forward):
            for candidate in (value, *_variables_of(value)):
                if isinstance(candidate, _GENERATORS):
                    yield candidate


def _variables_of(function: Any) -> Iterator[Any]:
    if not isinstance(function, FunctionType):
        return
    for name in function.__code__.co_names:
        yield function.__globals__.get(name)
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # the variable has no value yet
            yield cell.cell_contents
