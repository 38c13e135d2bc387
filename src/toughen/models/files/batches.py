"""Graphs that were exported for one batch size."""

from collections.abc import Sequence

import torch
from torch import Tensor, fx, nn

from toughen.models.several_outputs import named_outputs


class InBatches(nn.Module):
    """Runs a module on any number of images, in batches of the one size that it takes."""

    def __init__(self, module: nn.Module, size: int) -> None:
        super().__init__()
        self.module = module
        self.size = size
        self.training = module.training

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        padding = x[:1].detach().expand(-len(x) % self.size, *x.shape[1:])
        parts = [named_outputs(self.module(batch)) for batch in torch.cat([x, padding]).split(self.size)]
        return {name: torch.cat([self._rows(part[name]) for part in parts])[: len(x)] for name in parts[0]}

    def _rows(self, output: Tensor) -> Tensor:
        has_batch_axis = output.shape[:1] == (self.size,)
        return output if has_batch_axis else output.unsqueeze(0)  # `squeeze()` drops a batch of one


def in_any_batch(module: nn.Module) -> nn.Module:
    """Return the module, or if torch.export has fixed its batch size, one that takes any."""
    if not (isinstance(module, fx.GraphModule) and hasattr(module, "range_constraints")):
        return module
    images = module.graph.find_nodes(op="placeholder")[0].meta["val"]
    return InBatches(module, images.shape[0]) if isinstance(images.shape[0], int) else module


def for_any_batch(shape: Sequence[int], batch: int) -> list[int]:
    """Return what a reshape's target would probably be without a fixed batch size. 0 keeps the first axis."""
    if not shape or shape[0] <= 0:
        return list(shape)
    if -1 not in shape:
        return [-1, *shape[1:]]
    return [0 if shape[0] == batch else shape[0], *shape[1:]]
