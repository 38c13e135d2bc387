"""Where Apple's GPU differs from torch's other devices."""

import torch
from torch import Tensor


def widest_float(device: torch.device) -> torch.dtype:
    """Return float64, or float32 on Apple's GPU, which has nothing wider."""
    return torch.float32 if device.type == "mps" else torch.float64


def widened(tensor: Tensor) -> Tensor:
    """Return `tensor` in its device's widest float, for a long sum. What needs float64 must go to the host."""
    return tensor.to(widest_float(tensor.device))


def fitted(tensor: Tensor, device: torch.device) -> Tensor:
    """Return `tensor` where it is, but in a dtype that `device` can hold."""
    return tensor.to(widest_float(device)) if tensor.dtype == torch.float64 else tensor


def is_out_of_memory(error: Exception) -> bool:
    """Return whether `error` says that a device is full. Apple's GPU raises a plain `RuntimeError`."""
    return isinstance(error, torch.OutOfMemoryError) or str(error).startswith("MPS backend out of memory")


class DefaultMpsGenerator:
    """The global generator of Apple's GPU, which torch offers only as functions."""

    def get_state(self) -> Tensor:
        return torch.mps.get_rng_state()

    def set_state(self, state: Tensor) -> None:
        torch.mps.set_rng_state(state)

    def manual_seed(self, seed: int) -> None:
        torch.mps.manual_seed(seed)
