"""The run folder: its files, its lock and its format version. Settings are plain data here."""

from toughen.runs.folder import CHECKPOINT_FILES, TENSORBOARD_FOLDER, RunFolder, Weights
from toughen.runs.format import FORMAT, require_known_format, versions
from toughen.runs.measurements import MEASUREMENTS_FOLDER, read_kept, write_kept
from toughen.runs.metadata import RunIdentity, RunMetadata

__all__ = [
    "CHECKPOINT_FILES",
    "FORMAT",
    "MEASUREMENTS_FOLDER",
    "TENSORBOARD_FOLDER",
    "RunFolder",
    "RunIdentity",
    "RunMetadata",
    "Weights",
    "read_kept",
    "require_known_format",
    "versions",
    "write_kept",
]
