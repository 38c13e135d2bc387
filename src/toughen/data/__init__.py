"""Sources of labelled images, their splits, the cache of decoded pixels, and augmentation."""

from toughen.data.augment import AugmentSettings, CropAndFlip
from toughen.data.autoaugment import auto_augment, colour_jitter, cutout
from toughen.data.cache import cache_root
from toughen.data.decode import ImageFormat
from toughen.data.imageset import ImageSet, class_key, to_pixels
from toughen.data.loader import BatchLoader, ExtraSettings, RawBatch
from toughen.data.materialize import Sizing, open_split
from toughen.data.open import NAMED_SETS, Data, open_source, source_name
from toughen.data.readers.arrays import from_arrays
from toughen.data.splits import HoldOutSettings, SplitRecord, Splits, open_test, open_training
from toughen.data.statistics import ImageStatistics
from toughen.data.unlabelled import image_batches, image_files

__all__ = [
    "NAMED_SETS",
    "AugmentSettings",
    "BatchLoader",
    "CropAndFlip",
    "Data",
    "ExtraSettings",
    "HoldOutSettings",
    "ImageFormat",
    "ImageSet",
    "ImageStatistics",
    "RawBatch",
    "Sizing",
    "SplitRecord",
    "Splits",
    "auto_augment",
    "cache_root",
    "class_key",
    "colour_jitter",
    "cutout",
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
