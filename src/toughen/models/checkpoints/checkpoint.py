"""Every tensor of a weight file, by its path through the file's dicts and lists. No code of the file runs."""

import re
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from toughen.models.checkpoints.inert_pickle import Inert, as_dict
from toughen.models.checkpoints.torch_files import read_torch_file
from toughen.utils.errors import ToughenError
from toughen.utils.weight_files import read_safetensors

MOST_CHANNELS = 16  # of a stored normalisation
_MOST_TENSORS = 200_000
_LONGEST_PATH = 1000
# By the name of their placeholder.
_UNREAD_TENSORS = {
    "torch._utils._rebuild_sparse_tensor": "holds sparse tensors; call to_dense() on them before saving",
    "torch._utils._rebuild_qtensor": "holds quantised tensors; save the weights of the floating-point model",
    "torch._utils._rebuild_meta_tensor_no_storage": "holds meta tensors, which have no values; save real weights",
    "torch._utils._rebuild_wrapper_subclass": "holds tensor wrappers such as DTensor; save plain tensors",
    "torch.negated_view": "holds lazily negated tensors; call resolve_neg() on them before saving",
}
_WRAPPERS = re.compile(r"(?<![^.])(?:module|_orig_mod)\.")  # DataParallel and torch.compile


@dataclass
class Checkpoint:
    """The content of a weight file.

    Attributes:
        origin: Names the file in messages.
        tensors: By their dotted path, such as "state_dict.model.conv1.weight", without wrappers' prefixes.
        containers: For each of those, the path of the dict or list that it was in, such as "state_dict.".
        unread: For the path of what could have held weights but was not rebuilt, why not and what to do.
        metadata: That of a safetensors file.
    """

    origin: str
    tensors: dict[str, Tensor] = field(default_factory=dict)
    containers: dict[str, str] = field(default_factory=dict)
    unread: dict[str, str] = field(default_factory=dict)
    metadata: Mapping[str, str] = field(default_factory=dict)

    def add(self, container: str, key: str, tensor: Tensor) -> None:
        """Add the tensor that lies under `key` in the container with that path."""
        if len(self.tensors) >= _MOST_TENSORS:
            raise ToughenError(f"{self.origin} is past the limit of {_MOST_TENSORS:,} tensors; save fewer.")
        path = without_wrapper(container + key)
        if path in self.tensors:  # the file holds a model beside its wrapped copy
            path = f"{container}wrapped.{without_wrapper(key)}"
        self.tensors[path] = tensor
        self.containers[path] = without_wrapper(container)


def without_wrapper(name: str) -> str:
    """Return a tensor's name without what DataParallel and torch.compile add to it."""
    return _WRAPPERS.sub("", name)


def without_wrappers[T](weights: Mapping[str, T]) -> dict[str, T]:
    """Return the state dict without the prefixes that DataParallel and torch.compile add to its keys."""
    return {without_wrapper(name): value for name, value in weights.items()}


def read_checkpoint(path: Path) -> Checkpoint:
    """Return the tensors of a safetensors or `torch.save` file. It is refused if it has none."""
    if not path.is_file():
        raise ToughenError(f"The weight file {path} does not exist; check the path.")
    suffix = path.suffix.lower()
    if suffix in (".onnx", ".pt2"):
        kind = "an ONNX model" if suffix == ".onnx" else "a program of torch.export"
        raise ToughenError(f"{path} is {kind} with its own layers; pass it as the model, and drop --weights.")
    checkpoint = _read_safetensors(path) if suffix == ".safetensors" else _read_torch_file(path)
    if not checkpoint.tensors:
        problem = next(iter(checkpoint.unread.values()), "holds no state dict; save model.state_dict() in it")
        raise ToughenError(f"{path} {problem}.")
    return checkpoint


def _read_safetensors(path: Path) -> Checkpoint:
    try:
        tensors, metadata = read_safetensors(path)
    except ToughenError:
        raise
    except Exception:
        raise ToughenError(f"{path} is not a weight file, or is cut short; download or save it again.") from None
    checkpoint = Checkpoint(str(path), metadata=metadata)
    for key, tensor in tensors.items():
        checkpoint.add("", key, tensor)
    return checkpoint


def _read_torch_file(path: Path) -> Checkpoint:
    checkpoint = Checkpoint(str(path))
    stored = read_torch_file(path)
    if isinstance(stored, Inert) and as_dict(stored) is None:
        problem = "holds a pickled object, and loading that could run code; save only model.state_dict()"
        checkpoint.unread[""] = _why_unread(stored) or problem
    for container, key, value in _walk(stored):
        if isinstance(value, Tensor):
            checkpoint.add(container, key, value)
        elif key in ("mean", "std") and _is_channel_list(value):
            checkpoint.add(container, key, torch.tensor(value))
        elif problem_of_value := _why_unread(value):
            checkpoint.unread[without_wrapper(container + key)] = problem_of_value
    return checkpoint


def _walk(stored: object) -> Iterator[tuple[str, str, object]]:
    """Yield the path of each dict, list and tuple, outermost first, with each of its keys and values."""
    waiting = deque([("", stored)])
    seen = {id(stored)}  # a container may hold itself
    while waiting:
        path, container = waiting.popleft()
        for key, value in _entries(container):
            if not isinstance(key, str | int) or len(path) + len(str(key)) > _LONGEST_PATH:
                continue
            yield path, str(key), value
            if isinstance(value, dict | list | tuple | Inert) and id(value) not in seen:
                seen.add(id(value))
                waiting.append((f"{path}{key}.", value))


def _entries(container: object) -> Iterator[tuple[object, object]]:
    if isinstance(container, list | tuple):
        return enumerate(container)
    return iter((as_dict(container) or {}).items())


def _is_channel_list(value: object) -> bool:
    if not isinstance(value, list | tuple) or not 0 < len(value) <= MOST_CHANNELS:
        return False
    return all(isinstance(item, float) for item in value)


def _why_unread(value: object) -> str | None:
    """Return what a placeholder for a module or an odd tensor stands for, and what to do about it."""
    if not isinstance(value, Inert):
        return None
    if isinstance(value.state, dict) and "_modules" in value.state:
        return "holds a whole pickled nn.Module, and loading that could run code; save only model.state_dict()"
    return _UNREAD_TENSORS.get(value.name)
