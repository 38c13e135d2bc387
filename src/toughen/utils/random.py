"""Named random streams. Each user of randomness has its own, so adding one never shifts another."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch


def derive_seed(*key: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=7).digest())


def generator(device: torch.device | str, *key: object) -> torch.Generator:
    return torch.Generator(device).manual_seed(derive_seed(*key))


@contextmanager
def seeded(device: torch.device, *key: object) -> Iterator[None]:
    """Seed torch's global generators, which dropout and initialisers use, and put them back afterwards."""
    shared = [torch.default_generator]
    if device.type == "cuda":
        torch.cuda.init()
        shared.append(torch.cuda.default_generators[device.index])
    states = [source.get_state() for source in shared]
    for source in shared:
        source.manual_seed(derive_seed(*key))
    try:
        yield
    finally:
        for source, state in zip(shared, states, strict=True):
            source.set_state(state)
