"""Bring the logits and labels of a user's own loop into the one form that the losses take."""

import torch
from torch import Tensor

from toughen.models.activation import two_logits
from toughen.utils.errors import ToughenError


def as_logits(logits: Tensor) -> Tensor:
    """Return `logits` with a column for each class, in at least float32. A single logit z becomes (0, z)."""
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return two_logits(logits[:, None] if logits.dim() == 1 else logits)


def as_labels(y: Tensor, classes: int) -> Tensor:
    """Return a class for each image as int64, or a row of probabilities.

    With two classes, one float for each image is the probability of class 1, as binary cross-entropy takes it.
    """
    if y.dim() == 2 and y.shape[1] == 1:
        y = y[:, 0]
    if y.dim() == 1 and not y.is_floating_point():
        return y.long()
    if y.dim() == 1 and classes == 2:
        y = torch.stack([1 - y, y], 1)
    if y.dim() != 2 or not y.is_floating_point():
        raise ToughenError(
            f"The labels are {y.dtype} of shape {tuple(y.shape)}; "
            "give an integer for each image, or a row of probabilities."
        )
    if y.shape[1] != classes:
        raise ToughenError(f"The soft labels have {y.shape[1]} columns, but the model has {classes} classes.")
    return y


def likeliest_classes(y: Tensor) -> Tensor:
    """Return each image's class, given what `as_labels` returns."""
    return y.argmax(1) if y.dim() == 2 else y
