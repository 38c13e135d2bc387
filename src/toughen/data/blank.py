"""Notice training images that show nothing, or that use a sliver of the range of pixel values."""

import logging
import math

import torch
from torch import Tensor

from toughen.data.imageset import ImageSet
from toughen.utils.errors import ToughenError

log = logging.getLogger("toughen")

_SAMPLED_VALUES = 4_000_000
_LEAST_SAMPLED_IMAGES = 10
_FAINT_RANGE = 16.5 / 255
_STRAY_SHARE = 0.02  # of the images, which may have a hot pixel or another bit depth
_SWAMPING_SHARE = 0.5  # of the way to the median image. MNIST is learned at 0.3.


def require_visible(images: ImageSet) -> None:
    """Refuse images that are all alike, and warn if most are so faint that an ordinary radius would swamp them."""
    if len(images) > 1 and len(images.hashes()[:, 1].unique()) == 1:
        first = images[:1].pixels(torch.float32)[0].flatten(1)
        is_blank = (first.amax(1) - first.amin(1)).max() < 1 / 255
        cause = "blank, in one flat colour" if is_blank else "identical"
        raise ToughenError(
            f"All {len(images):,} training images are {cause}, so no model can tell their classes apart; "
            "check how they were saved."
        )
    channels = _sample(images).flatten(2)
    lightest = _largest_but_strays(channels.amax(2))
    darkest = -_largest_but_strays(-channels.amin(2))
    usual_range = float((lightest - darkest).max())
    if usual_range < _FAINT_RANGE:
        log.warning(
            "Most training images are nearly black or flat, spanning only %.2g where 1 is white, so a usual "
            "radius can erase them; rescale them, remove any stray image of a greater bit depth, or set a "
            "smaller --eps.",
            usual_range,
        )


def require_learnable(images: ImageSet, radius: float, order: float) -> None:
    """Refuse a default radius, in the lp norm of this order, that swamps the differences between the images."""
    sample = _sample(images).flatten(1)
    distances = torch.linalg.vector_norm(sample - sample.median(0).values, order, dim=1)
    reach = float(_largest_but_strays(distances))
    if radius >= _SWAMPING_SHARE * reach:
        raise ToughenError(
            f"The training images lie within about {reach:.2g} of their median, so nothing can be learned at the "
            f"default radius of {radius:.2g}; rescale them, or choose a radius with --eps."
        )


def _sample(images: ImageSet) -> Tensor:
    count = max(_LEAST_SAMPLED_IMAGES, _SAMPLED_VALUES // math.prod(images.shape))
    # At random, as a stride could meet one class only.
    rows = torch.randperm(len(images), generator=torch.Generator().manual_seed(0))[:count]
    return images[rows.sort().values].pixels(torch.float32).cpu()


def _largest_but_strays(values: Tensor) -> Tensor:
    """Return the largest of the images' values. Of only a few images, none counts as a stray."""
    interpolation = "lower" if len(values) >= _LEAST_SAMPLED_IMAGES else "higher"
    return values.quantile(1 - _STRAY_SHARE, dim=0, interpolation=interpolation)
