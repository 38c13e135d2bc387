"""SIGTERM and Ctrl-C wait until the run has been stored, and then do what they always do."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Interrupted(BaseException):
    """Leaves the loop once a signal has come."""


class Signals:
    def __init__(self) -> None:
        self.received, self._at_once = 0, False

    def _handle(self, number: int, _frame: object) -> None:
        impatient, self.received = self.received == number == signal.SIGINT, number
        if impatient:
            raise KeyboardInterrupt
        if self._at_once:
            raise Interrupted

    @contextmanager
    def deferred(self, wanted: bool) -> Iterator[None]:
        """Only the main thread gets signals, and one that the caller ignores stays ignored."""
        numbers = (signal.SIGINT, signal.SIGTERM) * (
            wanted and threading.current_thread() is threading.main_thread()
        )
        before = {
            it: signal.signal(it, self._handle)
            for it in numbers
            if signal.getsignal(it) not in (signal.SIG_IGN, None)
        }
        stopped = False
        try:
            yield
        except Interrupted:
            stopped = True
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
        if self.received:
            signal.raise_signal(self.received)
        if stopped:  # the caller's own handler has returned, but there is no finished run to give back
            raise SystemExit(128 + self.received)

    @contextmanager
    def at_once(self, wanted: bool) -> Iterator[None]:
        """For long work that changes nothing, and so can be left at any point."""
        self._at_once = wanted
        try:
            if wanted and self.received:
                raise Interrupted
            yield
        finally:
            self._at_once = False
