"""Recognise a run's model by its weights, so that it is tested as that run however it was loaded.

This process remembers the runs that it has trained or loaded. For other processes, a small file in the cache points
from the weights to the run's folder. If neither knows the weights, they count as someone else's.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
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
from toughen.models.preprocessing import network_weights
from toughen.runs import CHECKPOINT_FILES, RunFolder, Weights

_SAMPLED_VALUES = 256  # of each tensor
_LEAST_KEY_VALUES = 17  # a wrapper may add smaller tensors, such as a mean for each channel


class _Sample(NamedTuple):
    digest: str
    is_large: bool


class _KnownWeights(NamedTuple):
    key: str
    samples: frozenset[_Sample]
    names: frozenset[str]  # of the tensors
    info: ModelInfo


_recent: deque[_KnownWeights] = deque(maxlen=512)


def remember(weights: Weights, info: ModelInfo) -> None:
    """Record that these weights are of the run that `info` describes."""
    for known in _describe(weights, info):
        _recent.appendleft(known)
        if info.path is not None:
            pointer = _pointer(known.key)
            with suppress(OSError):  # the cache is only an aid
                pointer.parent.mkdir(parents=True, exist_ok=True)
                pointer.write_bytes(bytes(info.path.resolve()))


def recognise(weights: Mapping[str, object]) -> ModelInfo:
    """Return what is known of the run that a state dict is from, or of the runs whose models it contains."""
    samples = _samples(weights)
    all_samples = set(samples.values())
    matches = []
    for key in _candidate_keys(samples):
        known = next((known for known in _look_up(key) if known.samples <= all_samples), None)
        if known is not None:
            matches.append(known)
    if not matches:
        return ModelInfo()
    first = matches[0]
    if first.names == frozenset(without_wrappers(network_weights(weights) or weights)):
        return first.info
    # A wrapper or an ensemble has seen all that its members have, but it may number its outputs in another way.
    record = SplitRecord.joined([match.info.record for match in matches])
    return replace(first.info, class_names=None, record=record)


def weights_key(weights: Mapping[str, object]) -> str:
    """Return a hash by which `recognise_key` finds the run, for an export whose graph has other weights."""
    return _key(_samples(weights).values())


def recognise_key(key: str) -> ModelInfo | None:
    """Return what is known of the run whose weights have this key, or None if this machine does not know it."""
    if not key.isalnum():  # it comes from a file, and names one in the cache
        return None
    return next((known.info for known in _look_up(key)), None)


def _samples(weights: Mapping[str, object], rounding: torch.dtype | None = None) -> dict[str, _Sample]:
    """Return a hash of values from all over each tensor, whatever its device and precision."""
    samples = {}
    for name, tensor in weights.items():
        if not isinstance(tensor, Tensor) or nn.parameter.is_lazy(tensor):
            continue
        if tensor.layout != torch.strided or tensor.is_meta or not tensor.is_floating_point():
            continue
        stride = (tensor.numel() // _SAMPLED_VALUES) | 1  # odd, so that it does not follow one column
        values = tensor.flatten()[::stride].to(rounding or tensor.dtype)
        samples[name] = _Sample(digest(values.half()), is_large=tensor.numel() >= _LEAST_KEY_VALUES)
    return samples


def _key(samples: Iterable[_Sample]) -> str:
    """Return a key that depends on neither the tensors' names nor their order."""
    return digest(sorted({sample.digest for sample in samples if sample.is_large}))


def _candidate_keys(samples: Mapping[str, _Sample]) -> list[str]:
    """Return the key of the whole module, then that of each submodule."""
    by_prefix: dict[tuple[str, ...], list[_Sample]] = {}
    for name, sample in samples.items():
        path = tuple(name.split("."))
        for length in range(len(path)):
            by_prefix.setdefault(path[:length], []).append(sample)
    return list(dict.fromkeys(_key(group) for group in by_prefix.values()))


def _describe(weights: Weights, info: ModelInfo) -> Iterator[_KnownWeights]:
    """Yield the weights as they are, and as they would be in bfloat16."""
    weights = network_weights(weights) or weights  # an export may hold the network without its normalisation
    for rounding in (None, torch.bfloat16):
        samples = frozenset(_samples(weights, rounding).values())
        yield _KnownWeights(_key(samples), samples, frozenset(without_wrappers(weights)), info)


def _pointer(key: str) -> Path:
    return cache_root() / "runs" / key


def _look_up(key: str) -> Iterator[_KnownWeights]:
    """Yield the runs that may have weights with this key, the latest first."""
    yield from (known for known in tuple(_recent) if known.key == key)
    with suppress(OSError, ValueError):  # no pointer, or the run has gone
        folder = RunFolder.existing(_pointer(key).read_text(encoding="utf-8"))
        for checkpoint in CHECKPOINT_FILES:
            described = _describe(folder.weights(checkpoint), ModelInfo.of_run(folder))
            yield from (known for known in described if known.key == key)
