"""Sources of labelled images, their splits, the cache of decoded pixels, and augmentation."""

from toughen.data.arrays import from_arrays
from toughen.data.augment import AugmentSettings, View
from toughen.data.cache import cache_root
from toughen.data.feed import ExtraSettings, Feed, Raw
from toughen.data.imageset import ImageSet, class_key, to_pixels
from toughen.data.loading import Sizing, open_split
from toughen.data.pictures import Form
from toughen.data.profile import Profile
from toughen.data.sources import NAMED_SETS, Data, open_source, source_name
from toughen.data.splits import HoldOut, Membership, Splits, open_test, open_training
from toughen.data.unlabelled import image_batches, image_files

__all__ = [
    "NAMED_SETS",
    "AugmentSettings",
    "Data",
    "ExtraSettings",
    "Feed",
    "Form",
    "HoldOut",
    "ImageSet",
    "Membership",
    "Profile",
    "Raw",
    "Sizing",
    "Splits",
    "View",
    "cache_root",
    "class_key",
    "from_arrays",
    "image_batches",
    "image_files",
    "open_source",
    "open_split",
    "open_test",
    "open_training",
    "source_name",
    "to_pixels",
]
