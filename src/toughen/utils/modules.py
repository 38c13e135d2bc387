"""Borrow a module, or torch's global switches, and give them back as they were."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


@contextmanager
def _set_temporarily(owners: Iterable[Any], attribute: str, value: object) -> Iterator[None]:
    """Set `attribute` of each owner to `value`, and restore it afterwards."""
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
    """Put `module` in train or eval mode, and give each of its layers its own mode back afterwards."""
    module_was_training = module.training
    before = [(layer, layer.training) for layer in module.modules()]
    module.train(training)
    try:
        yield
    finally:
        module.train(module_was_training)  # a module may do more in train() than set its flag
        for layer, was_training in before:
            if layer.training != was_training:
                layer.training = was_training


@contextmanager
def frozen(module: nn.Module) -> Iterator[None]:
    """Put `module` in eval mode, with no gradients for its weights."""
    # cuDNN's recurrent layers have no backward pass in eval mode.
    is_recurrent = any(isinstance(layer, nn.RNNBase) for layer in module.modules())
    with (
        in_mode(module, training=False),
        _set_temporarily(module.parameters(), "requires_grad", False),
        _set_temporarily([torch.backends.cudnn], "enabled", False) if is_recurrent else nullcontext(),
    ):
        yield


@contextmanager
def untracked(module: nn.Module, switch: bool = True, spared: Iterable[nn.Module] = ()) -> Iterator[None]:
    """Keep the running statistics of the normalisation layers from being updated.

    Args:
        module: The model.
        switch: Whether to put it in train mode too.
        spared: Layers to hold in eval mode.
    """
    batch_norms = (layer for layer in module.modules() if isinstance(layer, BATCH_NORMS))
    instance_norms = (layer for layer in module.modules() if isinstance(layer, nn.InstanceNorm2d))
    with (
        in_mode(module, training=True) if switch else nullcontext(),
        _set_temporarily(spared, "training", False),
        _set_temporarily(batch_norms, "track_running_stats", False),
        _set_temporarily(instance_norms, "momentum", 0.0),
    ):
        yield


class buffers_kept(AbstractContextManager[None]):
    """A context that restores the module's buffers when it closes. It can be entered many times."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module

    def __enter__(self) -> None:
        self._before = [(buffer, buffer.clone()) for buffer in self._module.buffers()]

    def __exit__(self, *_: object) -> None:
        for buffer, value in self._before:
            buffer.data.copy_(value)  # unseen by autograd, where an earlier pass may hold it


def frozen_norms(module: nn.Module) -> list[nn.Module]:
    """Return the BatchNorm layers whose parameters the user has frozen."""
    norms = [layer for layer in module.modules() if isinstance(layer, BATCH_NORMS)]
    return [norm for norm in norms if norm.affine and not norm.weight.requires_grad]


def start_training(module: nn.Module) -> nn.Module:
    """Put `module` in train mode and return it. A frozen BatchNorm stays in eval mode, to keep its statistics."""
    module.train()
    for layer in frozen_norms(module):
        layer.eval()
    return module


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Turn off autocast and TF32, whatever the caller has switched on."""
    backends: Any = torch.backends
    if device.type == "cuda":
        switches = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]
    else:
        switches = [backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn]
    with torch.autocast(device.type, enabled=False), _set_temporarily(switches, "fp32_precision", "ieee"):
        yield


@contextmanager
def own_autograd() -> Iterator[None]:
    """Enable gradients, even if the caller is under no_grad or inference_mode."""
    with torch.inference_mode(False), torch.enable_grad():
        yield


def snapshot(module: nn.Module, device: torch.device | str = "cpu") -> dict[str, Tensor]:
    """Return a copy of the module's state dict on `device`."""
    return {name: tensor.to(device, copy=True).contiguous() for name, tensor in module.state_dict().items()}


def copy_module(module: nn.Module) -> nn.Module:
    """Return a deep copy of `module`, even if a hook computes some of its weights."""
    # `deepcopy` refuses a tensor that is not a leaf, so its memo is given the copies of those.
    memo = {}
    for layer in module.modules():
        for value in vars(layer).values():
            if isinstance(value, Tensor) and not value.is_leaf:
                memo[id(value)] = value.detach().clone()
    with torch.no_grad():
        clone = copy.deepcopy(module, memo)
    for copied, original in zip(clone.parameters(), module.parameters(), strict=True):
        copied.requires_grad = original.requires_grad
    return clone
