"""Check arrays from Python, and turn them into an `ImageSet`."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from toughen.data.imageset import ImageSet
from toughen.data.readers.missing_labels import missing_label_error
from toughen.utils.errors import ToughenError, brief

_ROUNDING_NOISE = 1e-3


def as_tensor(values: Any, what: str) -> Tensor:
    """Return a tensor or an array as a tensor without a gradient. `what` names the values in an error."""
    if isinstance(values, Tensor):
        return values.detach().clone() if values.is_inference() else values.detach()
    try:
        return torch.from_numpy(np.require(values, requirements=["C", "W"]))
    except (TypeError, ValueError) as error:
        raise ToughenError(f"The {what} must be an array of numbers ({brief(error)}).") from None


def has_deep_integers(images: Tensor) -> bool:
    """Return whether the images are integers of a type other than uint8, which need a depth to become pixels."""
    return (
        images.dtype not in (torch.uint8, torch.bool) and not images.is_floating_point() and not images.is_complex()
    )


def checked_images(x: Any) -> Tensor:
    """Return the images as (n, channels, height, width), or raise an error that says how to get there."""
    images = as_tensor(x, "images")
    if images.dim() > 0 and len(images) == 0:
        raise ToughenError("The data is empty; pass at least one image.")
    shape = tuple(images.shape)
    if images.dim() == 3:
        images = images[:, None]
    if images.dim() != 4 or 0 in shape:
        raise ToughenError(f"The images have shape {shape}; it must be (n, channels, height, width).")
    if images.shape[3] in (1, 3) and images.shape[1] > 4 and images.shape[2] > 4:
        raise ToughenError(
            f"The images of shape {shape} have their channels last; move the axes to (n, channels, height, width)."
        )
    # A model's `view` needs the standard strides. `contiguous` would keep others where there is one channel.
    images = images.contiguous().view(-1).view(images.shape)
    if images.dtype == torch.uint8:
        if images.max() == 1:
            raise ToughenError("The uint8 images hold only 0 and 1, where 255 is white; pass them as floats.")
        return images
    if images.is_floating_point():
        return _checked_range(images)
    if not has_deep_integers(images):
        raise _type_error(images)
    values = images.cpu().numpy()  # torch cannot compare uint16
    if values.min() < 0 or values.max() <= 1:
        raise ToughenError(
            f"The {images.dtype} images range from {values.min()} to {values.max()}, which fits no bit depth; "
            "pass uint8, or floats in [0, 1]."
        )
    return images


def _type_error(images: Tensor) -> ToughenError:
    return ToughenError(f"The images are {images.dtype}; pass uint8, or floats in [0, 1].")


def _checked_range(images: Tensor) -> Tensor:
    """Return float images within [0, 1], forgiving only rounding noise."""
    if not images.sum(dtype=torch.float32).isfinite():
        raise ToughenError("The images hold NaN or infinite values; remove or repair those images.")
    low, high = (float(value) for value in images.aminmax())
    if low < -_ROUNDING_NOISE or high > 1 + _ROUNDING_NOISE:
        fix = "they look normalised, so drop that step, and give its figures as mean and std or put it in the model"
        if low >= 0 and high > 8:
            fix = "divide them by their full scale, such as 255"
        raise ToughenError(f"The images range from {low:.3g} to {high:.3g} but must lie in [0, 1]; {fix}.")
    return images.clamp(0, 1) if low < 0 or high > 1 else images


def checked_shape(labels: Tensor) -> Tensor:
    """Return the labels as a vector, or raise if an image has several."""
    if labels.dim() == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    if labels.dim() != 1:
        raise ToughenError(
            f"The labels have shape {tuple(labels.shape)}; give one class number for each image "
            "(for one-hot labels, their argmax)."
        )
    return labels


def checked_labels(labels: Tensor, class_names: tuple[str, ...] | None = None) -> Tensor:
    """Return the labels as a vector of int64, or raise if they are not class numbers."""
    labels = checked_shape(labels)
    if labels.is_floating_point() and labels.isnan().any():
        raise missing_label_error(f"Row {int(labels.isnan().nonzero()[0])}", None)
    if labels.is_floating_point() and not (labels.frac() == 0).all():
        raise ToughenError("Some labels are not whole numbers; give one class number for each image.")
    labels = labels.long()
    low, high = (int(value) for value in labels.aminmax())
    if low < 0:
        raise ToughenError(
            f"The label {low} is out of range, in row {int(labels.argmin())}; number the classes from 0, "
            "and label or remove each image that has no label."
        )
    if class_names and high >= len(class_names):
        raise ToughenError(
            f"The label {high} is out of range for the data's {len(class_names)} class names; "
            f"labels must run from 0 to {len(class_names) - 1}."
        )
    return labels


def from_arrays(x: Any, y: Any, class_names: tuple[str, ...] | None = None) -> ImageSet:
    """Check images and labels, and return them as a set that shares their memory where it can.

    Args:
        x: Images as (n, channels, height, width) or (n, height, width): uint8, or floats in [0, 1].
        y: A class number for each image.
        class_names: The name of each class number, if known.
    """
    images, labels = _checked_pair(x, y)
    if has_deep_integers(images):
        raise _type_error(images)
    return ImageSet(images, checked_labels(labels, class_names), class_names)


def read_arrays(x: Any, y: Any) -> tuple[Tensor, Tensor, tuple[str, ...] | None]:
    """Return the images, class numbers and class names of a source in memory.

    Unlike `from_arrays`, this takes integers of any depth, which stay unscaled, and the labels -1 and 1.
    """
    images, labels = _checked_pair(x, y)
    if labels.dtype.is_signed and labels.unique().tolist() == [-1, 1]:
        return images, checked_labels(labels > 0), ("-1", "1")
    return images, checked_labels(labels), None


def _checked_pair(x: Any, y: Any) -> tuple[Tensor, Tensor]:
    images = checked_images(x)
    if np.ma.is_masked(y):
        raise missing_label_error(f"Row {y.mask.nonzero()[0][0]}", None)
    labels = torch.atleast_1d(as_tensor(y, "labels"))
    if len(images) != len(labels):
        raise ToughenError(f"There are {len(images)} images but {len(labels)} labels; give one for each image.")
    return images, labels
