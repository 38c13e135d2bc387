"""Other people's weight files."""

from toughen.models.checkpoints.weights import load_weights, read_weights, without_wrappers

__all__ = ["load_weights", "read_weights", "without_wrappers"]
