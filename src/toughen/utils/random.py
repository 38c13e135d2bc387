"""Named random streams. Each user of randomness has its own, so adding one never shifts another."""

import hashlib
import itertools
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from toughen.utils.mps import DefaultMpsGenerator

_fresh_seeds = itertools.count()


def derive_seed(*key: object) -> int:
    """Return the seed of the stream that `key` names. It is the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=7).digest())


def fresh_seed() -> int:
    """Return another seed at each call, and leave torch's global generator as it is.

    A program that calls `torch.manual_seed` gets the same ones each time that it is run.
    """
    return derive_seed(torch.initial_seed(), next(_fresh_seeds))


def generator(device: torch.device | str, *key: object) -> torch.Generator:
    """Return a new generator on `device`, at the start of the stream that `key` names."""
    return torch.Generator(device).manual_seed(derive_seed(*key))


def global_generators(device: torch.device) -> list[torch.Generator | DefaultMpsGenerator]:
    """Return the generators that dropout and initialisers use: the host's, and that of `device`."""
    if device.type == "cuda":
        torch.cuda.init()
        return [torch.default_generator, torch.cuda.default_generators[device.index]]
    if device.type == "mps":
        return [torch.default_generator, DefaultMpsGenerator()]
    return [torch.default_generator]


@contextmanager
def seeded(device: torch.device, *key: object) -> Iterator[None]:
    """Seed torch's global generators, and put them back afterwards."""
    generators = global_generators(device)
    states = [rng.get_state() for rng in generators]
    for rng in generators:
        rng.manual_seed(derive_seed(*key))
    try:
        yield
    finally:
        for rng, state in zip(generators, states, strict=True):
            rng.set_state(state)


@contextmanager
def all_seeded(device: torch.device, *key: object) -> Iterator[None]:
    """Do as `seeded` does, for NumPy's and Python's global generators too, which a user's model may draw from."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    random.seed(derive_seed(*key))
    np.random.seed(derive_seed(*key) % 2**32)
    try:
        with seeded(device, *key):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
