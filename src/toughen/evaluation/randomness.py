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

from toughen.engine import Engine

_PASSES = 6  # if no generator is seen to move
_PASSES_AFTER_A_DRAW = 600  # an event with a chance of 1% is then missed once in 400 times
_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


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
    scores = engine.scores(x).nan_to_num(0, 0, 0)
    draws_globally = _global_states(x.device) != global_before
    draws_privately = _states(own_generators) != own_before

    for _ in range(_PASSES_AFTER_A_DRAW if draws_globally or draws_privately else _PASSES):
        if (engine.scores(x).nan_to_num(0, 0, 0) - scores).norm() > 1e-5 * scores.norm():
            return Randomness(is_random=True, is_repeatable=draws_globally and not draws_privately)
    return Randomness(is_random=False, is_repeatable=True)


def _global_states(device: torch.device) -> list[Any]:
    generators = [torch.default_generator]
    if device.type == "cuda":
        generators.append(torch.cuda.default_generators[device.index])
    return [*_states(generators), random.getstate(), pickle.dumps(np.random.get_state())]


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
