"""What a simulated GPU is, and what has happened on it."""

import sys
from collections import Counter
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from warnings import warn

import torch

import toughen
from simulated_gpu.memory import Memory

_PACKAGE = Path(toughen.__file__).parent


class SilentFault(BaseException):
    """A fault that a real GPU would answer with wrong numbers. No `except Exception` may hide it."""


@dataclass(eq=False)
class Gpu:
    """A simulated GPU. Its hardware may be changed at any time.

    Args:
        kind: "cuda" or "mps".
        name: What torch calls it.
        capability: CUDA's compute capability. A T4 has (7, 5).
        architectures: Those that torch has kernels for.
        total_memory: The bytes that it has. For the bytes that are free, see `Memory`.

    Attributes:
        launches: The kernels and replays that the host has started, by the line of toughen that started them.
        waits: The times that the host has waited for the GPU, by the line of toughen that waited.
        products: The convolutions and matrix products, by precision: "tf32", "float32", "float16" or "bfloat16".
        errors: The broken rules, also those whose exception toughen has caught.
        recordings: The number of graphs that were recorded.
        replays: The number of times that a graph was replayed.
        capture: The graph that is being recorded, or None.
    """

    current = None  # the one that is being simulated

    kind: str = "cuda"
    name: str = "Simulated GPU"
    capability: tuple[int, int] = (8, 0)
    architectures: tuple[str, ...] = ("sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120")
    total_memory: int = 8 * 2**30

    def __post_init__(self):
        self.device = torch.device(self.kind, 0)
        self.memory = Memory(self)
        self.launches = Counter()
        self.waits = Counter()
        self.products = Counter()
        self.errors = []
        self.recordings = 0
        self.replays = 0
        self.capture = None
        self.sync_debug_mode = 0
        # The GPU is as slow as it may be: of the work that is queued, it finishes only what the host waits for.
        self.queued = 0
        self.finished = 0

    def launch(self):
        """Count one piece of work that the host queues."""
        if self.kind == "cuda" and not _has_kernels(self.capability, tuple(self.architectures)):
            raise self.error(torch.AcceleratorError("CUDA error: no kernel image is available for execution"))
        self.launches[calling_line()] += 1
        self.queued += 1

    def wait(self, reason, until=None):
        """Count one wait of the host, for the first `until` pieces of work, or for all that is queued."""
        if self.capture is not None:
            raise self.error(RuntimeError(f"CUDA error: {reason} is not permitted when stream is capturing"))
        if self.sync_debug_mode == 2:
            raise RuntimeError("called a synchronizing CUDA operation")
        if self.sync_debug_mode == 1:
            warn("called a synchronizing CUDA operation", stacklevel=2)
        self.waits[calling_line()] += 1
        self.finished = self.queued if until is None else max(until, self.finished)

    def error(self, exception):
        """Note a broken rule, and return `exception` for the caller to raise."""
        self.errors.append(f"{calling_line()}: {exception}")
        return exception


@cache
def _has_kernels(capability, architectures):
    """Machine code runs within its major version, and PTX ("compute_90") on every later GPU too."""
    for architecture in architectures:
        form, _, number = architecture.partition("_")
        built_for = divmod(int(number.rstrip("af")), 10)
        if built_for <= capability and (form == "compute" or built_for[0] == capability[0]):
            return True
    return False


def calling_line():
    """Return the innermost line of toughen on the stack, such as "attacks/pgd.py:12"."""
    frame = sys._getframe(2)
    while frame is not None:
        file = _name_in_package(frame.f_code.co_filename)
        if file is not None:
            return f"{file}:{frame.f_lineno}"
        frame = frame.f_back
    return "outside toughen"


@cache
def _name_in_package(file):
    path = Path(file)
    return path.relative_to(_PACKAGE).as_posix() if path.is_relative_to(_PACKAGE) else None
