"""All device tuning lives here, so that an attack is plain mathematics."""

from toughen.engine.engine import Engine, Gradient, Loss, Passes
from toughen.engine.memory import reusing_memory
from toughen.engine.modes import BATCH_NORMS, own_autograd
from toughen.engine.reader import LAST_FEATURES, Output
from toughen.engine.tuning import EngineSettings, resolve_device
from toughen.engine.update import UpdatePass

__all__ = [
    "BATCH_NORMS",
    "LAST_FEATURES",
    "Engine",
    "EngineSettings",
    "Gradient",
    "Loss",
    "Output",
    "Passes",
    "UpdatePass",
    "own_autograd",
    "resolve_device",
    "reusing_memory",
]
