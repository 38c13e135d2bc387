"""Callbacks watch a run and may stop it. They get copies and random streams of their own, so cannot change it."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import nn

from toughen.config import Config
from toughen.models import ModelInfo, remember
from toughen.threats import Threat
from toughen.utils.errors import ToughenError, unknown
from toughen.utils.modules import copy_module, set_mode
from toughen.utils.plugins import definition_in, names_a_file

EVENTS = ("on_start", "on_update", "on_epoch", "on_checkpoint", "on_end")


@dataclass
class TrainingState:
    """The run at the time of an event.

    Attributes:
        config: Every setting, resolved.
        path: The run's folder, if it is stored.
        rank: The number of this process under torchrun, and otherwise 0.
        epoch: The epoch that is being trained or has just ended, counted from 1.
        updates: The number of weight updates so far, with those before the run was resumed.
        progress: The share of the planned run that is done, from 0 to 1.
        best_epoch: The best epoch so far, or 0 before the first has ended.
        finished: Whether the run has its final model.
    """

    config: Config
    path: Path | None
    rank: int
    epoch: int
    updates: int
    progress: float
    best_epoch: int
    finished: bool
    _info: ModelInfo
    _model: nn.Module
    _request_stop: Callable[[], None]

    def __repr__(self) -> str:
        return f"TrainingState(epoch={self.epoch}, updates={self.updates}, path={self.path})"

    @property
    def settings(self) -> dict[str, Any]:
        """Every setting as plain data, as config.toml holds them."""
        return self.config.tables()

    @property
    def threat(self) -> Threat:
        """The threat that the model is trained for."""
        return self.config.threat

    @property
    def history(self) -> list[dict[str, Any]]:
        """The metrics of each epoch that has ended, as metrics.jsonl holds them."""
        return [dict(line) for line in self._info.history]

    @cached_property
    def model(self) -> nn.Module:
        """A copy of the model in eval mode, or of its EMA if there is one. It is made when it is first read."""
        model = set_mode(copy_module(self._model), training=False)
        if self.updates > 0:  # so that `toughen.evaluate` does not test it on its training images
            remember(model.state_dict(), self._info)
        return model

    def stop(self) -> None:
        """End the run early: at once in `on_epoch`, and otherwise after a batch. It is then a finished run."""
        self._request_stop()


class Callback:
    """Watches `toughen.train`. Override the events that you need.

    If one raises, the run is stored, and the exception then reaches the caller of `train`.

    Attributes:
        every_rank: Whether every process of torchrun gets the events. By default only the first does.
    """

    every_rank = False

    def on_start(self, training: TrainingState) -> None:
        """Called before the first update, and again whenever the run is resumed."""

    def on_update(self, training: TrainingState, metrics: Mapping[str, float]) -> None:
        """Called after each weight update. The host waits for a GPU only if a value of `metrics` is read."""

    def on_epoch(self, training: TrainingState, metrics: dict[str, Any]) -> None:
        """Called after each epoch's validation, with its line of metrics.jsonl."""

    def on_checkpoint(self, training: TrainingState) -> None:
        """Called each time that the run has been stored in `training.path`."""

    def on_end(self, training: TrainingState) -> None:
        """Called last, also after an error or a signal. `training.finished` tells those from a proper end."""


type CallbackSpec = Callback | type[Callback] | str


def read_callbacks(given: CallbackSpec | Sequence[CallbackSpec]) -> list[Callback]:
    """Return the callbacks that are given as objects, as classes or as "file.py:Class"."""
    specs = given if isinstance(given, list | tuple) else [given]
    return [_read_callback(spec) for spec in specs]


def _read_callback(spec: object) -> Callback:
    callback = spec
    if isinstance(spec, str) and names_a_file(spec):
        callback = definition_in(spec)
    if isinstance(callback, type) and issubclass(callback, Callback):
        callback = _instance_of(callback)
    if not isinstance(callback, Callback):
        name = spec if isinstance(spec, str) else getattr(spec, "__name__", type(spec).__name__)
        raise ToughenError(f"{name} is not a callback; subclass toughen.Callback, or name such a file.py:Class.")
    for name in dir(type(callback)):
        # Such a method would never be called, as happens to those of a callback that was written for Lightning.
        if name.startswith("on_") and name not in EVENTS and callable(getattr(type(callback), name)):
            raise unknown(f"event in {type(callback).__name__}:", name, EVENTS)
    for event in EVENTS:
        _require_event_arguments(callback, event)
    return callback


def _require_event_arguments(callback: Callback, event: str) -> None:
    """Refuse a method with other arguments than its event's, which might otherwise fail only after hours."""
    own, *arguments = inspect.signature(getattr(Callback, event)).parameters
    try:
        inspect.signature(getattr(callback, event)).bind(*arguments)
    except TypeError:
        raise ToughenError(
            f"{type(callback).__name__}.{event} has the wrong arguments; give it ({own}, {', '.join(arguments)})."
        ) from None


def _instance_of(kind: type[Callback]) -> Callback:
    try:
        inspect.signature(kind).bind()
    except TypeError:
        raise ToughenError(f"{kind.__name__} needs arguments; give them defaults, or pass an instance.") from None
    return kind()
