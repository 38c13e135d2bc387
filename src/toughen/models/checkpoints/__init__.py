"""Other people's weight files: read without running their code, and loaded whole or not at all."""

from toughen.models.checkpoints.checkpoint import Checkpoint, read_checkpoint, without_wrappers
from toughen.models.checkpoints.other_names import with_our_layer_names
from toughen.models.checkpoints.search import FoundWeights, find_weights
from toughen.models.checkpoints.torch_files import read_torch_file
from toughen.models.checkpoints.weights import load_weights, some_of

__all__ = [
    "Checkpoint",
    "FoundWeights",
    "find_weights",
    "load_weights",
    "read_checkpoint",
    "read_torch_file",
    "some_of",
    "with_our_layer_names",
    "without_wrappers",
]
