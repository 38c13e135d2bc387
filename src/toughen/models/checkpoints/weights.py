"""Weights are loaded whole or not at all."""

from collections.abc import Collection, Mapping

from torch import Tensor, nn

from toughen.models.checkpoints.checkpoint import without_wrappers
from toughen.utils.errors import ToughenError

_NAMES_IN_MESSAGE = 3


def is_counter(name: str) -> bool:
    """Return whether this is BatchNorm's counter. Old files lack it, and it plays no part in a model's answers."""
    return name.endswith("num_batches_tracked")


def load_weights(module: nn.Module, weights: Mapping[str, Tensor], origin: str) -> None:
    """Load the weights into the module, whole or not at all. `origin` names them in the refusal."""
    state = module.state_dict()
    own_names = without_wrappers({name: name for name in state})
    stored = {name: state[own] for name, own in own_names.items() if is_counter(name)}
    stored |= without_wrappers(weights)
    wanted = without_wrappers(state)
    if stored.keys() != wanted.keys() or not all(has_shape(stored[name], wanted[name]) for name in wanted):
        raise mismatch(stored, wanted, origin)
    module.load_state_dict({own: stored[name] for name, own in own_names.items()})


def mismatch(stored: Mapping[str, Tensor], wanted: Mapping[str, object], origin: str) -> ToughenError:
    """Return the error for weights that have other keys or shapes than a model. It shows keys from both sides."""
    missing = [name for name in wanted if name not in stored]
    unexpected = [name for name in stored if name not in wanted]
    misshapen = [name for name in wanted if name in stored and not has_shape(stored[name], wanted[name])]
    problems = []
    if missing:
        problems.append(f"it has no {some_of(missing)}")
    if unexpected:
        problems.append(f"the model has no {some_of(unexpected)}")
    if misshapen:
        name = misshapen[0]
        own_shape = tuple(getattr(wanted[name], "shape", ()))
        problems.append(f"{name} is {tuple(stored[name].shape)} there but {own_shape} in the model")
    if len(misshapen) > 1:
        problems.append(f"{len(misshapen)} shapes differ in all")
    fix = "pass the architecture it came from"
    if not missing and not unexpected:  # a layer after a flattened map grows with the images
        fix += ", at its image size"
    return ToughenError(f"{origin} does not fit the model ({'; '.join(problems)}); {fix}.")


def has_shape(tensor: Tensor, wanted: object) -> bool:
    """Return whether `tensor` can take the place of `wanted`. A lazy layer takes any shape."""
    if not isinstance(wanted, Tensor) or nn.parameter.is_lazy(wanted):
        return True
    return tensor.shape == wanted.shape


def some_of(names: Collection[str]) -> str:
    """Return the first few names, and how many more there are."""
    shown = ", ".join(list(names)[:_NAMES_IN_MESSAGE])
    if len(names) <= _NAMES_IN_MESSAGE:
        return shown
    return f"{shown} and {len(names) - _NAMES_IN_MESSAGE} more"
