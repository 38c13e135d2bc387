"""Whether two modules start from the same learned weights, although their fresh layers were drawn anew.

A module does not say which of its weights were learned, so that is read from their values. Each test here passes
any usual initialiser all but always. So a layer that has hardly been trained may pass for a fresh one.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn

from toughen.models.fingerprint import digest
from toughen.utils.modules import BATCH_NORMS

_MOST_ROWS = 64
_MOST_COLUMNS = 1024
_MOST_VALUES = 8192
_LEAST_SURPRISE = 12.0  # the negative logarithm of the chance that a fresh layer passes for a learned one
_LEAST_LOG_ODDS = 7.0  # of a drifted default draw against the best other law
_DRIFTS = (0.003, 0.01, 0.03, 0.06, 0.1, 0.15, 0.2, 0.3, 0.4)  # in units of torch's default bound


@dataclass(frozen=True)
class StartingWeights:
    """The weights that a run starts from. The fields are keys of identity.json."""

    hashes: dict[str, str]  # of each parameter whose values differ from one another
    learned: list[str]  # those that are certainly not fresh
    holds_a_run: bool = False  # some of them are a run's model, but it is not known which

    @classmethod
    def of_file(cls, weights: Mapping[str, Tensor]) -> Self:
        """Describe weights that the user has named, of which none is drawn anew."""
        return cls({"weights": digest(*(weights[name] for name in sorted(weights)))}, ["weights"])

    @classmethod
    def of_module(cls, module: nn.Module, holds_a_run: bool) -> Self:
        """Describe the parameters of the user's own module."""
        hashes = {}
        learned = []
        for prefix, layer in module.named_modules():
            is_learned_norm = _is_learned_norm(layer)
            for name, parameter in layer.named_parameters(prefix, recurse=False):
                if not parameter.is_floating_point() or not _varies(parameter):
                    continue
                values = parameter.detach().float().cpu()
                hashes[name] = digest(values)
                if is_learned_norm or _is_learned_matrix(values):
                    learned.append(name)
        return cls(hashes, learned, holds_a_run)

    @property
    def has_no_fresh_layer(self) -> bool:
        """Whether the same script would certainly give the same weights again."""
        layers = {name.rpartition(".")[0] for name in self.hashes}
        return layers == {name.rpartition(".")[0] for name in self.learned}

    def matches(self, other: StartingWeights) -> bool:
        """Return whether the two differ at most in layers that may be fresh."""
        names = self.hashes.keys() | other.hashes.keys()
        changed = {name for name in names if self.hashes.get(name) != other.hashes.get(name)}
        if (self.holds_a_run or other.holds_a_run) and changed == names:
            return False
        return changed.isdisjoint([*self.learned, *other.learned])


def _varies(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.numel() > 0 and bool(tensor.min() < tensor.max())


def _is_learned_norm(layer: nn.Module) -> bool:
    """Return whether a normalisation layer has moved away from equal scales and shifts."""
    if not isinstance(layer, (*BATCH_NORMS, nn.LayerNorm, nn.GroupNorm)):
        return False
    if not (_varies(layer.weight) and _varies(layer.bias)):
        return False
    # A script may fill every parameter with noise around zero. Learned scales are nearly all positive.
    return bool(layer.weight.mean() > layer.weight.std()) and bool(layer.weight.mean() > 3 * layer.bias.mean())


def _is_learned_matrix(weight: Tensor) -> bool:
    if weight.dim() < 2:
        return False
    matrix = weight.flatten(1)
    return _has_related_entries(matrix) or _has_drifted_from_default(matrix)


def _has_related_entries(matrix: Tensor) -> bool:
    """Return whether the entries agree more than independent draws could: across rows, or within each row."""
    block = matrix[:_MOST_ROWS, :_MOST_COLUMNS].cpu().double()
    rows, columns = block.shape
    if columns < 2:
        return False
    is_kept = block != 0  # a pruned entry stays out
    block = (block - block[is_kept].mean()) * is_kept
    squares = block.square()
    neighbours = block[:, 1:] * block[:, :-1]
    above_diagonal = torch.ones(rows, rows, dtype=torch.bool).triu(1)
    pairs = ((block @ block.T).square() / (squares @ squares.T))[above_diagonal]
    return (
        # In a narrow block the pairs depend on each other, which makes large sums likelier.
        _exceeds_chance(pairs, _LEAST_SURPRISE * max(1.0, rows / columns))
        or _exceeds_chance(block.sum(1).square() / squares.sum(1), _LEAST_SURPRISE)
        or _exceeds_chance(neighbours.sum().square() / neighbours.square().sum(), _LEAST_SURPRISE)
    )


def _exceeds_chance(squared_scores: Tensor, surprise: float) -> bool:
    """Return whether the sum of squared standard scores is past the chi-squared law's tail bound."""
    count = squared_scores.numel()
    return float(squared_scores.nansum()) > count + 2 * math.sqrt(count * surprise) + 2 * surprise


def _has_drifted_from_default(matrix: Tensor) -> bool:
    """Return whether the values look like torch's default uniform draw, plus the small steps of training.

    That must explain them far better than any uniform, normal or truncated normal law does.
    """
    sizes = matrix.flatten()[:_MOST_VALUES].cpu().double().abs() * math.sqrt(matrix.shape[1])
    largest = sizes.max()
    if largest <= 1 or bool((sizes == 0).any()):  # within the default bound, or pruned
        return False
    drifts = torch.tensor(_DRIFTS, dtype=torch.float64).unsqueeze(1)
    densities = (torch.special.ndtr((1 - sizes) / drifts) - torch.special.ndtr((-1 - sizes) / drifts)) / 2
    if_drifted = densities.log().mean(1).max()

    # A normal law that is cut at the largest value becomes a uniform one as its deviation grows.
    deviations = largest * torch.logspace(-1, 1.5, 100, dtype=torch.float64)
    masses = math.sqrt(2 * math.pi) * deviations * torch.erf(largest / (deviations * math.sqrt(2)))
    if_fresh = (-sizes.square().mean() / (2 * deviations**2) - masses.log()).max()
    return len(sizes) * float(if_drifted - if_fresh) > _LEAST_LOG_ODDS
