"""What an adversary keeps for each pixel of each training image, from one epoch to the next.

The values live on the padded canvas, and are cropped and mirrored as their images are.
"""

import torch
from torch import Tensor

from toughen.methods.base import Context
from toughen.methods.step import Batch
from toughen.utils.distributed import Ranks


def make_canvases(context: Context, part: str) -> Tensor:
    """Return a canvas of zeros for each training image, for the part of that name."""
    channels, height, width = context.example.shape[1:]
    border = 2 * context.padding
    shape = (context.images, channels, height + border, width + border)
    advice = f"{part} keeps a perturbation for each image, so use fewer or smaller images, or nfgsm"
    return context.store(shape, torch.float16, advice)


def read_canvases(canvases: Tensor, batch: Batch) -> Tensor:
    """Return the values that lie over the batch's images."""
    return batch.view.read(canvases[batch.index]).to(batch.clean.dtype)


def write_canvases(canvases: Tensor, batch: Batch, values: Tensor, ranks: Ranks) -> None:
    """Store values that lie over the batch's images. What the crop left out stays as it is."""
    written = canvases[batch.index]
    batch.view.write(written, values.half())
    # Only an image's first view is carried on. Every rank stores it, as any may get the image next.
    first_views = slice(None, None, batch.views)
    index = ranks.joined(batch.index[first_views])
    # A batch may hold an image twice. Both writes must then be equal, as their order is not fixed.
    first_copies = (index[:, None] == index).int().argmax(1)
    canvases[index] = ranks.joined(written[first_views])[first_copies]
