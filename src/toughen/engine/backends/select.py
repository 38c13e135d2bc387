"""Which optimisations suit a device. That follows from its capabilities, never from timing."""

from dataclasses import dataclass, replace
from typing import Literal

import torch
from pydantic import PositiveInt

from toughen.engine.backends.compiled.int8_conv import FULL_WEIGHT, largest_weight
from toughen.engine.devices import fastest_dtype
from toughen.utils.settings import Settings


class EngineSettings(Settings):
    """The optimisations that the user allows. Without `fast`, the module runs as it is."""

    fast: bool = True
    """Whether to optimise at all. false runs the plain module."""
    precision: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    """The precision of attacks and weight updates. Verdicts never use 16 bits, and float16 serves attacks only.

    `auto` also lets the compiled attacks of training use int8 on a CPU.
    """
    winograd: bool = True
    """Whether a CPU may use Winograd convolutions."""
    fuse: bool = True
    """Whether attacks that are not compiled, and not on CUDA, may fold BatchNorm into the convolution before it."""
    graphs: bool = True
    """Whether a GPU may use CUDA graphs."""
    compile: bool | Literal["auto"] = "auto"
    """Whether to use `torch.compile`. `auto` does so where the job is long enough to repay it."""
    split: PositiveInt | None = None
    """The number of micro-batches for gradient accumulation. By default it is as few as fit in memory."""


@dataclass(frozen=True)
class BackendConfig:
    """The optimisations that a fast backend uses, besides the channels-last layout."""

    dtype: torch.dtype
    winograd: bool  # Winograd convolutions, on a CPU
    folded: bool  # a frozen module's weights are prepared once, with BatchNorm folded into them
    graphed: bool  # CUDA graphs
    compiled: bool = False  # torch.compile
    int8: bool = False  # 8-bit products, in compiled passes on a CPU

    def __str__(self) -> str:
        words = [str(self.dtype).removeprefix("torch."), "channels-last"]
        optional = {
            "Winograd": self.winograd,
            "compiled": self.compiled,
            "int8": self.int8,
            "CUDA graphs": self.graphed,
        }
        words += [word for word, is_used in optional.items() if is_used]
        return ", ".join(words)

    @property
    def least_precise_dtype(self) -> torch.dtype:
        """The type that decides how far answers may be from the plain module's."""
        return torch.int8 if self.int8 else self.dtype

    def with_fallbacks(self) -> list[BackendConfig]:
        """Return this config, followed by ever safer ones to try if it disagrees with the plain module."""
        autocast = replace(self, winograd=False, folded=False)
        return list(dict.fromkeys([self, autocast, replace(autocast, dtype=torch.float32)]))


def eager_config(settings: EngineSettings, device: torch.device) -> BackendConfig:
    """Return the optimisations that `settings` allows, that suit `device`, and that need no compiler."""
    dtype = fastest_dtype(device) if settings.precision == "auto" else getattr(torch, settings.precision)
    graphed = settings.graphs and device.type == "cuda"
    # cuDNN chooses its own algorithms, and AMX multiplies too fast for the transforms to pay.
    winograd = settings.winograd and device.type == "cpu" and dtype != torch.float16
    if winograd and dtype == torch.bfloat16 and torch.cpu.get_capabilities().get("amx_bf16"):
        winograd = False
    # Folded weights move, and a CUDA graph would not follow. Giving up the graphs must not change a result.
    return BackendConfig(dtype, winograd, folded=settings.fuse and device.type != "cuda", graphed=graphed)


def compiled_config(eager: BackendConfig, int8: bool) -> BackendConfig:
    """Return the optimisations of a compiled pass, given those of the eager one and whether int8 is allowed."""
    weight_limit = largest_weight() if int8 else None
    # Winograd's method in float32 only keeps up with int8 products that have no instruction of their own.
    winograd = eager.winograd and eager.dtype == torch.float32 and weight_limit != FULL_WEIGHT
    return replace(eager, winograd=winograd, compiled=True, int8=weight_limit is not None)
