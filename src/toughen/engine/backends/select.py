"""Which optimisations suit a device. That follows from its capabilities, never from timing."""

import os
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Literal

import torch
from pydantic import PositiveInt

from toughen.utils.errors import ToughenError
from toughen.utils.settings import Settings

# Compiling takes about a minute, and gains little over the fused kernels.
_PASSES_THAT_REPAY_COMPILING = 200_000_000


class EngineSettings(Settings):
    """The optimisations that the user allows. Without `fast`, the module runs as it is."""

    fast: bool = True
    precision: Literal["auto", "bfloat16", "float32"] = "auto"
    winograd: bool = True
    fuse: bool = True
    graphs: bool = True
    compile: bool | Literal["auto"] = "auto"
    split: PositiveInt | None = None  # micro-batches in each training batch; by default as few as fit


@dataclass(frozen=True)
class BackendConfig:
    """The optimisations that a fast backend uses, besides the channels-last layout."""

    dtype: torch.dtype
    winograd: bool  # Winograd convolutions, on a CPU
    compiled: bool  # torch.compile
    fused: bool = False  # BatchNorm and its activation as one Triton kernel
    graphed: bool = False  # CUDA graphs

    def __str__(self) -> str:
        words = [str(self.dtype).removeprefix("torch."), "channels-last"]
        optional = {
            "Winograd": self.winograd,
            "compiled": self.compiled,
            "fused": self.fused,
            "CUDA graphs": self.graphed,
        }
        words += [word for word, is_used in optional.items() if is_used]
        return ", ".join(words)

    def with_fallbacks(self) -> list[BackendConfig]:
        """Return this config, followed by ever safer ones to try if it disagrees with the plain module."""
        eager = replace(self, compiled=False)
        stock_kernels = replace(eager, winograd=False, fused=False)
        float32 = replace(stock_kernels, dtype=torch.float32)
        return list(dict.fromkeys([self, eager, stock_kernels, float32]))


def resolve_device(name: str | torch.device) -> torch.device:
    """Return the device that `name` stands for, which is "auto", "cpu", "cuda" or "cuda:N"."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, number = str(name).lower().partition(":")
    if kind == "cpu":
        return torch.device("cpu")
    if kind != "cuda" or not (number == "" or number.isdecimal()):
        raise ToughenError(f"The device {str(name)!r} is not supported; use cpu, cuda or cuda:N.")
    count = torch.cuda.device_count()
    if int(number or 0) >= count:
        fix = f"use cuda:0 to cuda:{count - 1}" if count else "use the device cpu"
        raise ToughenError(f"The device {name} is absent, as torch sees {count} CUDA devices here; {fix}.")
    return torch.device("cuda", int(number) if number else torch.cuda.current_device())


def has_bfloat16(device: torch.device) -> bool:
    """Return whether the device multiplies bfloat16 natively. Emulation is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    max_isa = os.environ.get("ONEDNN_MAX_CPU_ISA", "DEFAULT").upper()
    allowed = max_isa in ("DEFAULT", "ALL") or any(word in max_isa for word in ("BF16", "FP16", "AMX", "AVX10"))
    return allowed and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def choose_config(settings: EngineSettings, device: torch.device, expected_passes: int) -> BackendConfig:
    """Return the optimisations that `settings` allows and that suit `device`."""
    on_gpu = device.type == "cuda"
    use_bfloat16 = settings.precision == "bfloat16" or (settings.precision == "auto" and has_bfloat16(device))
    compiled = settings.compile
    if compiled == "auto":
        compiled = on_gpu and expected_passes >= _PASSES_THAT_REPAY_COMPILING
    # cuDNN chooses its own algorithms, and AMX multiplies too fast for the transforms to pay.
    winograd = settings.winograd and device.type == "cpu" and not compiled
    if winograd and use_bfloat16 and torch.cpu.get_capabilities().get("amx_bf16"):
        winograd = False
    return BackendConfig(
        dtype=torch.bfloat16 if use_bfloat16 else torch.float32,
        winograd=winograd,
        compiled=compiled,
        fused=settings.fuse and on_gpu and not compiled and find_spec("triton") is not None,
        graphed=settings.graphs and on_gpu,
    )
