"""A run's time limit. The schedule follows the clock, so the run ends on time whatever slows it down."""

import time
from dataclasses import dataclass, field

_CLOSING_SHARE = 0.01  # for storing the model and leaving


@dataclass
class Budget:
    seconds: float
    started: float  # when the command began, by `time.monotonic`
    earlier: float = 0.0  # the seconds that interrupted commands have used
    closing: float = 0.0  # what the end of an epoch has been seen to take
    _last: float | None = field(default=None, init=False)

    @property
    def used(self) -> float:
        return self.earlier + time.monotonic() - self.started

    def advanced(self, progress: float) -> float:
        """The share of the run that is done, from the share at the last call."""
        last, self._last = self._last, self.used
        if last is None:
            return progress
        step, left = self._last - last, self.seconds * (1 - _CLOSING_SHARE) - self.closing - last
        # At 1, one more batch follows, so that much is kept in hand.
        return 1.0 if left < 2 * step else progress + (1 - progress) * step / left
