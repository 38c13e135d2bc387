"""Whether a model is still the same one. Stored runs, resumed evaluations and kept figures all ask here."""

import hashlib
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np
import torch
from torch import Tensor, nn

from toughen.models.several_outputs import scores_of
from toughen.utils.code_digest import code_digest
from toughen.utils.modules import copy_module, frozen, full_precision
from toughen.utils.random import all_seeded

_PROBE_IMAGES = 2
_PROBE_PASSES = 3  # to notice a random model
_OUTPUTS_AN_IMAGE = 8
_TOLERANCE = 1e-3  # of the largest output: far above the rounding of another device or library
_PATTERN_LENGTH = 4099  # a prime, so that the rows of a matrix differ
_NORMALISATION_BUFFER = re.compile(r"(?<!running_)(mean|std|mu|sigma)s?$")


def digest(*items: object) -> str:
    """Return a hash of tensors, by their bytes, and of any other values, by their repr."""
    content = hashlib.sha256()
    for item in items:
        if isinstance(item, Tensor):
            content.update(item.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
        else:
            content.update(repr(item).encode())
    return content.hexdigest()[:32]


@dataclass(frozen=True)
class Fingerprint:
    """A model's layers and code, and its answers to fixed images. The answers show what the code does not."""

    exact: str  # a hash of all that must be equal
    outputs: Sequence[float]  # equal up to rounding; empty for a random model

    @classmethod
    def with_weights(cls, module: nn.Module, shape: Sequence[int]) -> Fingerprint:
        """Identify a model as it is, for images of `shape`."""
        return cls._of(module, shape).including(*module.parameters(), *module.buffers())

    @classmethod
    def without_weights(cls, module: nn.Module, shape: Sequence[int]) -> Fingerprint:
        """Identify a model whatever its weights, so that a script that sets no seed can resume its run."""
        frozen_parameters = [name for name, parameter in module.named_parameters() if not parameter.requires_grad]
        return cls._of(_with_fixed_weights(module), shape).including(frozen_parameters)

    @classmethod
    def _of(cls, module: nn.Module, shape: Sequence[int]) -> Fingerprint:
        shapes = [(name, getattr(value, "shape", None)) for name, value in module.state_dict().items()]
        return cls(digest(shapes, code_digest(_code_of(module))), _probe_outputs(module, shape))

    def including(self, *items: object) -> Fingerprint:
        """Return a fingerprint that also depends on these tensors and values."""
        return replace(self, exact=digest(self.exact, *items))

    def matches(self, other: Fingerprint) -> bool:
        """Return whether both are of the same model."""
        if self.exact != other.exact or len(self.outputs) != len(other.outputs):
            return False
        tolerance = _TOLERANCE * max(map(abs, self.outputs), default=0)
        return all(
            abs(ours - theirs) <= tolerance for ours, theirs in zip(self.outputs, other.outputs, strict=True)
        )


def _code_of(module: nn.Module) -> Iterator[object]:
    """Yield each layer, its class, and whatever else it holds that could be a function, such as a hook."""
    for layer in module.modules():
        yield layer
        yield type(layer)
        for name, value in vars(layer).items():
            if name.endswith("_hooks") and isinstance(value, dict):
                yield from value.values()
            else:
                yield value


def _pattern(shape: Sequence[int], offset: int = 0) -> Tensor:
    """Return fixed values from -1 to 1. NumPy guarantees this stream in every release, and torch does not."""
    values = torch.from_numpy(np.random.RandomState(offset).uniform(-1, 1, _PATTERN_LENGTH)).float()
    count = math.prod(shape)
    return values.repeat(math.ceil(count / _PATTERN_LENGTH))[:count].view(tuple(shape))


@torch.no_grad()
def _with_fixed_weights(module: nn.Module) -> nn.Module:
    """Return a copy in which all that a checkpoint would replace has fixed values."""
    twin = copy_module(module)
    for offset, (name, tensor) in enumerate(twin.state_dict(keep_vars=True).items()):
        is_normalisation = not isinstance(tensor, nn.Parameter) and _NORMALISATION_BUFFER.search(name)
        if is_normalisation or tensor.numel() == 0:  # that belongs to the model's definition
            continue
        if not tensor.is_floating_point():
            tensor.fill_(tensor.dtype == torch.bool)  # a mask lets all through, and 0 is always a valid index
            continue
        pattern = _pattern(tensor.shape, offset)
        if tensor.dim() > 1:
            tensor.copy_(pattern * math.sqrt(6 / tensor[0].numel()))  # keeps the signal's size through a ReLU
        elif name.endswith(("bias", "mean")):
            tensor.copy_(0.01 * pattern)
        else:
            tensor.copy_(1 + 0.1 * pattern)
    return twin


@torch.no_grad()
def _probe_outputs(module: nn.Module, shape: Sequence[int]) -> list[float]:
    tensors = chain(module.parameters(), module.buffers())
    like = next((tensor for tensor in tensors if tensor.is_floating_point()), torch.empty(0))
    images = (0.5 + 0.5 * _pattern((_PROBE_IMAGES, *shape))).to(like)
    passes = []
    with frozen(module), full_precision(like.device):
        for number in range(_PROBE_PASSES):
            with all_seeded(like.device, "fingerprint", number):
                passes.append(scores_of(module(images.clone())).float().cpu().nan_to_num(0, 0, 0))
    first = passes[0].reshape(_PROBE_IMAGES, -1)
    if any((later - passes[0]).abs().max() > _TOLERANCE * first.abs().max() for later in passes[1:]):
        return []
    outputs = first.double() @ _pattern((first.shape[1], _OUTPUTS_AN_IMAGE)).double()
    return outputs.flatten().tolist()
