"""SIGTERM and Ctrl-C wait until the run has been stored, and then do what they always do."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class Interrupted(BaseException):
    """Leaves the training loop once a signal has come."""


class DeferredSignals:
    """Holds back SIGINT and SIGTERM. The caller's handlers are put back afterwards."""

    def __init__(self) -> None:
        self.received = 0  # the number of the latest signal
        self._is_interruptible = False

    @contextmanager
    def deferring(self) -> Iterator[None]:
        """Note signals until the context ends, by itself or by `Interrupted`. Then raise them again."""
        handlers = self._take_over_handlers()
        was_interrupted = False
        try:
            yield
        except Interrupted:
            was_interrupted = True
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
        if self.received:
            signal.raise_signal(self.received)
        if was_interrupted:  # the caller's own handler has returned, but there is no finished run to give back
            raise SystemExit(128 + self.received)

    def stop_on(self, number: int) -> None:
        """Raise `Interrupted` if this or another rank has received a signal, whose `number` is then not 0."""
        if number:
            self.received = number
            raise Interrupted

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """Let a signal raise `Interrupted` at once, for long work that changes nothing."""
        self._is_interruptible = True
        try:
            self.stop_on(self.received)
            yield
        finally:
            self._is_interruptible = False

    def _take_over_handlers(self) -> dict[int, Any]:
        """Install our handler, and return those that it replaces. An ignored signal stays ignored."""
        handlers: dict[int, Any] = {}
        if threading.current_thread() is not threading.main_thread():  # only that one gets signals
            return handlers
        for number in (signal.SIGINT, signal.SIGTERM):
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                handlers[number] = signal.signal(number, self._handle)
        return handlers

    def _handle(self, number: int, _frame: object) -> None:
        is_second_ctrl_c = number == signal.SIGINT and self.received == signal.SIGINT
        self.received = number
        if is_second_ctrl_c:
            raise KeyboardInterrupt
        if self._is_interruptible:
            raise Interrupted
