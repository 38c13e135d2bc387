"""Which optimisations suit a device. That follows from its capabilities, never from timing."""

from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Literal

import torch
from pydantic import PositiveInt

from toughen.engine.devices import fastest_dtype
from toughen.utils.settings import Settings

# Compiling takes about a minute, and gains little over the fused kernels.
_PASSES_THAT_REPAY_COMPILING = 200_000_000


class EngineSettings(Settings):
    """The optimisations that the user allows. Without `fast`, the module runs as it is."""

    fast: bool = True
    """Whether to optimise at all. false runs the plain module."""
    precision: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    """The precision of attacks and weight updates. float16 serves attacks only. Verdicts never use 16 bits."""
    winograd: bool = True
    """Whether a CPU may use Winograd convolutions."""
    fuse: bool = True
    """Whether a GPU may use the fused Triton kernels."""
    graphs: bool = True
    """Whether a GPU may use CUDA graphs."""
    compile: bool | Literal["auto"] = "auto"
    """Whether to use `torch.compile`. `auto` does so for long jobs on a GPU."""
    split: PositiveInt | None = None
    """The number of micro-batches for gradient accumulation. By default it is as few as fit in memory."""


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


def choose_config(settings: EngineSettings, device: torch.device, expected_passes: int) -> BackendConfig:
    """Return the optimisations that `settings` allows and that suit `device`."""
    on_gpu = device.type == "cuda"
    dtype = fastest_dtype(device) if settings.precision == "auto" else getattr(torch, settings.precision)
    compiled = settings.compile
    if compiled == "auto":
        compiled = on_gpu and expected_passes >= _PASSES_THAT_REPAY_COMPILING
    # cuDNN chooses its own algorithms, and AMX multiplies too fast for the transforms to pay.
    winograd = settings.winograd and device.type == "cpu" and not compiled and dtype != torch.float16
    if winograd and dtype == torch.bfloat16 and torch.cpu.get_capabilities().get("amx_bf16"):
        winograd = False
    return BackendConfig(
        dtype=dtype,
        winograd=winograd,
        compiled=compiled,
        fused=settings.fuse and on_gpu and not compiled and find_spec("triton") is not None,
        graphed=settings.graphs and on_gpu,
    )
