import copy

import torch
from torch import Tensor, nn


def snapshot(module: nn.Module, device: torch.device | str = "cpu") -> dict[str, Tensor]:
    """The present weights and statistics."""
    return {name: tensor.to(device, copy=True).contiguous() for name, tensor in module.state_dict().items()}


def copy_module(module: nn.Module) -> nn.Module:
    """`copy.deepcopy`, which also copes with weights that a hook computes."""
    computed = {
        id(value): value.detach().clone()
        for layer in module.modules()
        for value in vars(layer).values()
        if isinstance(value, Tensor) and not value.is_leaf
    }
    with torch.no_grad():
        twin = copy.deepcopy(module, computed)
    for mine, theirs in zip(twin.parameters(), module.parameters(), strict=True):
        mine.requires_grad = theirs.requires_grad
    return twin
