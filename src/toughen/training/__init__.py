"""The training loop, and the way from a request to a finished run."""

from toughen.training.attacker import Attacker
from toughen.training.callbacks import Callback, CallbackSpec, TrainingState, read_callbacks
from toughen.training.identity import changed_code, record_code
from toughen.training.preparation import Objects, training_sizing
from toughen.training.run import Run
from toughen.training.setup import train

__all__ = [
    "Attacker",
    "Callback",
    "CallbackSpec",
    "Objects",
    "Run",
    "TrainingState",
    "changed_code",
    "read_callbacks",
    "record_code",
    "train",
    "training_sizing",
]
