"""What an attack does when its own tensors, and not the model's, fill the device."""

from collections.abc import Callable

import torch

from toughen.attacks import AttackState
from toughen.engine import release_graphs
from toughen.utils.errors import DeviceFullError
from toughen.utils.mps import is_out_of_memory


def in_parts_that_fit(search: Callable[[AttackState], None], state: AttackState) -> None:
    """Run `search` on the unbroken images of `state`: all at once, or else on one half after the other."""
    if _fits(search, state):
        return
    if release_graphs() and _fits(search, state):
        return
    standing = state.standing()
    if len(standing) <= 1:
        raise DeviceFullError
    for waiting in standing.chunk(2)[::-1]:
        # An attack passes over the images that count as broken.
        is_waiting = torch.zeros_like(state.broken).index_fill_(0, waiting, True) & ~state.broken
        state.broken |= is_waiting
        in_parts_that_fit(search, state)
        state.broken &= ~is_waiting


def _fits(search: Callable[[AttackState], None], state: AttackState) -> bool:
    """Run `search`, and return whether memory sufficed. Either way, the images that it has broken stay so."""
    before = (state.engine, state.stage, state.outside_threat)
    try:
        search(state)
    except (RuntimeError, DeviceFullError) as error:
        if not (isinstance(error, DeviceFullError) or is_out_of_memory(error)):
            raise
        state.engine, state.stage, state.outside_threat = before
        return False
    return True
