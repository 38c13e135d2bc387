"""The optimiser, and the exponential moving average (EMA) of the weights."""

from collections import defaultdict
from itertools import chain

import torch
from torch import Tensor, nn

from toughen.config import Config
from toughen.training.muon import Muon
from toughen.utils.errors import ToughenError
from toughen.utils.modules import copy_module


def make_optimizer(model: nn.Module, part_parameters: list[nn.Parameter], config: Config) -> torch.optim.Optimizer:
    """Return the optimiser of the model's parameters, and of those that the method's parts add."""
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not parameters:
        raise ToughenError("The model has no parameter that requires a gradient; unfreeze some to train it.")
    parameters += [parameter for parameter in part_parameters if parameter.requires_grad]
    settings = config.optimizer
    if settings.name == "adamw":
        betas = (settings.momentum, 0.999)
        return torch.optim.AdamW(parameters, config.lr, betas, weight_decay=settings.weight_decay, fused=True)
    if settings.name == "muon":
        return Muon(parameters, config.lr, settings.momentum, settings.weight_decay)
    # Fused SGD fails if a parameter gets its first gradient later than the others, as under stochastic depth.
    return torch.optim.SGD(
        parameters,
        config.lr,
        settings.momentum,
        weight_decay=settings.weight_decay,
        nesterov=settings.nesterov and settings.momentum > 0,
        foreach=True,
    )


class WeightAverage:
    """An exponential moving average of a model's parameters and BatchNorm statistics, kept in `model`."""

    def __init__(self, live_model: nn.Module, decay: float) -> None:
        self.model = copy_module(live_model)
        self._live_model = live_model
        self._decay = decay

    @torch.no_grad()
    def update(self, updates_done: int) -> None:
        """Move the average towards the live model."""
        # The decay starts low, so that a short run is not dragged back to its random start.
        decay = min(self._decay, (1 + updates_done) / (10 + updates_done))
        all_averages = chain(self.model.parameters(), self.model.buffers())
        all_values = chain(self._live_model.parameters(), self._live_model.buffers())
        by_dtype: dict[torch.dtype, tuple[list[Tensor], list[Tensor]]] = defaultdict(lambda: ([], []))
        for average, value in zip(all_averages, all_values, strict=True):
            averages, values = by_dtype[value.dtype]
            averages.append(average)
            values.append(value)
        for dtype, (averages, values) in by_dtype.items():
            if dtype.is_floating_point:
                torch._foreach_lerp_(averages, values, 1 - decay)
            else:
                torch._foreach_copy_(averages, values)
