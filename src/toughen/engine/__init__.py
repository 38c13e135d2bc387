"""All device tuning lives here, so that an attack is plain mathematics."""

from toughen.engine.bypass import Bypass
from toughen.engine.copying import copy_module, snapshot
from toughen.engine.engine import Engine, Gradient, Loss, Passes
from toughen.engine.ensemble import Ensemble, middle_layer
from toughen.engine.graphs import recordable
from toughen.engine.memory import reusing_memory
from toughen.engine.modes import BATCH_NORMS, own_autograd, start_training
from toughen.engine.reader import LAST_FEATURES, Output
from toughen.engine.throughput import forward_operations, peak_operations
from toughen.engine.tuning import EngineSettings, has_bfloat16, resolve_device
from toughen.engine.update import UpdatePass

__all__ = [
    "BATCH_NORMS",
    "LAST_FEATURES",
    "Bypass",
    "Engine",
    "EngineSettings",
    "Ensemble",
    "Gradient",
    "Loss",
    "Output",
    "Passes",
    "UpdatePass",
    "copy_module",
    "forward_operations",
    "has_bfloat16",
    "middle_layer",
    "own_autograd",
    "peak_operations",
    "recordable",
    "resolve_device",
    "reusing_memory",
    "snapshot",
    "start_training",
]
