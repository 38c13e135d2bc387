"""How far a run has got, by its updates or by the clock, and the learning rate and radius that follow from that."""

import math
import time
from abc import ABC, abstractmethod
from collections import deque
from typing import Any

from toughen.config import ScheduleSettings

_INSTANT = 1e-6  # the share of a time budget that one update counts as
_CLOSING_SHARE = 0.01  # of a time budget, for storing the model and leaving


def batch_sizes(images: int, batch_size: int) -> list[int]:
    """Return the batches of an epoch. A short last one is evened out with the one before, for BatchNorm's sake."""
    full_batches, rest = divmod(images, batch_size)
    sizes = [batch_size] * full_batches
    if rest == 0:
        return sizes
    if full_batches and batch_size == 2:
        return [*sizes[:-1], 3]
    if full_batches and rest < batch_size / 2:
        last_two = batch_size + rest
        return [*sizes[:-1], math.ceil(last_two / 2), last_two // 2]
    return [*sizes, rest]


class Schedule(ABC):
    """A position that moves from 0 to `length`, in updates or in shares of the time."""

    length: float
    update_length: float  # how far one update moves the position
    total_updates: int | None = None  # if they are known beforehand

    def __init__(self) -> None:
        self.updates_done = 0
        self.done = False

    @property
    @abstractmethod
    def position(self) -> float:
        """Where the next update is."""

    @property
    def fraction(self) -> float:
        """The share of the run that is done."""
        return self.position / self.length

    @property
    def is_last_update(self) -> bool:
        """Whether the next update ends the run."""
        return self.position >= self.length - self.update_length

    def step(self) -> None:
        """Count an update."""
        self.done = self.is_last_update
        self.updates_done += 1

    def stop(self) -> None:
        """End the run before its time."""
        self.done = True

    def learning_rate_factor(self, settings: ScheduleSettings) -> float:
        """Return the share of the highest learning rate that the next update uses."""
        warmup = self.update_length * int(settings.warmup * self.length / self.update_length)
        if self.position < warmup:
            return (self.position + self.update_length) / (warmup + self.update_length)
        if settings.name == "cosine":
            return (1 + math.cos(math.pi * (self.position - warmup) / (self.length - warmup))) / 2
        if settings.name == "linear":
            return (self.length - self.position) / (self.length - warmup)
        drops = sum(self.fraction >= drop for drop in settings.drops)
        factors = settings.factors + settings.factors[-1:] * drops
        return math.prod(factors[:drops])

    def radius_factor(self, warmup_share: float) -> float:
        """Return the share of the full radius that the next update uses."""
        if warmup_share == 0:
            return 1.0
        return min(1.0, (self.position + self.update_length) / (warmup_share * self.length))

    def state_dict(self) -> dict[str, Any]:
        return {"updates_done": self.updates_done, "finished": self.done, "clock": None, "seconds_used": 0.0}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.updates_done = state["updates_done"]
        self.done = state["finished"]


class EpochSchedule(Schedule):
    """A run of a fixed number of updates."""

    update_length = 1

    def __init__(self, total_updates: int) -> None:
        super().__init__()
        self.length = total_updates
        self.total_updates = total_updates

    @property
    def position(self) -> float:
        return self.updates_done


class ClockSchedule(Schedule):
    """A run of a fixed time. It follows the clock, so it ends on time whatever slows it down.

    Args:
        seconds: The time of all commands together, if the run is resumed.
        started: When this command began, by `time.monotonic`.
    """

    length = 1.0
    update_length = _INSTANT

    def __init__(self, seconds: float, started: float) -> None:
        super().__init__()
        self._seconds = seconds
        self._started = started
        self._share_done = 0.0
        self._earlier_seconds = 0.0  # of interrupted commands
        self._reserved_seconds = 0.0
        self._last_reading: float | None = None
        self._recent_batches: deque[float] = deque(maxlen=2)

    @property
    def position(self) -> float:
        return min(self._share_done, self.length - self.update_length)

    @property
    def seconds_used(self) -> float:
        """Since the run's first command began, without the time between commands."""
        return self._earlier_seconds + time.monotonic() - self._started

    @property
    def seconds_left(self) -> float:
        """For training, after what is reserved for ending the run."""
        return self._seconds * (1 - _CLOSING_SHARE) - self._reserved_seconds - self.seconds_used

    @property
    def batch_seconds(self) -> float:
        """The shorter of the last two batches' times, as a check or a checkpoint may have lengthened one."""
        return min(self._recent_batches, default=0.0)

    def read_clock(self, reserved_seconds: float, after_batch: bool) -> float:
        """Return the share of the run that is done by this process's clock. All ranks then `move_to` the leader's.

        Args:
            reserved_seconds: The time to keep for the last validation and check.
            after_batch: Whether only a batch has run since the last reading.
        """
        self._reserved_seconds = reserved_seconds
        previous_reading = self._last_reading
        self._last_reading = self.seconds_used
        if previous_reading is None:
            return self._share_done
        elapsed = self._last_reading - previous_reading
        if after_batch:
            self._recent_batches.append(elapsed)
        left = self.seconds_left
        if left <= self.batch_seconds:  # one more batch follows, so that much is kept in hand
            return 1.0
        return self._share_done + (1 - self._share_done) * elapsed / (elapsed + left)

    def move_to(self, share_done: float) -> None:
        """Set the share of the run that is done."""
        self._share_done = share_done

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"clock": self._share_done, "seconds_used": self.seconds_used}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._share_done = state["clock"]
        self._earlier_seconds = state["seconds_used"]
