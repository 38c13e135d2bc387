"""Which fast path suits a device. It follows from capabilities and shapes, never from timing."""

import os
from collections.abc import Iterator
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
    fast: bool = True
    precision: Literal["auto", "bfloat16", "float32"] = "auto"
    winograd: bool = True
    fuse: bool = True
    graphs: bool = True
    compile: bool | Literal["auto"] = "auto"
    split: PositiveInt | None = None  # pieces of each training batch; by default as few as fit


@dataclass(frozen=True)
class Tuning:
    dtype: torch.dtype
    winograd: bool
    compiled: bool
    fused: bool = False
    graphed: bool = False

    def __str__(self) -> str:
        traits = {"channels-last": True, "Winograd": self.winograd, "compiled": self.compiled}
        traits |= {"fused": self.fused, "CUDA graphs": self.graphed}
        return ", ".join([str(self.dtype).removeprefix("torch."), *(name for name in traits if traits[name])])

    def and_safer(self) -> Iterator[Tuning]:
        """This tuning, then those to try if it disagrees with the plain module."""
        eager = replace(self, compiled=False)
        direct = replace(eager, winograd=False, fused=False)
        yield from dict.fromkeys([self, eager, direct, replace(direct, dtype=torch.float32)])


def resolve_device(name: str | torch.device) -> torch.device:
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
    """Whether the device multiplies bfloat16 natively. Emulation is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    cap = os.environ.get("ONEDNN_MAX_CPU_ISA", "DEFAULT").upper()
    allowed = cap in ("DEFAULT", "ALL") or any(word in cap for word in ("BF16", "FP16", "AMX", "AVX10"))
    return allowed and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def choose_tuning(settings: EngineSettings, device: torch.device, expected_passes: int) -> Tuning:
    low = has_bfloat16(device) if settings.precision == "auto" else settings.precision == "bfloat16"
    compiled = settings.compile
    if compiled == "auto":
        compiled = device.type == "cuda" and expected_passes >= _PASSES_THAT_REPAY_COMPILING
    # cuDNN chooses its own algorithms, and AMX multiplies too fast for the transforms to pay.
    winograd = settings.winograd and device.type == "cpu" and not compiled
    if low and winograd and torch.cpu.get_capabilities().get("amx_bf16"):
        winograd = False
    on_gpu = device.type == "cuda"
    fused = settings.fuse and on_gpu and not compiled and find_spec("triton") is not None
    return Tuning(torch.bfloat16 if low else torch.float32, winograd, compiled, fused, settings.graphs and on_gpu)
