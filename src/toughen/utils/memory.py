"""How much memory this process may use."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from threading import Condition

import torch
from psutil import virtual_memory

_LEAST_AVAILABLE_SHARE = 0.7


def device_memory(device: torch.device) -> int:
    """Return the bytes that tensors on `device` may take in all."""
    if device.type == "cuda":
        return _share_of_gpu(device)
    if device.type == "mps":
        return torch.mps.recommended_max_memory()
    return memory_limit()


def _share_of_gpu(device: torch.device) -> int:
    """Return the GPU's memory, halved until this process can have most of it.

    Batch sizes follow from it, and results from those, so it must not move with each byte that others take.
    """
    free, total = torch.cuda.mem_get_info(device)
    allowed = total * torch.cuda.get_per_process_memory_fraction(device)
    available = min(free + torch.cuda.memory_reserved(device), allowed)
    share = total
    while share > 1 and available < _LEAST_AVAILABLE_SHARE * share:
        share //= 2
    return share


def memory_limit(root: Path = Path("/")) -> int:
    """Return the machine's memory in bytes, or less if a control group limits it, as Docker and Slurm do.

    Args:
        root: The folder that holds `proc` and `sys`.
    """
    limit = int(virtual_memory().total)
    for file in _limit_files(root):
        with suppress(OSError, ValueError):  # a group without a limit has no such file, or it says "max"
            limit = min(limit, int(file.read_text()))
    return limit


def _limit_files(root: Path) -> Iterator[Path]:
    """Yield the files that may hold a limit: those of the process's own groups, and of every group above them."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:  # not Linux
        return
    for membership in memberships:
        _, controllers, group_path = membership.split(":", 2)
        if controllers == "":  # cgroup v2
            mount = root / "sys/fs/cgroup"
            name = "memory.max"
        elif "memory" in controllers.split(","):
            mount = root / "sys/fs/cgroup/memory"
            name = "memory.limit_in_bytes"
        else:
            continue
        group = PurePosixPath(group_path.lstrip("/"))
        for folder in (group, *group.parents):
            yield mount / folder / name


class MemoryBudget:
    """A number of bytes that threads share. Work that needs more than all of them runs alone."""

    def __init__(self, total: int) -> None:
        self._total = total
        self._reserved = 0
        self._released = Condition()

    @contextmanager
    def reserve(self, needed: int) -> Iterator[None]:
        """Wait until `needed` bytes are free, and hold them."""
        with self._released:
            self._released.wait_for(lambda: self._reserved == 0 or self._reserved + needed <= self._total)
            self._reserved += needed
        try:
            yield
        finally:
            with self._released:
                self._reserved -= needed
                self._released.notify_all()
