"""Architectures and weight files."""

from toughen.models.catalog import MODELS, build, is_architecture, usual_side
from toughen.models.factory import call_factory, is_factory
from toughen.models.normalize import Normalize
from toughen.models.pretrained import build_timm, is_timm
from toughen.models.weights import build_from_weights, load_weights, read_weights, with_head

__all__ = [
    "MODELS",
    "Normalize",
    "build",
    "build_from_weights",
    "build_timm",
    "call_factory",
    "is_architecture",
    "is_factory",
    "is_timm",
    "load_weights",
    "read_weights",
    "usual_side",
    "with_head",
]
