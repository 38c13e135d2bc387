"""Other people's weight files: read without running their code, and loaded whole or not at all."""

import re
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from toughen.models.checkpoints.inert_pickle import Inert, as_dict
from toughen.models.checkpoints.torch_files import read_torch_file
from toughen.models.dispatch import build, head_layers
from toughen.models.preprocessing import Normalize
from toughen.models.timm_models import is_timm
from toughen.utils.errors import ToughenError

_CONTAINERS = ("state_dict", "model_state_dict", "model", "net")
_MAX_NESTING = 16  # a container may hold itself
# By the name of their placeholder.
_UNREAD_TENSORS = {
    "torch._utils._rebuild_sparse_tensor": "holds sparse tensors; call to_dense() on them before saving",
    "torch._utils._rebuild_qtensor": "holds quantised tensors; save the weights of the floating-point model",
    "torch._utils._rebuild_meta_tensor_no_storage": "holds meta tensors, which have no values; save real weights",
    "torch._utils._rebuild_wrapper_subclass": "holds tensor wrappers such as DTensor; save plain tensors",
    "torch.negated_view": "holds lazily negated tensors; call resolve_neg() on them before saving",
}
_WRAPPERS = re.compile(r"(?<![^.])(?:module|_orig_mod)\.")  # DataParallel and torch.compile
# From the Wide ResNet of TRADES, which most published checkpoints use, to ours.
_WIDE_RESNET_NAMES = {
    r"^block(\d)\.layer\.": r"layer\1.",
    "convShortcut": "shortcut.0",
    r"^bn1\.": "bn.",
    r"^fc\.": "linear.",
}


def read_weights(file: str | PathLike[str]) -> dict[str, Tensor]:
    """Return the state dict in a safetensors or `torch.save` file. Whatever else the file holds is ignored."""
    path = Path(file).expanduser()
    if not path.is_file():
        raise ToughenError(f"The weight file {file} does not exist; check the path.")
    if path.suffix.lower() == ".safetensors":
        try:
            return load_file(path)
        except Exception:
            raise ToughenError(
                f"{file} is not a weight file, or is cut short; download or save it again."
            ) from None
    stored = _innermost_container(read_torch_file(path))
    entries = as_dict(stored) or {}
    weights = {key: value for key, value in entries.items() if isinstance(key, str) and isinstance(value, Tensor)}
    if not weights or len(weights) < len(entries):
        raise ToughenError(f"{file} {_why_no_state_dict(stored)}.")
    return weights


def _innermost_container(stored: object) -> object:
    """Follow the keys under which checkpoints keep their state dict, as far as they lead."""
    for _ in range(_MAX_NESTING):
        entries = as_dict(stored) or {}
        inner = [entries[key] for key in _CONTAINERS if as_dict(entries.get(key)) is not None]
        if not inner:
            break
        stored = inner[0]
    return stored


def _why_no_state_dict(stored: object) -> str:
    """Return what a file holds in place of a state dict, and what to do about it."""
    entries = as_dict(stored) or {}
    if _is_module(stored) or any(_is_module(entries.get(key)) for key in _CONTAINERS):
        return "holds a whole pickled nn.Module, and loading that could run code; save only model.state_dict()"
    for value in entries.values():
        if isinstance(value, tuple) and value:  # a quantised layer's (weight, bias)
            value = value[0]
        if isinstance(value, Inert) and value.name in _UNREAD_TENSORS:
            return _UNREAD_TENSORS[value.name]
    if isinstance(stored, Inert) and not entries:
        return "holds a pickled object, and loading that could run code; save only model.state_dict()"
    return f"holds no state dict, at its top or under {', '.join(_CONTAINERS)}; save one there"


def _is_module(value: object) -> bool:
    return isinstance(value, Inert) and isinstance(value.state, dict) and "_modules" in value.state


def load_weights(module: nn.Module, weights: Mapping[str, Tensor], origin: str) -> None:
    state = module.state_dict()
    wanted = {_WRAPPERS.sub("", name): name for name in state}
    stored = {_WRAPPERS.sub("", name): tensor for name, tensor in weights.items()}
    # Old files lack BatchNorm's counter, which plays no part in the model's answers.
    stored = {name: state[own] for name, own in wanted.items() if name.endswith("num_batches_tracked")} | stored
    problems = [f"it has no {name}" for name in wanted if name not in stored]
    problems += [f"the model has no {name}" for name in stored if name not in wanted]
    problems += [
        f"{name} is {tuple(stored[name].shape)} there but {tuple(state[own].shape)} in the model"
        for name, own in wanted.items()
        if name in stored and isinstance(state[own], Tensor) and not nn.parameter.is_lazy(state[own])
        if stored[name].shape != state[own].shape
    ]
    if problems:
        more = f", and {len(problems) - 1} more differences" if problems[1:] else ""
        raise ToughenError(
            f"{origin} does not fit the model ({problems[0]}{more}); pass the architecture it came from."
        )
    module.load_state_dict({own: stored[name] for name, own in wanted.items()})


def build_from_weights(name: str, shape: Sequence[int], weights: Mapping[str, Tensor], origin: str) -> nn.Module:
    """A named architecture with as many classes as the weights have, and their normalisation if they hold one."""
    stored = {_WRAPPERS.sub("", key): tensor for key, tensor in weights.items()}
    if any(key.startswith("block1.layer.") for key in stored):
        stored = {key: tensor for key, tensor in stored.items() if not key.startswith("sub_block1.")}  # never run
        for pattern, ours in _WIDE_RESNET_NAMES.items():
            stored = {re.sub(pattern, ours, key): tensor for key, tensor in stored.items()}
    if foreign := is_timm(name) and "normalize.mean" not in stored:
        stored = {f"network.{key}": tensor for key, tensor in stored.items()}
    heads = [stored[key] for layer in head_layers(name, shape) if (key := f"{layer}.weight") in stored]
    neutral = Normalize([0.0] * shape[0], [1.0] * shape[0]) if "normalize.mean" in stored else None
    with torch.random.fork_rng(devices=[]):
        module = build(name, shape, len(heads[0]) if heads else 2, neutral)
    if foreign:
        stored |= module.get_submodule("normalize").state_dict(prefix="normalize.")
    load_weights(module, stored, origin)
    return module


def with_head(
    name: str, module: nn.Module, shape: Sequence[int], classes: int, earlier: Sequence[int | None] | None
) -> nn.Module:
    """The named architecture `module`, with a head for `classes`.

    A class keeps the row that `earlier` gives for it. Without that, a head of the right size stays as it is.
    """
    fresh = build(name, shape, classes, getattr(module, "normalize", None))
    weights, layers = module.state_dict(), head_layers(name, shape)
    for key, new in fresh.state_dict().items():
        if key.rpartition(".")[0] in layers and (earlier or len(weights[key]) != classes):
            for label, row in enumerate(earlier or ()):
                new[label] = new[label] if row is None else weights[key][row]
            weights[key] = new
    fresh.load_state_dict(weights)
    return fresh
