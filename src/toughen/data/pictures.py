"""From Pillow's images to arrays, and resizing."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from torch.nn.functional import interpolate


def picture_array(picture: Image.Image) -> NDArray[Any]:
    """(1 or 3, height, width): uint8, or float32 in [0, 1] for 16-bit grey."""
    if picture.mode.startswith("I"):
        return np.asarray(picture, np.float32)[None] / 65535
    if picture.mode in ("1", "L", "LA"):
        return np.asarray(picture if picture.mode == "L" else picture.convert("L"))[None]
    return np.asarray(picture if picture.mode == "RGB" else picture.convert("RGB")).transpose(2, 0, 1)


def resized(images: Tensor, side: int | None) -> Tensor:
    """A batch scaled to `side` x `side`, bilinear with antialiasing. 8-bit images stay 8-bit."""
    if side is None or images.shape[2:] == (side, side):
        return images
    if images.dtype == torch.uint8:
        return interpolate(images.cpu(), side, mode="bilinear", antialias=True)
    images = images.to(torch.promote_types(images.dtype, torch.float32))
    return interpolate(images, side, mode="bilinear", antialias=True).clamp_(0, 1)
