"""The run folder: atomic writes, its lock and its format version. Settings are plain data here."""

from toughen.runs.board import Board, require_tensorboard
from toughen.runs.folder import RunFolder, RunMetadata, Weights
from toughen.runs.restore import restore
from toughen.utils.atomic_io import replacing, require_known_format, versions

__all__ = [
    "Board",
    "RunFolder",
    "RunMetadata",
    "Weights",
    "replacing",
    "require_known_format",
    "require_tensorboard",
    "restore",
    "versions",
]
