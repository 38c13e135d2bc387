"""Architectures and weight files."""

from toughen.models.catalog import MODELS, build, builder
from toughen.models.factory import call_factory, is_factory
from toughen.models.normalize import Normalize
from toughen.models.weights import load_weights

__all__ = ["MODELS", "Normalize", "build", "builder", "call_factory", "is_factory", "load_weights"]
