"""Resize images that are already in memory."""

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import interpolate


def resize_batch(images: Tensor, size: tuple[int, ...]) -> Tensor:
    """Return the batch at (height, width), bilinear with antialiasing. 8-bit images stay 8-bit."""
    if images.dtype != torch.uint8:
        images = images.to(torch.promote_types(images.dtype, torch.float32))
        return interpolate(images, size, mode="bilinear", antialias=True).clamp_(0, 1)

    # torch rounds differently from Pillow, and arrays must give the same pixels as files.
    height, width = size
    planes = images.flatten(0, 1).cpu().numpy()
    resized = np.empty((len(planes), height, width), np.uint8)
    for number, plane in enumerate(planes):
        resized[number] = np.asarray(Image.fromarray(plane).resize((width, height), Image.Resampling.BILINEAR))
    return torch.from_numpy(resized).view(*images.shape[:2], height, width)
