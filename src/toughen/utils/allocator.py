"""Make the C allocator keep freed memory for the next pass.

glibc gives a pass's activations back to the system as they are freed, and the next pass faults every page in again.
That takes up to a quarter of a pass on a CPU.
"""

import ctypes
import os
import platform

_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4


def keep_freed_memory() -> None:
    """Change glibc's settings for the rest of the process, unless the user has set any. It cannot be undone."""
    is_set_by_user = any(name.startswith("MALLOC_") for name in os.environ) or "GLIBC_TUNABLES" in os.environ
    if platform.libc_ver()[0] != "glibc" or is_set_by_user:
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)  # never
