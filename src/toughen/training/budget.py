"""A run's time limit. The schedule follows the clock, so the run ends on time whatever slows it down."""

import time
from collections import deque
from dataclasses import dataclass, field

_CLOSING_SHARE = 0.01  # for storing the model and leaving


@dataclass
class Budget:
    seconds: float
    started: float  # when the command began, by `time.monotonic`
    earlier: float = 0.0  # the seconds that interrupted commands have used
    closing: float = 0.0  # the seconds for the last checks and the last validation
    _last: float | None = field(default=None, init=False)
    _batches: deque[float] = field(default_factory=lambda: deque(maxlen=2), init=False)

    @property
    def used(self) -> float:
        return self.earlier + time.monotonic() - self.started

    @property
    def left(self) -> float:
        """For training."""
        return self.seconds * (1 - _CLOSING_SHARE) - self.closing - self.used

    @property
    def batch_seconds(self) -> float:
        """The shorter of the last two, as a check or a checkpoint may have lengthened one."""
        return min(self._batches, default=0.0)

    def advanced(self, progress: float, by_batch: bool) -> float:
        """The share of the run that is done, from the share at the last call."""
        last, self._last = self._last, self.used
        if last is None:
            return progress
        elapsed, left = self._last - last, self.left
        if by_batch:
            self._batches.append(elapsed)
        # At 1, one more batch follows, so that much is kept in hand.
        return 1.0 if left <= self.batch_seconds else progress + (1 - progress) * elapsed / (elapsed + left)
