"""Find a model's state dict in a checkpoint by how it fits, whatever it is stored under."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from toughen.models.checkpoints.checkpoint import Checkpoint, without_wrapper, without_wrappers
from toughen.models.checkpoints.normalisation import (
    Normalisation,
    find_normalisation,
    is_about_pixels,
    is_statistic,
)
from toughen.models.checkpoints.weights import has_shape, is_counter, mismatch, some_of
from toughen.utils.errors import ToughenError

_TOP = "top"  # the key of weights that lie under no name
_USUAL_KEYS = ("state_dict", "model_state_dict", "model", "net")
_AVERAGED = re.compile(r"(?<![a-z])(ema|swa|avg|averaged?|shadow)(?![a-z])", re.IGNORECASE)
# Counters of averaging and profiling, the class weights of a loss, and a block of TRADES that never runs.
_NO_PART_OF_ANSWERS = re.compile(
    r"(?<![^.])(n_averaged|total_ops|total_params)$"
    r"|(?<![a-z])ema\.(initted|step|decay|num_updates)$"
    r"|(?<![^.])(criterion|loss|loss_fn|sub_block1)\."
)

type _Place = dict[str, str]
"""For names of the module's tensors, their paths in the checkpoint."""


@dataclass(frozen=True)
class FoundWeights:
    """A model's weights from a checkpoint, and what else lay there."""

    weights: dict[str, Tensor]  # by the model's own names
    as_saved: dict[str, Tensor]  # the same with their normalisation, by the names in their state dict
    key: str  # what they lie under
    other_keys: list[str]  # of other weights that fit as well, unless the user has chosen
    normalisation: Normalisation | None  # one that the model does not have itself
    unused: list[str]  # the tensors of other layers


class _Names(NamedTuple):
    """The names in a module's state dict, by what they hold."""

    state: Mapping[str, Tensor]
    parameters: list[str]
    statistics: list[str]  # of a normalisation, which the module keeps if the file has none
    required: list[str]

    @classmethod
    def of(cls, module: nn.Module) -> _Names:
        state = without_wrappers(module.state_dict())
        parameters = without_wrappers(dict(module.named_parameters()))
        statistics = [name for name in state if name not in parameters and is_statistic(name, state[name])]
        required = [name for name in state if name not in statistics and not is_counter(name)]
        return cls(state, list(parameters), statistics, required)

    def own_prefixes(self) -> Iterator[str]:
        """Return what a file may lack of each name, as when the module wraps the network that was saved."""
        prefixes = _prefixes(self.required[0])
        return (prefix for prefix in prefixes if all(name.startswith(prefix) for name in self.required))


def find_weights(checkpoint: Checkpoint, module: nn.Module, key: str | None = None) -> FoundWeights:
    """Return the weights that have the module's names, behind any prefix on either side.

    Their shapes only choose among several, as a named network is yet to get its head. A tensor that lies among
    them and has no place in the module is refused, since the saved model may have used it.

    Args:
        checkpoint: The file's content.
        module: The model, which is not changed.
        key: What the user says that the weights lie under. Tensors outside it may then be left out.
    """
    names = _Names.of(module)
    if not names.required:
        raise ToughenError(f"The model has no weights to load {checkpoint.origin} into; drop --weights.")
    places = _find_places(checkpoint, names)
    prefix = min(places if key is None else _matching(checkpoint, places, key), key=_preference)
    place = places[prefix]
    weights = {name: names.state[name] for name in names.statistics} | _tensors_at(checkpoint, place)

    left_over, beside = _other_tensors(checkpoint, places, place)
    statistics = [path for path in left_over + beside if is_statistic(path, checkpoint.tensors[path])]
    normalisation = None if names.statistics else find_normalisation(checkpoint.tensors, statistics)
    applied = normalisation.names if normalisation else []
    own_statistics = [weights[name] for name in names.statistics]
    applied += [path for path in statistics if _is_among(checkpoint.tensors[path], own_statistics)]
    left_over = [path for path in left_over if path not in applied]
    _refuse_left_over(checkpoint, prefix, left_over, is_chosen=key is not None)

    differing = [other for other in places if _differ(_tensors_at(checkpoint, places[other]), weights)]
    saved_paths = [*place.values(), *applied]
    return FoundWeights(
        weights=weights,
        as_saved={path.removeprefix(checkpoint.containers[path]): checkpoint.tensors[path] for path in saved_paths},
        key=_as_key(prefix),
        other_keys=[] if key else [_as_key(other) for other in differing],
        normalisation=normalisation,
        unused=left_over + [path for path in beside if path not in applied],
    )


def _find_places(checkpoint: Checkpoint, names: _Names) -> dict[str, _Place]:
    """Return, by prefix, the places that have each of the module's names, and as many of its shapes as any."""
    for own_prefix in names.own_prefixes():
        found = _places_by_name(checkpoint, names, own_prefix)
        complete = {prefix: place for prefix, place in found.items() if place.keys() >= set(names.required)}
        if complete:
            break
    else:
        _refuse_nearest(checkpoint, names)

    def count_fitting(place: _Place) -> int:
        return sum(has_shape(checkpoint.tensors[place[name]], names.state[name]) for name in names.required)

    most = max(map(count_fitting, complete.values()))
    places = {prefix: place for prefix, place in complete.items() if count_fitting(place) == most}

    # Some helpers for EMA keep only the parameters, by name or in a list. They go with the plain model's buffers.
    plain = places[min(places, key=_preference)]
    for prefix, place in (found | _places_by_order(checkpoint, names.parameters)).items():
        if prefix in complete or not place.keys() >= set(names.parameters):
            continue
        if all(checkpoint.tensors[place[name]].shape == checkpoint.tensors[plain[name]].shape for name in place):
            places[prefix] = plain | place
    return places


def _places_by_name(checkpoint: Checkpoint, names: _Names, own_prefix: str) -> dict[str, _Place]:
    """Return each prefix that any of the module's names follows, less `own_prefix`, with the names that do."""
    by_ending = {name.removeprefix(own_prefix): name for name in names.state}
    places: dict[str, _Place] = {}
    for path in checkpoint.tensors:
        for prefix in _prefixes(path):
            name = by_ending.get(path.removeprefix(prefix))
            if name is not None:
                places.setdefault(prefix, {})[name] = path
    return places


def _places_by_order(checkpoint: Checkpoint, parameters: Sequence[str]) -> dict[str, _Place]:
    """Return each list that holds as many tensors as there are parameters."""
    places = {}
    for prefix, count in Counter(checkpoint.containers.values()).items():
        if count == len(parameters) and all(f"{prefix}{number}" in checkpoint.tensors for number in range(count)):
            places[prefix] = {name: f"{prefix}{number}" for number, name in enumerate(parameters)}
    return places


def _matching(checkpoint: Checkpoint, prefixes: Collection[str], key: str) -> list[str]:
    """Return the prefixes that the user's key names in full, or else in part."""
    wanted = without_wrapper(key.rstrip(".") + ".")
    found = [prefix for prefix in prefixes if _as_key(prefix) == _as_key(wanted)]
    if not found:
        found = [prefix for prefix in prefixes if f".{wanted}" in f".{prefix}"]
    if not found:
        raise ToughenError(
            f"{checkpoint.origin} has no weights for this model under {key}; "
            f"choose from {', '.join(map(_as_key, prefixes))}."
        )
    return found


def _other_tensors(
    checkpoint: Checkpoint, places: Mapping[str, _Place], chosen: _Place
) -> tuple[list[str], list[str]]:
    """Return the paths of what is left over in the chosen state dict, and of layers and statistics beside it."""
    placed = {path for place in places.values() for path in place.values()}
    containers = {checkpoint.containers[path] for path in chosen.values()}
    others = {checkpoint.containers[path] for path in placed} - containers
    left_over = []
    beside = []
    for path, container in checkpoint.containers.items():
        if path in placed or container in others or _NO_PART_OF_ANSWERS.search(path):
            continue
        if container in containers:
            left_over.append(path)
        elif path.endswith(".weight") or (
            is_about_pixels(container) and is_statistic(path, checkpoint.tensors[path])
        ):
            beside.append(path)
    return left_over, beside


def _refuse_left_over(checkpoint: Checkpoint, prefix: str, left_over: Sequence[str], is_chosen: bool) -> None:
    """Raise if the state dict has more than the model, unless the user has chosen just this part of it."""
    inside = {path.removeprefix(prefix): checkpoint.tensors[path] for path in left_over if path.startswith(prefix)}
    if inside:
        raise mismatch(inside, {}, checkpoint.origin)
    if left_over and not is_chosen:
        raise ToughenError(
            f"{checkpoint.origin} also holds {some_of(left_over)}, for which the model has no place; add that to "
            f"the model or, if its answers never used it, pass --weights {checkpoint.origin}:{_as_key(prefix)}."
        )


def _refuse_nearest(checkpoint: Checkpoint, names: _Names) -> NoReturn:
    """Raise, and compare the module with the state dict that is most like its own."""
    if checkpoint.unread:
        raise ToughenError(f"{checkpoint.origin} {next(iter(checkpoint.unread.values()))}.")
    matches = {
        (own_prefix, prefix): len(place)
        for own_prefix in names.own_prefixes()
        for prefix, place in _places_by_name(checkpoint, names, own_prefix).items()
    }
    largest = Counter(checkpoint.containers.values()).most_common(1)[0][0]
    own_prefix, prefix = max(matches, key=matches.__getitem__, default=("", largest))
    stored = {
        path.removeprefix(prefix): tensor
        for path, tensor in checkpoint.tensors.items()
        if path.startswith(prefix) and not is_counter(path) and not is_statistic(path, tensor)
    }
    wanted = {name.removeprefix(own_prefix): names.state[name] for name in names.required}
    raise mismatch(stored, wanted, checkpoint.origin)


def _tensors_at(checkpoint: Checkpoint, place: _Place) -> dict[str, Tensor]:
    return {name: checkpoint.tensors[path] for name, path in place.items()}


def _prefixes(name: str) -> Iterator[str]:
    """Yield "", and then `name` up to each of its dots."""
    yield ""
    for dot in re.finditer(r"\.", name):
        yield name[: dot.end()]


def _as_key(prefix: str) -> str:
    return prefix.removesuffix(".") or _TOP


def _preference(prefix: str) -> tuple[bool, int]:
    """Order the places: the weights that were trained come before their average, and the usual keys first."""
    first = prefix.partition(".")[0]
    rank = _USUAL_KEYS.index(first) if first in _USUAL_KEYS else len(_USUAL_KEYS)
    return _AVERAGED.search(prefix) is not None, rank


def _differ(weights: Mapping[str, Tensor], chosen: Mapping[str, Tensor]) -> bool:
    return any(not is_counter(name) and not torch.equal(tensor, chosen[name]) for name, tensor in weights.items())


def _is_among(tensor: Tensor, others: Sequence[Tensor]) -> bool:
    return any(torch.equal(tensor.flatten().float(), other.flatten().float().cpu()) for other in others)
