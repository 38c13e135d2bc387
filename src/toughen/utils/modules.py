"""Borrow a module, or torch's global switches, and give them back as they were."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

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
    # cuDNN's recurrent layers have no backward pass in eval mode.
    cudnn = [torch.backends.cudnn] if any(isinstance(layer, nn.RNNBase) for layer in module.modules()) else []
    with (
        in_mode(module, training=False),
        _setting(module.parameters(), "requires_grad", False),
        _setting(cudnn, "enabled", False),
    ):
        yield


@contextmanager
def untracked(module: nn.Module, switch: bool = True, spared: Iterable[nn.Module] = ()) -> Iterator[None]:
    """Running statistics are left alone. With `switch`, every layer but the `spared` is put in train mode too."""
    batch_norms = (layer for layer in module.modules() if isinstance(layer, BATCH_NORMS))
    instance_norms = (layer for layer in module.modules() if isinstance(layer, nn.InstanceNorm2d))
    with (
        in_mode(module, training=True) if switch else nullcontext(),
        _setting(spared, "training", False),
        _setting(batch_norms, "track_running_stats", False),
        _setting(instance_norms, "momentum", 0.0),
    ):
        yield


class buffers_kept(AbstractContextManager[None]):
    """Whatever runs inside leaves the module's buffers as they were. It can be entered many times."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module

    def __enter__(self) -> None:
        self._before = [(it, it.clone()) for it in self._module.buffers()]

    def __exit__(self, *_: object) -> None:
        for buffer, value in self._before:
            buffer.data.copy_(value)  # unseen by autograd, where an earlier pass may hold it


def frozen_norms(module: nn.Module) -> list[nn.Module]:
    return [
        it for it in module.modules() if isinstance(it, BATCH_NORMS) and it.affine and not it.weight.requires_grad
    ]


def start_training(module: nn.Module) -> nn.Module:
    """Train mode, except for a BatchNorm whose parameters the user has frozen: its statistics stay too."""
    for layer in frozen_norms(module.train()):
        layer.eval()
    return module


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
