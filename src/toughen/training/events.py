"""Sends a run's events to its callbacks, and keeps what they do from harming the run."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from toughen.training.callbacks import Callback, TrainingState
from toughen.utils.distributed import Ranks
from toughen.utils.errors import ToughenError
from toughen.utils.modules import own_autograd
from toughen.utils.random import all_seeded

log = logging.getLogger("toughen")


class CallbackFailed(Exception):
    """Leaves the training loop, on every rank at once, after a callback of any rank has raised."""


class Events:
    """Calls the callbacks. It holds back what they raise or ask for, until the ranks can agree on it.

    Attributes:
        wants_stop: Whether a callback of this rank has asked to end the run.
        outcome: What has become of the run. It is added as a note to a callback's exception.
    """

    def __init__(self, callbacks: Sequence[Callback], device: torch.device, ranks: Ranks) -> None:
        self.wants_stop = False
        self.outcome = ""
        self._callbacks = [callback for callback in callbacks if ranks.leads or callback.every_rank]
        self._device = device
        self._errors: list[BaseException] = []

    @property
    def has_failed(self) -> bool:
        """Whether a callback of this rank has raised."""
        return bool(self._errors)

    def request_stop(self) -> None:
        self.wants_stop = True

    def send(
        self, event: str, state: Callable[[], TrainingState], metrics: Mapping[str, Any] | None = None
    ) -> None:
        """Call the event's method of each callback, also if an earlier one raises. Each gets its own `state()`."""
        for number, callback in enumerate(self._callbacks):
            if not _overrides(callback, event):
                continue
            training = state()
            arguments = [] if metrics is None else [dict(metrics) if isinstance(metrics, dict) else metrics]
            key = (training.config.seed, "callback", number, event, training.updates, training.rank)
            try:
                with all_seeded(self._device, *key), own_autograd():
                    getattr(callback, event)(training, *arguments)
            except BaseException as error:  # people also end a run with sys.exit or KeyboardInterrupt
                self._errors.append(error)

    @contextmanager
    def ending(self, state: Callable[[], TrainingState]) -> Iterator[None]:
        """Send `on_end` however the context ends, and then raise what a callback has raised.

        Only one error can be raised, so any others are logged.
        """
        has_left_early = False
        try:
            try:
                yield
            except CallbackFailed:
                has_left_early = True
            finally:
                self.send("on_end", state)
            if self._errors:
                if self.outcome:
                    self._errors[0].add_note(self.outcome)
                raise self._errors.pop(0)
            if has_left_early:
                raise ToughenError("A callback has failed in another process; see its error there.")
        finally:
            while self._errors:
                log.error("A callback has failed as well.", exc_info=self._errors.pop(0))


def _overrides(callback: Callback, event: str) -> bool:
    return getattr(getattr(callback, event), "__func__", None) is not getattr(Callback, event)
