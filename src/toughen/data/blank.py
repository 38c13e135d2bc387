"""Notice training images that show nothing, or that use a sliver of the range of pixel values."""

import logging
import math

import torch

from toughen.data.imageset import ImageSet
from toughen.utils.errors import ToughenError

log = logging.getLogger("toughen")

_SAMPLED_VALUES = 4_000_000
_DARK_PEAK = 16.5 / 255


def require_visible(images: ImageSet) -> None:
    """Refuse images that are all alike, and warn if most are so dark that an ordinary radius would swamp them."""
    stride = math.ceil(len(images) * math.prod(images.shape) / _SAMPLED_VALUES)
    sample = images[::stride].pixels(torch.float32).flatten(1)
    if len(images) > 1 and len(images.hashes()[:, 1].unique()) == 1:
        first = images[:1].pixels(torch.float32)[0].flatten(1)
        is_blank = (first.amax(1) - first.amin(1)).max() < 1 / 255
        cause = "blank, in one flat colour" if is_blank else "identical"
        raise ToughenError(
            f"All {len(images):,} training images are {cause}, so no model can tell their classes apart; "
            "check how they were saved."
        )
    usual_peak = float(sample.amax(1).median())
    if usual_peak < _DARK_PEAK:
        log.warning(
            "Most training images are nearly black, reaching only %.2g where 1 is white, so a usual radius can "
            "erase them; rescale them, remove any stray image of a greater bit depth, or set a smaller --eps.",
            usual_peak,
        )
