"""From a listing to images of one form."""

import math
from collections import Counter
from statistics import median_low
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from toughen.data.cache import cached, survey
from toughen.data.decode import ImageFormat
from toughen.data.imageset import ImageSet, limited
from toughen.data.index import SplitIndex
from toughen.data.open import Data, open_source
from toughen.utils.errors import ToughenError

_LARGEST_KEPT_SIDE = 256


class Sizing(NamedTuple):
    """How to choose the form of a set's images."""

    side: int | None = None  # as the user set it
    usual_side: int = 64  # for images that are large or of mixed sizes
    form: ImageFormat | None = None  # an earlier run's, of which `side` overrides the size

    def choose(self, listing: SplitIndex, rows: Tensor) -> tuple[ImageFormat, int | None]:
        """The form, and its side if the images are resized to a square."""
        images, side = listing.images, self.side
        if self.form:
            form = self.form
        elif isinstance(images, Tensor):
            form = ImageFormat(
                images.shape[1], images.shape[2], images.shape[3], 16 if images.is_floating_point() else 8
            )
        elif images.form:
            form = images.form
        else:
            forms = survey(images, rows.numpy())
            sizes = Counter(form.shape[1:] for form in forms.elements())
            (size, count), deep = sizes.most_common(1)[0], sum(forms[form] for form in forms if form.bits > 8)
            form = ImageFormat(max(form.channels for form in forms), *size, 16 if 2 * deep > forms.total() else 8)
            if count < 0.9 * forms.total() or max(size) > max(_LARGEST_KEPT_SIDE, self.usual_side):
                typical = median_low(math.isqrt(height * width) for height, width in sizes.elements())
                side = side or min(self.usual_side, 32 * math.ceil(typical / 32))
        return form._replace(height=side, width=side) if side else form, side


def some_rows(listing: SplitIndex, limit: int | None) -> Tensor:
    return torch.arange(len(listing.labels))[limited(listing.labels, limit)]


def load(listing: SplitIndex, rows: Tensor, form: ImageFormat, progress: bool) -> ImageSet:
    """The images in ascending `rows`. No others are decoded."""
    images = listing.images
    if not isinstance(images, Tensor) and form.channels in (1, 3):
        pixels, places, digests = cached(images, rows.numpy(), form, progress)
        return ImageSet(pixels, listing.labels[rows], listing.class_names, places, digests, mapped=True)
    if not isinstance(images, Tensor) or images.shape[1] != form.channels:
        raise ToughenError(f"The model was made for images of {form.channels} channels; pass data like its own.")
    whole = ImageSet(images, listing.labels.to(images.device), listing.class_names)
    return (whole if len(rows) == len(whole) else whole[rows]).resized(form.shape[1:])


def open_split(
    data: Data, split: Literal["train", "test"], limit: int | None = None, image_size: int | None = None
) -> ImageSet:
    """One split as the source has it. A source without splits is taken whole, whichever is asked for."""
    splits = open_source(data).splits
    listing = splits.get(split) or next(iter(splits.values()))
    rows = some_rows(listing, limit)
    return load(listing, rows, Sizing(image_size).choose(listing, rows)[0], progress=False)
