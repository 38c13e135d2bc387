"""Borrow a module, or torch's global switches, and give them back as they were."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from toughen.utils.compiler import uncompiled
from toughen.utils.rebinding import Copier

BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_NORMS_WITH_STATISTICS = (*BATCH_NORMS, nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d)
# Where a parameter keeps its hooks, and the method that adds one. torch has no public way to list them.
_PARAMETER_HOOKS = {
    "_backward_hooks": "register_hook",
    "_post_accumulate_grad_hooks": "register_post_accumulate_grad_hook",
}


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


def unwrapped(module: nn.Module) -> nn.Module:
    """Return the module inside DataParallel, DistributedDataParallel and torch.compile.

    The engine's overrides would not reach the threads of the first. The second waits for the other processes in
    each pass, and the third would compile again for each way in which the engine runs it.
    """
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(module.module)
    compiled = dict(module.named_children()).get("_orig_mod")
    return module if compiled is None else unwrapped(compiled)


def set_mode(module: nn.Module, training: bool) -> nn.Module:
    """Put `module` in train or eval mode, and return it. A graph of torch.export keeps computing as it did."""
    try:
        module.train(training)
    except NotImplementedError:  # it is such a graph, or holds one
        module.training = training
        for child in module.children():
            set_mode(child, training)
    return module


@contextmanager
def in_mode(module: nn.Module, training: bool) -> Iterator[None]:
    """Put `module` in train or eval mode, and give each of its layers its own mode back afterwards.

    Meanwhile its compiled parts run as they are written, so that they can be inspected.
    """
    module_was_training = module.training
    before = [(layer, layer.training) for layer in module.modules()]
    set_mode(module, training)
    try:
        with uncompiled():
            yield
    finally:
        set_mode(module, module_was_training)  # a module may do more in train() than set its flag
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
    """A context that restores the state that a forward pass can advance. It can be entered many times.

    That is the module's buffers, such as the vectors of `spectral_norm`, and the numbers and tensors that its
    layers hold as plain attributes.
    """

    def __init__(self, module: nn.Module) -> None:
        self._module = module

    def __enter__(self) -> None:
        self._attributes: list[tuple[nn.Module, str, object]] = []
        for layer in self._module.modules():
            for name, value in [*vars(layer).items(), *layer.named_buffers(recurse=False)]:
                if isinstance(value, int | float | Tensor):
                    self._attributes.append((layer, name, value))
        tensors = [value for _, _, value in self._attributes if isinstance(value, Tensor)]
        self._values = [(tensor, tensor.clone()) for tensor in tensors if not tensor.requires_grad]

    def __exit__(self, *_: object) -> None:
        for layer, name, value in self._attributes:
            if getattr(layer, name, None) is not value:
                setattr(layer, name, value)
        for tensor, before in self._values:
            # Through `data`, which is unseen by autograd, where an earlier pass may hold the tensor.
            if tensor.shape != before.shape:
                tensor.data = before
            elif tensor.layout == torch.strided and 0 not in tensor.stride() and not tensor.is_inference():
                tensor.data.copy_(before)


def frozen_norms(module: nn.Module) -> list[nn.Module]:
    """Return the normalisation layers whose running statistics the user has frozen.

    A layer is frozen if its parameters are, or if it is in eval mode within a model that trains. One without
    parameters is also frozen if it is in eval mode behind a frozen layer. A model that is in eval mode as a whole
    was merely loaded, and so was one that has only got a new head or a wrapper without weights.
    """
    layers = list(module.modules())
    weighted = [layer for layer in layers if _own_parameters(layer)]
    in_training: set[nn.Module] = set()
    if any(layer.training for layer in weighted):
        for layer in layers:
            if layer.training and layer not in in_training:
                in_training.update(layer.modules())

    norms: list[nn.Module] = []
    nearest_weights = _own_parameters(weighted[0]) if weighted else []
    for layer in layers:
        own_weights = _own_parameters(layer)
        nearest_weights = own_weights or nearest_weights
        if not isinstance(layer, _NORMS_WITH_STATISTICS):
            continue
        has_frozen_weights = bool(nearest_weights) and not nearest_weights[0].requires_grad
        if layer.training:
            is_frozen = bool(own_weights) and has_frozen_weights
        else:
            is_frozen = layer in in_training or has_frozen_weights
        if is_frozen:
            norms.append(layer)
    return norms


def _own_parameters(layer: nn.Module) -> list[nn.Parameter]:
    return list(layer.parameters(recurse=False))


def start_training(module: nn.Module) -> nn.Module:
    """Put `module` in train mode and return it. A frozen BatchNorm stays in eval mode, to keep its statistics."""
    norms = frozen_norms(module)
    set_mode(module, training=True)
    for layer in norms:
        layer.eval()
    return module


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Turn off autocast and TF32, whatever the caller has switched on."""
    backends: Any = torch.backends
    with ExitStack() as stack:
        stack.enter_context(torch.autocast(device.type, enabled=False))
        switches = [backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn]
        if device.type == "cuda":
            # This is the parent of the other switches. Once one of those is set, it cannot get its default back.
            stack.enter_context(_ieee(backends.cudnn))
            stack.enter_context(_older_tf32_switches_off())
            switches = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]
        for switch in switches:
            if switch.fp32_precision not in ("none", "ieee"):
                stack.enter_context(_ieee(switch))
        yield


@contextmanager
def _ieee(switch: Any) -> Iterator[None]:
    """Set an `fp32_precision` switch to "ieee". Afterwards it follows its parent, if it did before."""
    before = switch.fp32_precision
    switch.fp32_precision = "ieee"
    try:
        yield
    finally:
        switch.fp32_precision = "none"
        if switch.fp32_precision != before:
            switch.fp32_precision = before


@contextmanager
def _older_tf32_switches_off() -> Iterator[None]:
    """Turn off `allow_tf32` where the program uses it, as torch refuses to read it if the newer ones differ."""
    backends: Any = torch.backends
    with ExitStack() as stack:
        with suppress(RuntimeError):  # the program uses the newer switches
            if backends.cudnn.conv.fp32_precision == "tf32":
                stack.enter_context(_set_temporarily([backends.cudnn], "allow_tf32", False))
        with suppress(RuntimeError):
            matmul_precision = torch.get_float32_matmul_precision()
            if matmul_precision != "highest":
                stack.enter_context(_ieee(backends.mkldnn.matmul))  # the next call sets this one too
                torch.set_float32_matmul_precision("highest")
                stack.callback(torch.set_float32_matmul_precision, matmul_precision)
        yield


@contextmanager
def own_autograd() -> Iterator[None]:
    """Enable gradients, even if the caller is under no_grad or inference_mode."""
    with torch.inference_mode(False), torch.enable_grad():
        yield


def snapshot(module: nn.Module, device: torch.device | str = "cpu") -> dict[str, Tensor]:
    """Return a copy of the module's state dict on `device`."""
    return {name: tensor.to(device, copy=True).contiguous() for name, tensor in module.state_dict().items()}


def storage_address(tensor: Tensor) -> int:
    """Return a number that all views of one tensor share, or 0 for a tensor without plain memory."""
    if nn.parameter.is_lazy(tensor):
        return 0
    try:
        return tensor.untyped_storage().data_ptr()
    except RuntimeError:  # such as a sparse tensor
        return 0


def tensor_arguments(args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
    """Return the tensors that a torch function is called with, also those in a list."""
    tensors = []
    for argument in (*args, *kwargs.values()):
        if isinstance(argument, Tensor):
            tensors.append(argument)
        elif isinstance(argument, list | tuple):
            tensors += [item for item in argument if isinstance(item, Tensor)]
    return tensors


class _CopyComputedTensors(TorchFunctionMode):
    """Lets `deepcopy` copy tensors that are not leaves, such as the weights that a hook computes."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def copy_module(module: nn.Module) -> nn.Module:
    """Return a deep copy of `module`, with its parameters' hooks, and with all hooks working on the copy."""
    with torch.no_grad(), _CopyComputedTensors():
        try:
            copier = Copier()
            clone = copier.copy(module)
        except TypeError, RuntimeError:  # a hook's object may hold a file or a lock
            copier = Copier()
            clone = _copy_around_hooks(module, copier)
        for copied, original in zip(clone.parameters(), module.parameters(), strict=True):
            copied.requires_grad = original.requires_grad
            for name, value in vars(original).items():
                setattr(copied, name, copier.follow(value))
            if copied.requires_grad and copied is not original:
                _copy_hooks(original, copied, copier)
    return clone


def _copy_around_hooks(module: nn.Module, copier: Copier) -> nn.Module:
    """Return a deep copy of `module`, but copy of its layers' hooks only what leads back to it."""
    hooks = [hook for table in _hook_tables(module) for hook in table.values()]
    layers = set(module.modules())
    outside = [hook for hook in hooks if not (isinstance(hook, nn.Module) and hook in layers)]
    clone = copier.copy(module, shared=outside)
    for table in _hook_tables(clone):
        table.update({key: copier.follow(hook) for key, hook in table.items()})
    return clone


def _hook_tables(module: nn.Module) -> Iterator[dict[int, Any]]:
    for layer in module.modules():
        for name, value in vars(layer).items():
            if name.endswith("_hooks") and isinstance(value, dict):
                yield value


def has_forward_hooks(module: nn.Module) -> bool:
    """Return whether a hook changes or watches the output of any of the module's layers."""
    return any(vars(layer)["_forward_hooks"] for layer in module.modules())


def has_gradient_hooks(module: nn.Module) -> bool:
    """Return whether a hook changes or watches the gradient of any of the module's parameters."""
    return any(getattr(parameter, attribute) for parameter in module.parameters() for attribute in _PARAMETER_HOOKS)


def _copy_hooks(original: nn.Parameter, copied: nn.Parameter, copier: Copier) -> None:
    for attribute, method in _PARAMETER_HOOKS.items():
        for hook in (getattr(original, attribute) or {}).values():
            getattr(copied, method)(copier.follow(hook))
