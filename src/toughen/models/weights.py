"""Other people's weight files: read without running their code, and loaded whole or not at all."""

import re
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from pickle import UnpicklingError

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from toughen.errors import ToughenError
from toughen.models.catalog import build, head_layers
from toughen.models.normalize import Normalize
from toughen.models.pretrained import is_timm

_CONTAINERS = ("state_dict", "model_state_dict", "model", "net")
_WRAPPERS = re.compile(r"(?<![^.])(?:module|_orig_mod)\.")  # DataParallel and torch.compile
# From the Wide ResNet of TRADES, which most published checkpoints use, to ours.
_WIDE_RESNET_NAMES = {
    r"^block(\d)\.layer\.": r"layer\1.",
    "convShortcut": "shortcut.0",
    r"^bn1\.": "bn.",
    r"^fc\.": "linear.",
}


def read_weights(file: str | PathLike[str]) -> dict[str, Tensor]:
    path = Path(file).expanduser()
    if not path.is_file():
        raise ToughenError(f"The weight file {file} does not exist; check the path.")
    try:
        if path.suffix.lower() == ".safetensors":
            return load_file(path)
        stored = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        if isinstance(error, UnpicklingError) and "GLOBAL" in str(error):
            raise ToughenError(
                f"{file} holds pickled objects, and loading them could run code; save only model.state_dict()."
            ) from None
        raise ToughenError(f"{file} is not a weight file, or is cut short; download or save it again.") from None
    while isinstance(stored, Mapping) and (
        inner := [key for key in _CONTAINERS if isinstance(stored.get(key), Mapping)]
    ):
        stored = stored[inner[0]]
    if not (isinstance(stored, Mapping) and stored and all(isinstance(value, Tensor) for value in stored.values())):
        raise ToughenError(
            f"{file} holds no state dict, at its top or under {', '.join(_CONTAINERS)}; save one there."
        )
    return dict(stored)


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
