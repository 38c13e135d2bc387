"""Architectures and weight files."""

from toughen.models.catalog import MODELS, build, builder, is_architecture
from toughen.models.factory import call_factory, is_factory
from toughen.models.normalize import Normalize
from toughen.models.weights import build_from_weights, load_weights, read_weights

__all__ = [
    "MODELS",
    "Normalize",
    "build",
    "build_from_weights",
    "builder",
    "call_factory",
    "is_architecture",
    "is_factory",
    "load_weights",
    "read_weights",
]
