"""All device tuning lives here, so that an attack is plain mathematics."""

from toughen.engine.backends.cuda.cuda_graphs import RecordedFunction, recordable, release_graphs
from toughen.engine.backends.select import EngineSettings
from toughen.engine.backends.verify import randomized_copy
from toughen.engine.bpda import Bypass
from toughen.engine.devices import has_bfloat16, resolve_device
from toughen.engine.engine import Engine, Gradient, Loss
from toughen.engine.placement import device_for
from toughen.engine.probe import weight_dtype
from toughen.engine.runner import Passes
from toughen.engine.throughput import forward_operations, peak_operations
from toughen.engine.training_forward import TrainingForward
from toughen.models import LAST_FEATURES, Output

__all__ = [
    "LAST_FEATURES",
    "Bypass",
    "Engine",
    "EngineSettings",
    "Gradient",
    "Loss",
    "Output",
    "Passes",
    "RecordedFunction",
    "TrainingForward",
    "device_for",
    "forward_operations",
    "has_bfloat16",
    "peak_operations",
    "randomized_copy",
    "recordable",
    "release_graphs",
    "resolve_device",
    "weight_dtype",
]
