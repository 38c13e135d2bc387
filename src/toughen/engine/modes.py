"""Borrow a module, or torch's global switches, and give them back as they were."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


@contextmanager
def _setting(owners: Iterable[Any], attribute: str, value: object) -> Iterator[None]:
    before = [(owner, getattr(owner, attribute)) for owner in owners]
    changed = [(owner, old) for owner, old in before if old != value]
    for owner, _ in changed:
        setattr(owner, attribute, value)
    try:
        yield
    finally:
        for owner, old in changed:
            setattr(owner, attribute, old)


@contextmanager
def in_mode(module: nn.Module, training: bool) -> Iterator[None]:
    before = [(layer, layer.training) for layer in module.modules()]
    module.train(training)
    try:
        yield
    finally:
        module.train(before[0][1])  # a module may do more in train() than set its flag
        for layer, was_training in before:
            if layer.training != was_training:
                layer.training = was_training


@contextmanager
def frozen(module: nn.Module) -> Iterator[None]:
    """Eval mode, and no gradient for the weights."""
    with in_mode(module, training=False), _setting(module.parameters(), "requires_grad", False):
        yield


@contextmanager
def untracked(module: nn.Module) -> Iterator[None]:
    """Train mode, but BatchNorm leaves its running statistics alone."""
    norms = (layer for layer in module.modules() if isinstance(layer, BATCH_NORMS))
    with in_mode(module, training=True), _setting(norms, "track_running_stats", False):
        yield


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Float32 means float32: no autocast and no TF32, whatever the caller has switched on."""
    backends: Any = torch.backends
    if device.type == "cuda":
        switches = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]
    else:
        switches = [backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn]
    with torch.autocast(device.type, enabled=False), _setting(switches, "fp32_precision", "ieee"):
        yield


@contextmanager
def own_autograd() -> Iterator[None]:
    """Gradients work, even if the caller is under no_grad or inference_mode."""
    with torch.inference_mode(False), torch.enable_grad():
        yield
