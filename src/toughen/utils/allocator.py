"""Reuse freed memory from one pass to the next, without changing any setting of the allocator.

glibc gives a pass's activations back to the system as they are freed, and the next pass faults every page in again.
That takes up to a quarter of a pass on a CPU. But glibc can only give back the top of its heap. So we grow the
heap, keep one block at its top, and free all below it. That room costs no memory until it is used.
"""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from toughen.utils.memory import memory_limit

_BLOCK_BYTES = 30 << 20  # glibc keeps blocks of 32 MiB or more outside its heap
_MOST_ROOM_BYTES = 16 << 30

_has_room = ContextVar("has_room", default=False)


@contextmanager
def reusing_memory() -> Iterator[None]:
    """Keep freed memory in the process while the context is open, and give it back afterwards."""
    if _has_room.get() or platform.libc_ver()[0] != "glibc" or _has_address_space_limit():
        yield
        return
    libc = ctypes.CDLL(None)
    libc.malloc.argtypes = [ctypes.c_size_t]
    libc.malloc.restype = ctypes.c_void_p
    libc.free.argtypes = [ctypes.c_void_p]
    libc.malloc_trim.argtypes = [ctypes.c_size_t]

    libc.free(libc.malloc(_BLOCK_BYTES + (1 << 20)))  # blocks come from the heap once a larger one was freed
    room = min(memory_limit() // 2, _MOST_ROOM_BYTES)
    *lower_blocks, top_block = [libc.malloc(_BLOCK_BYTES) for _ in range(1 + room // _BLOCK_BYTES)]
    for block in lower_blocks:
        libc.free(block)
    try:
        with _has_room.set(True):
            yield
    finally:
        libc.free(top_block)
        libc.malloc_trim(2 * _BLOCK_BYTES)


def _has_address_space_limit() -> bool:
    """Return whether unused room would count against a limit, as under `ulimit -v`."""
    import resource  # not on Windows

    limits = (resource.RLIMIT_AS, resource.RLIMIT_DATA)
    return any(resource.getrlimit(limit)[0] != resource.RLIM_INFINITY for limit in limits)
