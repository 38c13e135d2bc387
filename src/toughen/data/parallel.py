"""An ordered `map` on threads, which is enough because Pillow and NumPy release the interpreter's lock."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

_THREADS = min(os.process_cpu_count() or 1, 16)


def parallel_map[Input, Output](
    function: Callable[[Input], Output], inputs: Iterable[Input], threads: int = _THREADS
) -> Iterator[Output]:
    """Yield `function` of each input in order, working only a few inputs ahead."""
    with ThreadPoolExecutor(threads) as pool:
        yield from pool.map(function, inputs, buffersize=2 * threads)
