"""Recognise a run's model by its weights, so that it is tested as that run however it was loaded.

This process remembers the runs that it has trained or loaded. For other processes, a small file in the cache points
from the weights to the run's folder. If neither knows the weights, they count as someone else's.
"""

from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from toughen.data import SplitRecord, cache_root
from toughen.models.checkpoints import without_wrappers
from toughen.models.fingerprint import digest
from toughen.models.info import ModelInfo
from toughen.runs import CHECKPOINT_FILES, RunFolder, Weights

_SAMPLED_VALUES = 16  # of each tensor; smaller tensors, such as a mean for each channel, do not count


class _KnownWeights(NamedTuple):
    key: str
    names: frozenset[str]  # of the tensors
    info: ModelInfo


_recent: deque[_KnownWeights] = deque(maxlen=256)


def remember(weights: Weights, info: ModelInfo) -> None:
    """Record that these weights are of the run that `info` describes."""
    known = _describe(weights, info)
    _recent.appendleft(known)
    if info.path is not None:
        pointer = _pointer(known.key)
        with suppress(OSError):  # the cache is only an aid
            pointer.parent.mkdir(parents=True, exist_ok=True)
            pointer.write_bytes(bytes(info.path.resolve()))


def recognise(weights: Mapping[str, object]) -> ModelInfo:
    """Return what is known of the run that a state dict is from, or of the runs whose models it contains."""
    samples = _samples(weights)
    matches: list[_KnownWeights] = []
    for key in _candidate_keys(samples):
        known = _look_up(key)
        if known is not None:
            matches.append(known)
    if not matches:
        return ModelInfo()
    first = matches[0]
    if first.names == frozenset(without_wrappers(weights)):
        return first.info
    # A wrapper or an ensemble has seen all that its members have, but it may number its outputs in another way.
    record = SplitRecord.joined([match.info.record for match in matches])
    return replace(first.info, class_names=None, record=record)


def _samples(weights: Mapping[str, object]) -> dict[str, str]:
    """Return a hash of the first values of each tensor, whatever its device and precision."""
    samples = {}
    for name, tensor in weights.items():
        if not isinstance(tensor, Tensor) or nn.parameter.is_lazy(tensor):
            continue
        has_values = tensor.layout == torch.strided and not tensor.is_meta and tensor.is_floating_point()
        if has_values and tensor.numel() > _SAMPLED_VALUES:
            samples[name] = digest(tensor.flatten()[:_SAMPLED_VALUES].half())
    return samples


def _key(samples: Iterable[str]) -> str:
    """Return a key that depends on neither the tensors' names nor their order."""
    return digest(sorted(set(samples)))


def _candidate_keys(samples: Mapping[str, str]) -> list[str]:
    """Return the key of the whole module, then that of each submodule."""
    by_prefix: dict[tuple[str, ...], list[str]] = {}
    for name, sample in samples.items():
        path = tuple(name.split("."))
        for length in range(len(path)):
            by_prefix.setdefault(path[:length], []).append(sample)
    return list(dict.fromkeys(_key(group) for group in by_prefix.values()))


def _describe(weights: Weights, info: ModelInfo) -> _KnownWeights:
    return _KnownWeights(_key(_samples(weights).values()), frozenset(without_wrappers(weights)), info)


def _pointer(key: str) -> Path:
    return cache_root() / "runs" / key


def _look_up(key: str) -> _KnownWeights | None:
    for known in tuple(_recent):
        if known.key == key:
            return known
    with suppress(OSError, ValueError):  # no pointer, or the run has gone
        folder = RunFolder.existing(_pointer(key).read_text(encoding="utf-8"))
        for checkpoint in CHECKPOINT_FILES:
            known = _describe(folder.weights(checkpoint), ModelInfo.of_run(folder))
            if known.key == key:
                return known
    return None
