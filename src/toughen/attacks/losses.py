"""What attacks climb. Each maps logits (n, classes) and a target for each image to n losses."""

import torch
from torch import Tensor


def _own_and_others(logits: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    return logits.gather(1, y[:, None])[:, 0], logits.scatter(1, y[:, None], -torch.inf)


def margin(logits: Tensor, y: Tensor) -> Tensor:
    """max(z_k for k != y) - z_y: positive where the image is misclassified (Carlini and Wagner 2017)."""
    own, others = _own_and_others(logits, y)
    return others.max(1).values - own


def log_odds(logits: Tensor, y: Tensor) -> Tensor:
    """log((1 - p_y) / p_y), of which the cross-entropy is the softplus.

    So it ranks points as the cross-entropy does and its gradient has the same direction, but that
    gradient does not round to zero on a confident model.
    """
    own, others = _own_and_others(logits, y)
    return others.logsumexp(1) - own


def divergence(logits: Tensor, clean_log_probabilities: Tensor) -> Tensor:
    """KL(p || p'), summed over classes."""
    return (clean_log_probabilities.exp() * (clean_log_probabilities - logits.log_softmax(1))).sum(1)


def lead(logits: Tensor, pairs: Tensor) -> Tensor:
    """z_t - z_y, for `pairs` of (y, t)."""
    own, wanted = logits.gather(1, pairs).unbind(1)
    return wanted - own


def targeted_ratio(logits: Tensor, pairs: Tensor) -> Tensor:
    """The targeted difference of logits ratio (Croce and Hein 2020), which ignores the logits' scale.

    It needs four classes. With fewer, the plain difference takes its place.
    """
    if logits.shape[1] < 4:
        return lead(logits, pairs)
    top = logits.topk(4).values
    return lead(logits, pairs) / (top[:, 0] - (top[:, 2] + top[:, 3]) / 2 + 1e-12)


def likely_targets(logits: Tensor, y: Tensor, count: int) -> Tensor:
    """The highest-scoring wrong classes, best first: (n, at most `count`)."""
    return _own_and_others(logits, y)[1].topk(min(count, logits.shape[1] - 1)).indices
