"""Sources of labelled images, their splits, the cache of decoded pixels, and augmentation."""

from toughen.data.augment import AugmentSettings, CropAndFlip
from toughen.data.autoaugment import auto_augment, colour_jitter, cutout
from toughen.data.balance import class_margins, class_sizes, is_uneven, rare_classes
from toughen.data.blank import require_learnable
from toughen.data.cache import cache_folder, cache_root
from toughen.data.class_list import Classes, parse_classes
from toughen.data.class_map import ClassMap, least_outputs, match_by_name, match_classes, names_of_outputs
from toughen.data.class_names import fitting_outputs
from toughen.data.decode import ImageFormat
from toughen.data.imageset import ImageSet, class_key, to_pixels
from toughen.data.index import DataSource, split_named
from toughen.data.levels import LEGACY_LEVELS, Levels
from toughen.data.loader import BatchLoader, ExtraSettings, RawBatch
from toughen.data.materialize import Sizing
from toughen.data.open import NAMED_SETS, Data, open_source, source_name, with_choices, with_choices_of
from toughen.data.own_outputs import EMPTY_OUTPUT_MARKER
from toughen.data.readers.arrays import from_arrays
from toughen.data.readers.datasets import dataset_classes
from toughen.data.record import SplitRecord
from toughen.data.resize import (
    INTERPOLATIONS,
    Resize,
    ResizeChoice,
    crop_pct_of,
    require_usable_sides,
    resize_batch,
)
from toughen.data.sampling import select_limited
from toughen.data.splits import SPLIT_VERSION, HoldOutSettings, Splits, open_training
from toughen.data.statistics import ImageStatistics
from toughen.data.table_choices import TableChoices
from toughen.data.test_images import TestImages, open_test
from toughen.data.unlabelled import format_for, image_batches, image_files

__all__ = [
    "EMPTY_OUTPUT_MARKER",
    "INTERPOLATIONS",
    "LEGACY_LEVELS",
    "NAMED_SETS",
    "SPLIT_VERSION",
    "AugmentSettings",
    "BatchLoader",
    "ClassMap",
    "Classes",
    "CropAndFlip",
    "Data",
    "DataSource",
    "ExtraSettings",
    "HoldOutSettings",
    "ImageFormat",
    "ImageSet",
    "ImageStatistics",
    "Levels",
    "RawBatch",
    "Resize",
    "ResizeChoice",
    "Sizing",
    "SplitRecord",
    "Splits",
    "TableChoices",
    "TestImages",
    "auto_augment",
    "cache_folder",
    "cache_root",
    "class_key",
    "class_margins",
    "class_sizes",
    "colour_jitter",
    "crop_pct_of",
    "cutout",
    "dataset_classes",
    "fitting_outputs",
    "format_for",
    "from_arrays",
    "image_batches",
    "image_files",
    "is_uneven",
    "least_outputs",
    "match_by_name",
    "match_classes",
    "names_of_outputs",
    "open_source",
    "open_test",
    "open_training",
    "parse_classes",
    "rare_classes",
    "require_learnable",
    "require_usable_sides",
    "resize_batch",
    "select_limited",
    "source_name",
    "split_named",
    "to_pixels",
    "with_choices",
    "with_choices_of",
]
