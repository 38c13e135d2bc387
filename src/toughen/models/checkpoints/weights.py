"""Other people's weight files: read without running their code, and loaded whole or not at all."""

import re
from collections.abc import Mapping
from os import PathLike
from pathlib import Path

from torch import Tensor, nn

from toughen.models.checkpoints.inert_pickle import Inert, as_dict
from toughen.models.checkpoints.torch_files import read_torch_file
from toughen.utils.errors import ToughenError
from toughen.utils.weight_files import read_safetensors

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


def read_weights(file: str | PathLike[str]) -> dict[str, Tensor]:
    """Return the state dict in a safetensors or `torch.save` file. Whatever else the file holds is ignored."""
    path = Path(file).expanduser()
    if not path.is_file():
        raise ToughenError(f"The weight file {file} does not exist; check the path.")
    if path.suffix.lower() == ".safetensors":
        try:
            return read_safetensors(path)[0]
        except ToughenError:
            raise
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


def without_wrappers[T](weights: Mapping[str, T]) -> dict[str, T]:
    """Return the state dict without the prefixes that DataParallel and torch.compile add to its keys."""
    return {_WRAPPERS.sub("", name): value for name, value in weights.items()}


def load_weights(module: nn.Module, weights: Mapping[str, Tensor], origin: str) -> None:
    """Load the weights into the module, whole or not at all. `origin` names them in the refusal."""
    state = module.state_dict()
    own_names = without_wrappers({name: name for name in state})
    # Old files lack BatchNorm's counter, which plays no part in the model's answers.
    stored = {name: state[own] for name, own in own_names.items() if name.endswith("num_batches_tracked")}
    stored |= without_wrappers(weights)
    problems = _mismatches(stored, without_wrappers(state))
    if problems:
        summary = problems[0]
        if len(problems) > 1:
            summary += f", and {len(problems) - 1} more differences"
        raise ToughenError(f"{origin} does not fit the model ({summary}); pass the architecture it came from.")
    module.load_state_dict({own: stored[name] for name, own in own_names.items()})


def _mismatches(stored: Mapping[str, Tensor], wanted: Mapping[str, object]) -> list[str]:
    problems = [f"it has no {name}" for name in wanted if name not in stored]
    problems += [f"the model has no {name}" for name in stored if name not in wanted]
    for name, tensor in wanted.items():
        if name not in stored or not isinstance(tensor, Tensor) or nn.parameter.is_lazy(tensor):
            continue
        if stored[name].shape != tensor.shape:
            problems.append(f"{name} is {tuple(stored[name].shape)} there but {tuple(tensor.shape)} in the model")
    return problems
