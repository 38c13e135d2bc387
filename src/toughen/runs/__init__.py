"""The run folder: atomic writes, its lock and its format version. Settings are plain data here."""

from toughen.runs.board import Board, require_tensorboard
from toughen.runs.files import replacing, require_known_format, versions
from toughen.runs.folder import Facts, RunFolder, Weights
from toughen.runs.restore import restore

__all__ = [
    "Board",
    "Facts",
    "RunFolder",
    "Weights",
    "replacing",
    "require_known_format",
    "require_tensorboard",
    "restore",
    "versions",
]
