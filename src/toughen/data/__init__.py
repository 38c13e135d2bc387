"""Sources of labelled images, and their augmentation."""

from toughen.data.arrays import from_arrays
from toughen.data.augment import AugmentSettings, View
from toughen.data.feed import Feed, Raw
from toughen.data.imageset import ImageSet, to_pixels
from toughen.data.profile import Profile
from toughen.data.sources import NAMED_SETS, Data, open_split, source_name

__all__ = [
    "NAMED_SETS",
    "AugmentSettings",
    "Data",
    "Feed",
    "ImageSet",
    "Profile",
    "Raw",
    "View",
    "from_arrays",
    "open_split",
    "source_name",
    "to_pixels",
]
