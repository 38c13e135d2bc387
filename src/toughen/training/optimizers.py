"""The optimiser, its schedule and the moving average of the weights."""

import math

import torch
from torch import nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from toughen.config.schema import Config, ScheduleSettings
from toughen.training.muon import Muon
from toughen.utils.errors import ToughenError
from toughen.utils.modules import copy_module


def make_optimizer(model: nn.Module, more: list[nn.Parameter], config: Config) -> torch.optim.Optimizer:
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not parameters:
        raise ToughenError("The model has no parameter that requires a gradient; unfreeze some to train it.")
    parameters += [parameter for parameter in more if parameter.requires_grad]
    settings = config.optimizer
    momentum, decay = settings.momentum, settings.weight_decay
    if settings.name == "adamw":
        return torch.optim.AdamW(parameters, config.lr, (momentum, 0.999), weight_decay=decay, fused=True)
    if settings.name == "muon":
        return Muon(parameters, config.lr, momentum, decay)
    nesterov = settings.nesterov and momentum > 0
    # Fused SGD fails if a parameter gets its first gradient later than the others, as under stochastic depth.
    return torch.optim.SGD(parameters, config.lr, momentum, weight_decay=decay, nesterov=nesterov, foreach=True)


def rate_factor(schedule: ScheduleSettings, update: int, updates: int) -> float:
    """The share of the learning rate for update number `update`, counted from 0."""
    warmup = int(schedule.warmup * updates)
    if update < warmup:
        return (update + 1) / (warmup + 1)
    if schedule.name == "cosine":
        return (1 + math.cos(math.pi * (update - warmup) / (updates - warmup))) / 2
    if schedule.name == "linear":
        return (updates - update) / (updates - warmup)
    drops = sum(update / updates >= drop for drop in schedule.drops)
    return math.prod((schedule.factors + schedule.factors[-1:] * drops)[:drops])


class WeightAverage:
    """An exponential moving average of parameters and BatchNorm statistics."""

    def __init__(self, model: nn.Module, decay: float) -> None:
        self.model, self._live, self._decay = copy_module(model), model, decay

    @torch.no_grad()
    def update(self, updates_done: int) -> None:
        # The decay starts low, so that a short run is not dragged back to its random start.
        decay = min(self._decay, (1 + updates_done) / (10 + updates_done))
        averages, values = ([*model.parameters(), *model.buffers()] for model in (self.model, self._live))
        floats = []
        for average, value in zip(averages, values, strict=True):
            if value.is_floating_point():
                floats.append((average, value))
            else:
                average.copy_(value)
        get_ema_multi_avg_fn(decay)(*map(list, zip(*floats, strict=True)), updates_done)
