"""Streams and events. All work runs in the order in which it is queued, whatever its stream."""

import threading
import time
from contextlib import contextmanager

from simulated_gpu.gpu import Gpu


class Stream:
    """Stands in for `torch.cuda.Stream`."""

    def __init__(self, device=None, priority=0, is_default=False):
        self.is_default = is_default

    def wait_stream(self, stream):
        pass

    def wait_event(self, event):
        pass

    def record_event(self, event=None):
        event = event or Event()
        event.record()
        return event

    def synchronize(self):
        Gpu.current.wait("synchronize")

    def is_capturing(self):
        return Gpu.current.capture is not None


DEFAULT_STREAM = Stream(is_default=True)


class _Current(threading.local):
    stream = DEFAULT_STREAM


_current = _Current()


def current_stream(device=None):
    return _current.stream


@contextmanager
def using_stream(stream):
    """Stands in for `torch.cuda.stream`."""
    before = _current.stream
    _current.stream = stream or before
    try:
        yield
    finally:
        _current.stream = before


class Event:
    """Stands in for `torch.cuda.Event`. Its work is done only when the host asks for the second time."""

    def __init__(self, *_, **__):
        self._position = 0
        self._was_asked = False

    def record(self, stream=None):
        self._position = Gpu.current.queued
        self._was_asked = False
        self._time = time.perf_counter()

    def query(self):
        gpu = Gpu.current
        if self._was_asked:
            gpu.finished = max(gpu.finished, self._position)
        self._was_asked = True
        return gpu.finished >= self._position

    def synchronize(self):
        if Gpu.current.finished < self._position:
            Gpu.current.wait("an event", until=self._position)

    def wait(self, stream=None):
        pass

    def elapsed_time(self, end):
        return 1000 * (end._time - self._time)
