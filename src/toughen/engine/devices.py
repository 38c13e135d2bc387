"""Which device a name stands for, and what that device can do."""

import logging
import os
import re

import torch

from toughen.utils.errors import ToughenError

log = logging.getLogger("toughen")

_MPS = torch.device("mps", 0)  # with its index, as tensors name it
_AMD_WITH_BFLOAT16 = re.compile(r"gfx(90a|9[45].|1[1-9]..)")
_OTHER_BUILD = "install a build of torch that supports it (pytorch.org/get-started)"


def resolve_device(name: str | torch.device) -> torch.device:
    """Return the device that `name` stands for, which is "auto", "cpu", "cuda", "cuda:N" or "mps"."""
    if name == "auto":
        return _best_device()
    kind, _, number = str(name).lower().partition(":")
    if kind == "cpu":
        return torch.device("cpu")
    if kind == "mps" and number in ("", "0"):
        if not torch.mps.is_available():
            raise ToughenError("The device mps is absent, as torch sees no Apple GPU here; use the device cpu.")
        return _MPS
    if kind != "cuda" or not (number == "" or number.isdecimal()):
        raise ToughenError(f"The device {str(name)!r} is not supported; use cpu, cuda, cuda:N or mps.")
    count = torch.cuda.device_count()
    if int(number or 0) >= count:
        fix = f"use cuda:0 to cuda:{count - 1}" if count else "use the device cpu"
        raise ToughenError(f"The device {name} is absent, as torch sees {count} CUDA devices here; {fix}.")
    return _usable_gpu(int(number) if number else None)


def _best_device() -> torch.device:
    if torch.cuda.device_count() > 0:
        try:
            return _usable_gpu(None)
        except ToughenError as error:
            log.warning("Warning: %s Until then, the CPU does the work.", error)
    return _MPS if torch.mps.is_available() else torch.device("cpu")


def _usable_gpu(index: int | None) -> torch.device:
    """Return the GPU with that index, or the current one. Raise if torch cannot compute on it."""
    if not torch.cuda.is_available():
        raise ToughenError(
            f"There is a GPU, but its driver does not run CUDA {torch.version.cuda}; "
            f"update the driver, or {_OTHER_BUILD}."
        )
    device = torch.device("cuda", torch.cuda.current_device() if index is None else index)
    major, minor = torch.cuda.get_device_capability(device)
    if torch.version.hip is None and not _has_kernels(major, minor):
        raise ToughenError(
            f"This build of torch has no kernels for the {torch.cuda.get_device_name(device)} "
            f"(compute capability {major}.{minor}); {_OTHER_BUILD}."
        )
    return device


def _has_kernels(major: int, minor: int) -> bool:
    """Return whether torch has code that runs on this compute capability.

    Machine code, such as sm_86, runs on later minor versions. PTX, such as compute_86, runs on all later ones.
    """
    for architecture in torch.cuda.get_arch_list():
        kind, _, version = architecture.partition("_")
        built_for = divmod(int(version.rstrip("af")), 10)
        if built_for <= (major, minor) and (kind == "compute" or built_for[0] == major):
            return True
    return False


def fastest_dtype(device: torch.device) -> torch.dtype:
    """Return the type that the device multiplies fastest. Where it only emulates 16 bits, that is float32."""
    if device.type == "cuda":
        return _fastest_gpu_dtype(device)
    if device.type == "mps":  # what 16 bits gain there depends on the chip, and has not been measured
        return torch.float32
    max_isa = os.environ.get("ONEDNN_MAX_CPU_ISA", "DEFAULT").upper()
    is_allowed = max_isa in ("DEFAULT", "ALL") or any(word in max_isa for word in ("BF16", "FP16", "AMX", "AVX10"))
    if is_allowed and torch.cpu.get_capabilities().get("avx512_bf16"):
        return torch.bfloat16
    return torch.float32


def _fastest_gpu_dtype(device: torch.device) -> torch.dtype:
    if torch.version.hip is not None:  # its compute capabilities are not NVIDIA's
        architecture = torch.cuda.get_device_properties(device).gcnArchName
        return torch.bfloat16 if _AMD_WITH_BFLOAT16.match(architecture) else torch.float16
    capability = torch.cuda.get_device_capability(device)
    if capability >= (8, 0):
        return torch.bfloat16
    return torch.float16 if capability >= (7, 0) else torch.float32


def has_bfloat16(device: torch.device) -> bool:
    """Return whether the device multiplies bfloat16 natively."""
    return fastest_dtype(device) == torch.bfloat16
