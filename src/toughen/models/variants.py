"""Tell apart the variants of a network that share its keys, by the statistics that BatchNorm has stored.

Each BatchNorm knows the mean and the variance of its input in training. On like images the right variant gives it
those again, and a wrong one does not. No label is used.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from toughen.models.architectures import variants_of
from toughen.utils.modules import frozen

_CLEAR_RATIO = 2.0
_LARGEST_GOOD_ERROR = 0.3  # a shift of about half a deviation in every channel


class Variant(NamedTuple):
    """The name of the network that the weights are of, and a sentence for the user if there was any doubt."""

    name: str
    note: str | None = None


def find_variant(name: str, build: Callable[[str], nn.Module], images: Tensor, origin: str) -> Variant:
    """Return which variant of a built-in network some weights are of.

    Args:
        name: The user's name for the network. One that spells out a variant stands.
        build: Returns the network of a given name, with those weights and their normalisation.
        images: Some of those that the model is meant for.
        origin: Names the weights in the note.
    """
    variants = variants_of(name)
    if not variants or not _has_statistics(module := build(name)):
        return Variant(name)
    own_error = _statistics_error(module, images)
    errors = {variant: _statistics_error(build(variant), images) for variant in variants}
    best = min(errors, key=errors.__getitem__)
    if _CLEAR_RATIO * own_error < errors[best]:
        return Variant(name)
    if _CLEAR_RATIO * errors[best] < own_error and errors[best] < _LARGEST_GOOD_ERROR:
        return Variant(
            best,
            f"The statistics in {origin} are those of {best}, with {variants[best]}, so that was used; "
            f"name it to be sure, or {name}-relu for the plain network.",
        )
    others = " or ".join(f"{variant} (with {difference})" for variant, difference in variants.items())
    return Variant(
        name,
        f"{origin} may also be of {others}, as its statistics do not tell; check the normalisation, and name the "
        f"right one, or {name}-relu for the plain network.",
    )


def _batch_norms(module: nn.Module) -> list[nn.BatchNorm2d]:
    return [layer for layer in module.modules() if isinstance(layer, nn.BatchNorm2d)]


def _has_statistics(module: nn.Module) -> bool:
    return any(layer.running_mean is not None and layer.running_mean.any() for layer in _batch_norms(module))


def _statistics_error(module: nn.Module, images: Tensor) -> float:
    """Return how far the inputs of the module's BatchNorms are from their stored mean and deviation, squared."""
    errors = []

    def compare(layer: nn.BatchNorm2d, inputs: tuple[Tensor]) -> None:
        assert layer.running_mean is not None
        assert layer.running_var is not None
        variance, mean = torch.var_mean(inputs[0], (0, 2, 3), correction=0)
        stored_deviation = (layer.running_var + layer.eps).sqrt()
        shift = (mean - layer.running_mean) / stored_deviation
        stretch = (variance + layer.eps).sqrt() / stored_deviation - 1
        errors.append((shift.square() + stretch.square()).median())  # a dead channel has any error

    for layer in _batch_norms(module):
        layer.register_forward_pre_hook(compare)
    with frozen(module), torch.no_grad():
        module(images)
    return float(torch.stack(errors).mean())
