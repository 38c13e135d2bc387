"""Ends this process when another rank has died, so that the job fails and torchrun can restart it.

A collective's own timeout cannot tell a dead rank from a slow one, and one rank's share of an evaluation can take
hours longer than another's. So a thread of each rank answers the others, whatever its main thread is doing.
"""

import logging
import math
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
from torch import distributed

from toughen.utils.errors import ToughenError

log = logging.getLogger("toughen")

TIMEOUT_VARIABLE = "TOUGHEN_RANK_TIMEOUT"
_DEFAULT_SECONDS = 120
_MOST_SECONDS = 86_400
_SECONDS_BETWEEN_BEATS = 0.5


def silence_limit() -> timedelta:
    """Return how long a rank may be silent before it counts as dead."""
    text = os.environ.get(TIMEOUT_VARIABLE) or str(_DEFAULT_SECONDS)
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 1 <= seconds <= _MOST_SECONDS:
        raise ToughenError(f"{TIMEOUT_VARIABLE} is {text!r}; give a number of seconds from 1 to {_MOST_SECONDS}.")
    return timedelta(seconds=seconds)


@contextmanager
def heartbeat(group: distributed.ProcessGroup) -> Iterator[None]:
    """Watch the other ranks until all have left this context, or one has failed.

    Args:
        group: A gloo group that nothing else uses, whose timeout is `silence_limit()`.
    """
    if any(isinstance(thread, _Beater) for thread in threading.enumerate()):  # as when a part calls `evaluate`
        yield
        return
    beater = _Beater(group)
    beater.start()
    try:
        yield
    except BaseException:
        beater.has_failed = True
        raise
    finally:
        beater.has_left.set()
        beater.join()


class _Beater(threading.Thread):
    def __init__(self, group: distributed.ProcessGroup) -> None:
        super().__init__(name="toughen-heartbeat", daemon=True)
        self.has_left = threading.Event()
        self.has_failed = False
        self._group = group
        self._grace_seconds = silence_limit().total_seconds() / 4

    def run(self) -> None:
        cause = self._beat_until_the_end()
        # The main thread may be about to fail in the same way, and then it has more to say.
        if cause is None or self.has_left.wait(self._grace_seconds):
            return
        log.error("Another process of this job %s, so this one ends too; the same command resumes.", cause)
        os._exit(1)  # the main thread may be inside a collective, which no exception or signal can leave

    def _beat_until_the_end(self) -> str | None:
        """Return what went wrong with another rank, or None once all have left."""
        while True:
            has_left = self.has_left.wait(_SECONDS_BETWEEN_BEATS)
            counts = torch.tensor([has_left, self.has_failed], dtype=torch.int64, device="cpu")
            try:
                distributed.all_reduce(counts, group=self._group)
            except RuntimeError:
                return "has died or cannot be reached"
            left, failed = counts.tolist()
            if failed:
                return "has failed"
            if left == self._group.size():
                return None
