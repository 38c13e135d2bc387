"""The losses that attacks maximise. Each maps logits (n, classes) and a target for each image to n losses."""

import torch
from torch import Tensor


def _other_logits(logits: Tensor, y: Tensor) -> Tensor:
    return logits.scatter(1, y[:, None], -torch.inf)


def _own_logit(logits: Tensor, y: Tensor) -> Tensor:
    return logits.gather(1, y[:, None])[:, 0]


def margin(logits: Tensor, y: Tensor) -> Tensor:
    """Return max(z_k for k != y) - z_y, which is positive for a misclassified image (Carlini and Wagner 2017)."""
    own = _own_logit(logits, y)
    return _other_logits(logits, y).max(1).values - own


def remaining_share(margins: Tensor, clean_margins: Tensor) -> Tensor:
    """Return the share of each clean margin that is left: 1 for no progress, and 0 for a misclassified image."""
    return (margins / clean_margins).nan_to_num(1).clamp(0, 1)


def log_odds(logits: Tensor, y: Tensor) -> Tensor:
    """Return log((1 - p_y) / p_y), of which the cross-entropy is the softplus.

    So it ranks points as the cross-entropy does and its gradient has the same direction, but that
    gradient does not round to zero on a confident model.
    """
    own = _own_logit(logits, y)
    return _other_logits(logits, y).logsumexp(1) - own


def dlr(logits: Tensor, y: Tensor) -> Tensor:
    """Return the difference of logits ratio (Croce and Hein 2020), or the margin if there are only two classes."""
    if logits.shape[1] < 3:
        return margin(logits, y)
    top = logits.topk(3).values
    return margin(logits, y) / (top[:, 0] - top[:, 2] + 1e-12)


def divergence(logits: Tensor, clean_log_probabilities: Tensor) -> Tensor:
    """Return KL(p || p') for the clean probabilities p and the softmax p' of `logits`."""
    return (clean_log_probabilities.exp() * (clean_log_probabilities - logits.log_softmax(1))).sum(1)


def logit_difference(logits: Tensor, pairs: Tensor) -> Tensor:
    """Return z_t - z_y, where each row of `pairs` is a true class y and a target class t."""
    own, wanted = logits.gather(1, pairs).unbind(1)
    return wanted - own


def targeted_dlr(logits: Tensor, pairs: Tensor) -> Tensor:
    """Return the targeted difference of logits ratio (Croce and Hein 2020), which ignores the logits' scale.

    It needs four classes. With fewer, `logit_difference` takes its place.
    """
    if logits.shape[1] < 4:
        return logit_difference(logits, pairs)
    top = logits.topk(4).values
    return logit_difference(logits, pairs) / (top[:, 0] - (top[:, 2] + top[:, 3]) / 2 + 1e-12)
