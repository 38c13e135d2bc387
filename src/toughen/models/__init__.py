"""Architectures and weight files."""

from toughen.models.dispatch import MODELS, build, is_architecture, usual_side
from toughen.models.factory import call_factory, is_factory
from toughen.models.features import LAYER_SEPARATOR, find_head
from toughen.models.outputs import LAST_FEATURES, SQUASHES, Output, OutputReader, scores_of
from toughen.models.pooling import pooled
from toughen.models.preprocessing import Normalize
from toughen.models.shape_errors import explain_shape_errors
from toughen.models.timm_models import build_timm, is_timm
from toughen.models.trace import Call, Trace
from toughen.models.weights import build_from_weights, load_weights, read_weights, with_head

__all__ = [
    "LAST_FEATURES",
    "LAYER_SEPARATOR",
    "MODELS",
    "SQUASHES",
    "Call",
    "Normalize",
    "Output",
    "OutputReader",
    "Trace",
    "build",
    "build_from_weights",
    "build_timm",
    "call_factory",
    "explain_shape_errors",
    "find_head",
    "is_architecture",
    "is_factory",
    "is_timm",
    "load_weights",
    "pooled",
    "read_weights",
    "scores_of",
    "usual_side",
    "with_head",
]
